"""All that depends on torchmetrics, which is never imported here: whoever has a `Metric` has imported it."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stepwell.checkpoints.names import uncompiled
from stepwell.hooks.adapter import callbacks_of
from stepwell_runtime.api import Runtime

#: The number of updates, and the states by name.
Snapshot = tuple[int, dict[str, Any]]


def is_metric(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torchmetrics"), "Metric", ()))


def is_collection(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torchmetrics"), "MetricCollection", ()))


def step_value(metric: Any) -> Any:
    """What the last call of `metric(...)` returned, or `None`."""
    if isinstance(metric._forward_cache, Tensor):
        metric._forward_cache = metric._forward_cache.detach()  # It would keep the step's graph.
    return metric._forward_cache


def with_step_value(metric: Any, value: Any) -> Any:
    metric._forward_cache = None if value is None else torch.as_tensor(value)
    return metric


def peek(metric: Any) -> Any:
    """The value so far in this process, or `None` if there is none yet. Leaves the metric as it is."""
    try:
        return compute_alone(metric) if metric.update_called or not metric.metric_state else None
    except (ValueError, RuntimeError, IndexError):  # Too few samples. A lasting fault is raised at the epoch's end.
        return None


def compute_alone(metric: Any) -> Any:
    """The value in this process. Starts no collective, and leaves no cached value that would spare a later one."""
    with ExitStack() as stack:
        for each in _within(metric):
            stack.enter_context(_set(each, _to_sync=False, _computed=each._computed))
        return metric.compute()


def states(metric: Any) -> list[Snapshot]:
    """What another process needs for `compute_over`."""
    return [(each._update_count, _moved(each.metric_state, "cpu") if _pooled(each) else {}) for each in _within(metric)]


def compute_over(metric: Any, parts: list[list[Snapshot]], on_all_ranks: bool) -> Any:
    """The value over the `states` of several processes. Leaves the metric as it is.

    torchmetrics' own collectives fail or hang where a rank has had no data, or fewer items in a list.
    """
    with ExitStack() as stack:
        for each, *snapshots in zip(_within(metric), *parts, strict=True):
            changes = {"_computed": None, "_to_sync": each._to_sync and on_all_ranks and not _pooled(each)}
            if used := [state for count, state in snapshots if count]:
                changes["_update_count"] = sum(count for count, _ in snapshots)
            for key, reduce in each._reductions.items() if used and _pooled(each) else ():
                changes[key] = _moved(_merged([state[key] for state in used], reduce), _device(each, used[0][key]))
            stack.enter_context(_set(each, **changes))
        return metric.compute()


def _within(metric: Any) -> list[Any]:
    """Wrappers and arithmetic keep their states in other metrics."""
    return [each for each in metric.modules() if is_metric(each)]


def _pooled(metric: Any) -> bool:
    """False if it's to stay this rank's own, or has its own way of gathering."""
    usual = type(metric)._sync_dist is sys.modules["torchmetrics"].Metric._sync_dist
    return bool(metric._to_sync and usual and metric.dist_sync_fn is None and metric.process_group is None)


def _merged(parts: list[Any], reduce: Any) -> Any:
    if isinstance(parts[0], list):
        items = [item for part in parts for item in part]
        return reduce(items) if items and reduce is not None else items
    if len(parts) == 1:
        return parts[0]
    if reduce is sys.modules["torchmetrics"].utilities.data.dim_zero_cat:
        return reduce(parts)
    stacked = torch.stack(torch.broadcast_tensors(*parts))
    return stacked if reduce is None else reduce(stacked)


def _device(metric: Any, state: Any) -> Any:
    return "cpu" if metric.compute_on_cpu and isinstance(state, list | _Prefix) else metric.device


@contextmanager
def _set(metric: Any, **attributes: Any) -> Iterator[None]:
    own = vars(metric)
    before = {key: own[key] for key in attributes}
    own.update(attributes)
    try:
        yield
    finally:
        own.update(before)


def reset(metric: Any) -> None:
    # States made in inference mode couldn't be updated by a later fit.
    with torch.inference_mode(False):
        metric.reset()


class _Prefix(NamedTuple):
    """A list as it was: the first `length` of `items`, which only ever grows."""

    items: list[Any]
    length: int
    updates: int

    def followed_by(self, state: list[Any], updates: int) -> _Prefix:
        """`state` now, at the cost of its new items. The metric's own list won't do: `reset` empties it in place."""
        items, length = self.items, self.length
        grown = len(state) > length if updates > self.updates else (len(state), updates) == (length, self.updates)
        if not (grown and length and state[0] is items[0] and state[length - 1] is items[-1]):
            items = []
            length = 0
        items.extend(state[length:])
        return _Prefix(items, len(items), updates)


_EMPTY = _Prefix([], 0, 0)


class MetricObjects:
    """A run's `Metric` objects, under names that are the same in every process.

    Their states are in no module's `state_dict`, so an exact resume has to find them here.
    """

    def __init__(self) -> None:
        self.by_name: dict[str, Any] = {}
        self._names: dict[int, str] = {}
        self._idle: dict[str, Snapshot] = {}
        self._lists: dict[tuple[str, str], _Prefix] = {}

    def find(self, trainer: Runtime) -> None:
        """Collects those among the module's submodules and the callbacks' attributes."""
        self._idle, self._lists = {}, {}
        if "torchmetrics" not in sys.modules or trainer.module is None:
            return
        roots = {"module": trainer.module}
        for callback in callbacks_of(trainer):
            owner = getattr(callback, "state_key", type(callback).__name__)
            held = getattr(callback, "__dict__", {}).items()
            roots.update({f"{owner}.{name}": each for name, each in held if is_metric(each) or is_collection(each)})
        self.by_name = {name: metric for name, metric in self.by_name.items() if name.startswith("logged ")}
        for prefix, root in roots.items():
            layers = root.named_modules(prefix=prefix)
            self.by_name.update({uncompiled(name): each for name, each in layers if is_metric(each)})
        self._names = {id(metric): name for name, metric in self.by_name.items()}

    def name(self, metric: Any, key: str) -> str:
        name = self._names.get(id(metric))
        if name is None or self.by_name.get(name) is not metric:
            name = f"logged {key}"
            self._names.pop(id(self.by_name.get(name)), None)
            self.by_name[name], self._names[id(metric)] = metric, name
        return name

    def snapshot(self) -> dict[str, Snapshot]:
        taken = {}
        for name, metric in self.by_name.items():
            count = metric._update_count
            # One that waits for its stage is copied once, not before every batch of another stage.
            if count or (snapshot := self._idle.get(name)) is None:
                snapshot = (
                    count,
                    {key: self._copy(name, key, state, count) for key, state in metric.metric_state.items()},
                )
                if count:
                    self._idle.pop(name, None)
                else:
                    self._idle[name] = snapshot
            taken[name] = snapshot
        return taken

    def _copy(self, name: str, key: str, state: Any, updates: int) -> Any:
        # Tensors are updated in place, but a list's items never are.
        if not isinstance(state, list):
            return state.detach().clone() if isinstance(state, Tensor) else state
        prefix = self._lists[name, key] = self._lists.get((name, key), _EMPTY).followed_by(state, updates)
        return prefix

    def restore(self, snapshots: dict[str, Snapshot]) -> None:
        self._idle = {}
        for name, (count, saved) in snapshots.items():
            metric = self.by_name.get(name)
            if metric is None or set(saved) != set(metric.metric_state):
                if count:
                    warnings.warn(
                        f"The saved state of the Metric {name!r} has no object to go to, so its value for this epoch "
                        "misses the batches before the interruption. Keep it in an attribute of the module.",
                        stacklevel=1,
                    )
                continue
            with torch.inference_mode(False):
                for key, state in saved.items():
                    setattr(metric, key, _moved(state, _device(metric, state)))
            metric._update_count, metric._computed = count, None
            if not count:
                metric._forward_cache = None


def on_cpu(snapshots: dict[str, Snapshot]) -> dict[str, Snapshot]:
    return {name: (count, _moved(saved, "cpu")) for name, (count, saved) in snapshots.items()}


def _moved(state: Any, device: Any) -> Any:
    if isinstance(state, Tensor):
        return state.detach().to(device, copy=True)
    if isinstance(state, _Prefix):
        return _moved(state.items[: state.length], device)
    if isinstance(state, dict):
        return {key: _moved(each, device) for key, each in state.items()}
    if type(state) in (list, tuple):
        return type(state)(_moved(each, device) for each in state)
    return state
