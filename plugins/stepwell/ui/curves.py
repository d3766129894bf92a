"""Curves of a bounded size, and those of a run that keeps no record."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from itertools import groupby
from typing import Any

MAX_POINTS = 600
MAX_CURVES = 60

#: A step and a value. NaN and the infinities are kept as text, since JSON has no such numbers.
Point = tuple[int, float | str]


def plain_number(value: float) -> float | str:
    return value if math.isfinite(value) else {math.inf: "∞", -math.inf: "-∞"}.get(value, "NaN")


def extended(points: list[Point], more: Iterable[tuple[int, float]]) -> list[Point]:
    """Past `MAX_POINTS` it keeps the extremes and a gap of each stretch: a spike or a NaN is what people look for."""
    points = sorted([*points, *((step, plain_number(value)) for step, value in more)], key=lambda point: point[0])
    if len(points) <= MAX_POINTS:
        return points
    # A power of two, so that thinning again finds the same stretches and doesn't wear the old ones down.
    width = 2 ** math.ceil(math.log2(max(1, (points[-1][0] - points[0][0]) / (MAX_POINTS // 4))))
    kept = {0, len(points) - 1}
    for _, group in groupby(range(len(points)), key=lambda at: points[at][0] // width):
        stretch = list(group)
        numbers = sorted((at for at in stretch if not isinstance(points[at][1], str)), key=lambda at: points[at][1])
        kept.update(numbers[:1], numbers[-1:], [at for at in stretch if isinstance(points[at][1], str)][:1])
    return [points[at] for at in sorted(kept)]


class SampledCurves:
    """The steps at which snapshots showed each metric to have changed, and its values there."""

    def __init__(self) -> None:
        self._points: dict[str, list[Point]] = {}
        self._latest: dict[str, float | str] = {}
        self._left_out = 0
        self._step: int | None = None

    def add(self, step: int, values: Mapping[str, float]) -> None:
        # What the first snapshot shows may have been logged at any step before.
        dated = self._step is not None or step == 0
        if self._step is not None and step < self._step:  # The run went back, so what came later no longer leads here.
            self._points = {name: [each for each in old if each[0] <= step] for name, old in self._points.items()}
        self._step, self._left_out = step, 0
        for name, number in values.items():
            if name not in self._points and len(self._points) == MAX_CURVES:
                self._left_out += 1
                continue
            points, value = self._points.setdefault(name, []), plain_number(number)
            if dated and self._latest.get(name) != value:
                self._points[name] = extended([each for each in points if each[0] != step], [(step, number)])
            self._latest[name] = value

    def describe(self) -> dict[str, Any]:
        curves = [{"name": name, "points": each, "latest": self._latest[name]} for name, each in self._points.items()]
        return {"curves": curves, "left_out": self._left_out, "step": self._step or 0, "marks": [], "sampled": True}
