"""The keyword arguments of `self.log`, checked once for each combination."""

from __future__ import annotations

import operator
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from stepwell_runtime.api import MisconfigurationException

_REDUCTIONS = {
    "mean": ("mean", "avg", "default", torch.mean),
    "sum": ("sum", torch.sum, sum),
    "max": ("max", torch.max, max),
    "min": ("min", torch.min, min),
}


class LogOptions(NamedTuple):
    """`event.log_options` of the signal "log". `None` leaves the choice to the place where the value is logged."""

    prog_bar: bool = False
    logger: bool = True
    on_step: bool | None = None
    on_epoch: bool | None = None
    #: "mean", "sum", "max" or "min".
    reduce_fx: str = "mean"
    sync_dist: bool = False
    add_dataloader_idx: bool = True
    batch_size: int | None = None
    rank_zero_only: bool = False


@lru_cache(maxsize=1024)
def log_options(
    prog_bar: bool,
    logger: bool | None,
    on_step: bool | None,
    on_epoch: bool | None,
    reduce_fx: Any,
    sync_dist: bool,
    add_dataloader_idx: bool,
    batch_size: int | None,
    rank_zero_only: bool,
) -> LogOptions:
    wanted = reduce_fx.lower() if isinstance(reduce_fx, str) else reduce_fx
    reduction = next((name for name, spellings in _REDUCTIONS.items() if wanted in spellings), None)
    if reduction is None:
        raise MisconfigurationException(
            f"reduce_fx={reduce_fx!r} isn't one of {', '.join(_REDUCTIONS)}. For any other, log a torchmetrics Metric."
        )
    return LogOptions(
        bool(prog_bar),
        logger is None or bool(logger),
        None if on_step is None else bool(on_step),
        None if on_epoch is None else bool(on_epoch),
        reduction,
        bool(sync_dist and not rank_zero_only),
        bool(add_dataloader_idx),
        None if batch_size is None else checked_batch_size(batch_size),
        bool(rank_zero_only),
    )


def checked_batch_size(given: Any) -> int:
    try:
        size = int(given) if isinstance(given, float) and given.is_integer() else operator.index(given)
    except TypeError:
        size = -1
    if size < 0:
        raise MisconfigurationException(f"batch_size={given!r} isn't a number of samples. Give a whole number from 0.")
    return size
