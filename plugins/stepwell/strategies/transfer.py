"""The way of a batch to its device, through the three batch-transfer hooks."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from stepwell.strategies.tensors import move_to_device
from stepwell_runtime.api import Runtime, overridden, positional_names

#: Takes a batch and its loader's index, and returns the batch.
Stage = Callable[[Any, int], Any]


def route(runtime: Runtime, device: torch.device) -> list[Stage]:
    """What this run does to each batch, in order. On the CPU, without hooks, that is nothing."""
    move = _hook(runtime, "transfer_batch_to_device", device)
    if move is None and device.type != "cpu":

        def move(batch: Any, dataloader_idx: int) -> Any:
            return move_to_device(batch, device)

    stages = (_hook(runtime, "on_before_batch_transfer"), move, _hook(runtime, "on_after_batch_transfer"))
    return [stage for stage in stages if stage is not None]


def _hook(runtime: Runtime, name: str, *extra: Any) -> Stage | None:
    owner = next((each for each in (runtime.datamodule, runtime.module) if overridden(each, name)), None)
    if owner is None:
        return None
    method = getattr(owner, name)
    names, takes_more = positional_names(method)
    count = None if takes_more else len(names)

    def call(batch: Any, dataloader_idx: int) -> Any:
        result = method(*(batch, *extra, dataloader_idx)[:count])
        if result is None and batch is not None:
            raise TypeError(f"{type(owner).__name__}.{name} returned None. Return the batch, changed or not.")
        return result

    return call
