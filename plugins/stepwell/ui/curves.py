"""A bounded history of a run's metrics, as successive snapshots showed them."""

from __future__ import annotations

import math
from collections.abc import Mapping
from itertools import groupby
from typing import Any

MAX_POINTS = 600
MAX_CURVES = 60

#: A step and a value. NaN and the infinities are kept as text, since JSON has no such numbers.
Point = tuple[int, float | str]


def plain_number(value: float) -> float | str:
    return value if math.isfinite(value) else {math.inf: "∞", -math.inf: "-∞"}.get(value, "NaN")


class Curves:
    """The steps at which each metric was seen to change, and its values there."""

    def __init__(self) -> None:
        self._points: dict[str, list[Point]] = {}
        self._left_out = 0
        self._step = 0

    def add(self, step: int, values: Mapping[str, float]) -> None:
        if step < self._step:  # The run went back to a checkpoint, so what came later no longer leads here.
            self._points = {name: [each for each in old if each[0] <= step] for name, old in self._points.items()}
        self._step, self._left_out = step, 0
        for name, number in values.items():
            if name not in self._points and len(self._points) == MAX_CURVES:
                self._left_out += 1
                continue
            points = self._points.setdefault(name, [])
            value = plain_number(number)
            if points and points[-1][1] == value:
                continue
            if points and points[-1][0] == step:
                points.pop()
            points.append((step, value))
            if len(points) > MAX_POINTS:
                points[:] = _thinned(points)

    def describe(self) -> dict[str, Any]:
        curves = [{"name": name, "points": points} for name, points in self._points.items() if points]
        return {"curves": curves, "left_out": self._left_out, "step": self._step}


def _thinned(points: list[Point]) -> list[Point]:
    """Keeps the extremes and a gap of each stretch of steps: a spike or a NaN is what people look for."""
    first, last = points[0], points[-1]
    # A power of two, so that thinning again finds the same stretches and doesn't wear the old ones down.
    width = 2 ** math.ceil(math.log2((last[0] - first[0]) / (MAX_POINTS // 4)))
    kept = {first, last}
    for _, group in groupby(points, key=lambda point: point[0] // width):
        stretch = list(group)
        numbers = sorted((point for point in stretch if not isinstance(point[1], str)), key=lambda point: point[1])
        kept.update(numbers[:1], numbers[-1:], [point for point in stretch if isinstance(point[1], str)][:1])
    return sorted(kept, key=lambda point: point[0])
