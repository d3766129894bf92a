"""Combining what several ranks have logged. It goes by name, so they may log different things, in any order."""

from __future__ import annotations

import numbers
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor

from stepwell.metrics import torchmetric
from stepwell.metrics.ledger import Sum, plain_sums, sums_from
from stepwell.metrics.values import Scalar, extreme, scalar
from stepwell_runtime.api import MisconfigurationException, Ranks, Runtime


def combined(ranks: Iterable[list[tuple[Any, ...]]]) -> dict[str, Sum]:
    """One accumulator for each name, from each rank's `plain_sums`."""
    sums: dict[str, Sum] = {}
    for rank, plain in enumerate(ranks):
        for slot, entry in sums_from(plain).items():
            if sums.setdefault(slot, entry) is entry:
                continue
            (first, total, weights, metric), (way, more, weight, other) = sums[slot], entry
            if (metric is None) != (other is None) or (metric is None and first.reduction != way.reduction):
                raise MisconfigurationException(
                    f"{way.epoch_key or way.step_key!r} is logged {_manner(entry)} on rank {rank}, and "
                    f"{_manner(sums[slot])} on a lower rank. Use one way, or two names."
                )
            total = total + more if first.reduction in ("mean", "sum") else extreme(first.reduction, total, more)
            first = first._replace(loader=first.loader if first.loader == way.loader else None)
            sums[slot] = (first._replace(shown=first.shown | way.shown), total, weights + weight, metric)
    return sums


def _manner(entry: Sum) -> str:
    return f"with reduce_fx={entry[0].reduction!r}" if entry[3] is None else "as a Metric"


def is_shared(entry: Sum) -> bool:
    """Whether an epoch's value is that of all ranks."""
    way, _, _, metric = entry
    return way.epoch_key is not None and (way.sync if metric is None else not way.own)


def pool(strategy: Ranks, sums: dict[str, Sum], label: str) -> dict[str, Sum]:
    """Every rank's `sums`, combined. A collective."""
    return combined(strategy.exchange(plain_sums(sums), label))


def compute_together(strategy: Ranks, objects: Mapping[str, Any], sums: Iterable[Sum]) -> dict[str, Scalar]:
    """The value over all ranks of each `Metric` that `sums` name. A collective, unless they name none."""
    keys = {name: way.epoch_key or name for way, _, _, name in sums if name is not None}
    if not keys:
        return {}
    own = {name: torchmetric.states(objects[name]) for name in keys if name in objects}
    ranks = strategy.exchange(own, "the states of logged Metric objects")
    values = {}
    for name in own:
        parts = [each[name] for each in ranks if name in each]
        values[name] = scalar(keys[name], torchmetric.compute_over(objects[name], parts, len(parts) == len(ranks)))
    if any(len(each) < len(keys) for each in ranks):
        # A Metric that is no attribute is known only where it was logged.
        values = _first_of_each(strategy.exchange({name: float(each) for name, each in values.items()}, "their values"))
    return values


def agreed(trainer: Runtime, values: dict[str, Any], monitor: str | None, watcher: object) -> dict[str, Any]:
    """Values to decide by, the same on all ranks: each is that of the lowest rank that has it. A collective."""
    if trainer.world_size == 1:
        return values
    own = {
        key: each.detach().cpu() if isinstance(each, Tensor) else each
        for key, each in values.items()
        if isinstance(each, Tensor | numbers.Number | str)
    }
    name = type(watcher).__name__
    ranks = trainer.ranks.exchange(own, f"the metrics for {name}")
    scores = {repr(score.tolist()) for each in ranks if isinstance(score := each.get(monitor or ""), Tensor)}
    if len(scores) > 1 and trainer.is_global_zero and not trainer.machine("train_batch").is_open:
        warnings.warn(
            f"{name} monitors {monitor!r}, which differs between the ranks, so one rank's value decides for all. "
            "To decide by all the data, log it with sync_dist=True.",
            stacklevel=1,
        )
    return _first_of_each(ranks)


def _first_of_each(ranks: list[dict[str, Any]]) -> dict[str, Any]:
    return {key: value for each in reversed(ranks) for key, value in each.items()}
