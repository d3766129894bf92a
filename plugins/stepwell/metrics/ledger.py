"""What a run has logged. Entries are replaced and never changed, so a shallow copy keeps a moment for good."""

from __future__ import annotations

import math
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from torch import Tensor

from stepwell.metrics.routes import LOGGER, Route
from stepwell.metrics.values import Scalar, extreme
from stepwell_runtime.api import MisconfigurationException

#: The route, the total so far, its weight, and the name of the `Metric` that stands in for those two, if any.
Sum = tuple[Route, Scalar, float, str | None]


class Ledger:
    def __init__(
        self,
        values: dict[str, tuple[Scalar, int]] | None = None,
        sums: dict[str, Sum] | None = None,
        step_line: dict[str, Scalar] | None = None,
        line: dict[str, Scalar] | None = None,
        counted: dict[str, tuple[str, ...]] | None = None,
    ) -> None:
        #: The latest value of each name, and who is shown it.
        self.values = values or {}
        #: The accumulators of the open passes.
        self.sums = sums or {}
        #: What the loggers have yet to get: from training steps, and from anywhere else.
        self.step_line = step_line or {}
        self.line = line or {}
        #: For each name, the watchers that have counted its present value. The dict itself is replaced, not changed.
        self.counted = counted or {}

    def count(self, key: str, watcher: str) -> None:
        if watcher not in (watchers := self.counted.get(key, ())):
            self.counted = {**self.counted, key: (*watchers, watcher)}

    def renew(self, *keys: str | None) -> None:
        """Notes that these names have been logged again."""
        if not self.counted.keys().isdisjoint(keys):
            self.counted = {key: watchers for key, watchers in self.counted.items() if key not in keys}

    def add(self, route: Route, value: Scalar, weight: int) -> None:
        reduction = route.reduction
        entry = self.sums.get(route.slot)
        if reduction == "mean":
            value = value * weight if weight else 0.0  # The mean of no samples is NaN, and must not spread.
        if entry is None:
            self.sums[route.slot] = (route, value, weight, None)
            return
        first, total, weights, metric = entry
        if first is not route:
            if metric is not None or first.reduction != reduction:
                raise MisconfigurationException(
                    f"{route.epoch_key!r} is logged with reduce_fx={reduction!r}, and earlier in this epoch as "
                    f"{'a Metric' if metric else repr(first.reduction)}. Use one way, or two names."
                )
            if first.loader != route.loader:
                route = route._replace(loader=None)
        total = total + value if reduction in ("mean", "sum") else extreme(reduction, total, value)
        self.sums[route.slot] = (route, total, weights + weight, None)

    def settle(self, route: Route, value: Scalar) -> None:
        """Records an epoch's value."""
        assert route.epoch_key is not None
        self.values[route.epoch_key] = (value, route.shown)
        if route.alias is not None:
            self.values[route.alias] = (value, 0)
        if route.shown & LOGGER:
            self.line[route.epoch_key] = value

    def of(self, scope: str) -> dict[str, Sum]:
        return {slot: entry for slot, entry in self.sums.items() if entry[0].scope == scope}

    def drop(self, scope: str) -> None:
        self.sums = {slot: entry for slot, entry in self.sums.items() if entry[0].scope != scope}

    def state_dict(self) -> dict[str, Any]:
        return {
            "values": {key: (_read(value), shown) for key, (value, shown) in self.values.items()},
            "sums": plain_sums(self.sums),
            "step_line": {key: _read(value) for key, value in self.step_line.items()},
            "line": {key: _read(value) for key, value in self.line.items()},
            "counted": dict(self.counted),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.values, self.sums = dict(state["values"]), sums_from(state["sums"])
        self.step_line, self.line = dict(state["step_line"]), dict(state["line"])
        self.counted = dict(state.get("counted", {}))


def weighted(route: Route, value: Scalar, weight: int) -> Scalar:
    """The total of an accumulator that holds only `value`."""
    return value if route.reduction != "mean" else value * weight if weight else 0.0


def reduced(route: Route, total: Scalar, weight: float) -> Scalar:
    return total if route.reduction != "mean" else total / weight if weight else math.nan


def plain_sums(sums: dict[str, Sum]) -> list[tuple[Any, ...]]:
    return [(route._asdict(), _read(total), weight, metric) for route, total, weight, metric in sums.values()]


def sums_from(plain: list[tuple[Any, ...]]) -> dict[str, Sum]:
    return {route["slot"]: (Route(**route), total, weight, metric) for route, total, weight, metric in plain}


def _read(value: Scalar) -> Any:
    if isinstance(value, Tensor):
        return value.item() if value.ndim == 0 else value.cpu()
    return value


class CallbackMetrics(dict[str, Any]):
    """The values at one moment. What is assigned here is recorded too, for callbacks that pass on a score that way."""

    def __init__(self, values: dict[str, Any], record: Callable[[str, Any], None] | None = None) -> None:
        super().__init__(values)
        self._record = record

    def __setitem__(self, key: str, value: Any) -> None:
        if self._record is not None:
            self._record(key, value)
        super().__setitem__(key, value)

    def update(self, *args: Any, **kwargs: Any) -> None:
        for key, value in dict(*args, **kwargs).items():
            self[key] = value

    def __reduce__(self) -> tuple[Any, ...]:
        # Of the dicts that pickle can be told to build, this is the one that loads with weights_only=True.
        return OrderedDict, (), None, None, iter(self.items())
