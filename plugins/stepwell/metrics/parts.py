"""What the parts of a split batch log, made into what the whole batch would have logged."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

from stepwell.metrics import torchmetric
from stepwell.metrics.options import LogOptions
from stepwell.metrics.values import Scalar, extreme, scalar


class LoggedInParts:
    """Holds the values of one batch back. Calling it, after the last part, records each name once."""

    def __init__(self, record: Callable[[str, Any, LogOptions], None]) -> None:
        self._record = record
        self._calls: Counter[tuple[str, int]] = Counter()
        #: By name and by which call of a step it was: each part's value, weight and options.
        self._held: dict[tuple[str, int], list[tuple[Scalar, float, LogOptions]]] = {}
        self._metrics: dict[tuple[str, int], Any] = {}

    def hold(self, key: str, value: Any, options: LogOptions, part: int, weight: float) -> None:
        self._calls[key, part] += 1
        call = key, self._calls[key, part]
        if torchmetric.is_metric(value):
            self._metrics[call], value = value, torchmetric.step_value(value)
        number = None if value is None and call in self._metrics else scalar(key, value)
        self._held.setdefault(call, []).append((number, weight, options))

    def __call__(self) -> None:
        for call, held in self._held.items():
            values, weights, options = zip(*held, strict=True)
            joined = options[0]
            if None not in (sizes := [each.batch_size for each in options]):
                weights, joined = tuple(sizes), joined._replace(batch_size=sum(sizes))
            value = None if any(each is None for each in values) else _reduced(joined.reduce_fx, values, weights)
            if call in self._metrics:
                value = torchmetric.with_step_value(self._metrics[call], value)
            self._record(call[0], value, joined)


def _reduced(reduction: str, values: tuple[Scalar, ...], weights: tuple[float, ...]) -> Scalar:
    if reduction != "mean":
        return sum(values) if reduction == "sum" else reduce(partial(extreme, reduction), values)
    if not (total := sum(weights)):
        return values[0]
    return sum(value * (weight / total) for value, weight in zip(values, weights, strict=True) if weight)
