"""Several processes. Lightning's strategy starts them and shares the gradients; this has them stop together."""

from __future__ import annotations

import signal
from typing import Any

import torch
import torch.distributed as dist

from stepwell_runtime.api import Event, LeavingEvent, Order, Ranks, TrainerFn


class LightningRanks(Ranks):
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        #: A group on the CPU for the length of a `fit`, so that agreeing never waits for a device.
        self.group: Any = None

    global_rank: Any = property(lambda self: self._trainer.global_rank)
    local_rank: Any = property(lambda self: self._trainer.local_rank)
    node_rank: Any = property(lambda self: self._trainer.node_rank)

    @property
    def world_size(self) -> int:
        return int(self._trainer.world_size)

    def broadcast(self, value: Any, src: int = 0) -> Any:
        return self._trainer.strategy.broadcast(value, src)

    def barrier(self, name: str | None = None) -> None:
        self._trainer.strategy.barrier(name)

    def exchange(self, value: Any, label: str) -> list[Any]:
        values = [value] * self.world_size
        if len(values) > 1 and dist.is_initialized():
            dist.all_gather_object(values, value, group=self.group)
        return values

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "group": None}


class Agreement:
    """A rank that wants to suspend waits until the end of a training batch, where all ranks learn of it."""

    def attach(self, runtime: Any) -> None:
        self._runtime, self._agreed = runtime, False
        runtime.on("place.ready", self._begin, order=Order.PLACE, durable=True)

    def _begin(self, event: Event) -> None:
        runtime, self._agreed = self._runtime, False
        if runtime.world_size > 1 and runtime.state.fn is TrainerFn.FITTING and dist.is_initialized():
            runtime.ranks.group = None if dist.get_backend() == "gloo" else dist.new_group(backend="gloo")
            runtime.on("leaving", self._wait_for_all, durable=True, this_run=True)
            runtime.on("train_batch.completed", self._agree, order=Order.DECIDE, durable=True, this_run=True)

    def _wait_for_all(self, event: LeavingEvent) -> None:
        if event.suspending and not (self._agreed or event.rewinding):
            event.granted = False

    def _agree(self, event: Event) -> None:
        runtime, asked = self._runtime, self._runtime.suspension
        wish = torch.tensor([0 if asked is None else 1 if asked.exception is None else 2], device="cpu")
        dist.all_reduce(wish, dist.ReduceOp.MAX, group=runtime.ranks.group)
        self._agreed = bool(wish)
        if self._agreed:
            ending = runtime.trainer._package.exceptions.SIGTERMException(128 + signal.SIGTERM)
            runtime.suspend(ending if wish == 2 else None)
