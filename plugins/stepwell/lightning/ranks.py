"""Several processes. Lightning's strategy starts them and shares the gradients; this has them stop together."""

from __future__ import annotations

import signal
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from stepwell.plugin import is_out_of_memory
from stepwell_runtime.api import Event, FetchEvent, LeavingEvent, MisconfigurationException, Order, Ranks, TrainerFn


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


def refuse_to_undo_alone(runtime: Any) -> None:
    if runtime.world_size > 1:
        raise MisconfigurationException(
            "Under Lightning's strategies a rank can't undo a step that has failed, since the others wait in its "
            "collectives. stepwell.Trainer can, and takes a LightningModule too."
        )


class Agreement:
    """A rank that wants to suspend waits until the end of a training batch, where all ranks learn of it."""

    def attach(self, runtime: Any) -> None:
        self._runtime, self._agreed = runtime, False
        runtime.on("place.ready", self._begin, order=Order.PLACE, durable=True)

    def _begin(self, event: Event) -> None:
        runtime, self._agreed = self._runtime, False
        if runtime.world_size > 1 and runtime.state.fn is TrainerFn.FITTING and dist.is_initialized():
            runtime.ranks.group = None if dist.get_backend() == "gloo" else dist.new_group(backend="gloo")
            on = partial(runtime.on, durable=True, this_run=True)
            on("leaving", self._wait_for_all)
            on("train_batch.completed", self._agree, order=Order.DECIDE)
            on("rewind", self._check_undoing, order=Order.PLACE)
            if runtime.bus.subscribers("load_error"):  # Only then can one rank's loader change the course of a run.
                on("fetch.processed", self._agree_on_the_batch, order=Order.REPORT)
                on("fetch.failed", self._take_the_others_back, order=Order.REPORT)

    def _check_undoing(self, event: Event) -> None:
        interruption = self._runtime.bus.resume_state.interruption
        if interruption is not None and is_out_of_memory(interruption.exception):
            refuse_to_undo_alone(self._runtime)

    def _agree_on_the_batch(self, event: FetchEvent) -> None:
        runtime = self._runtime
        if event.stage == "train":
            skipping = (runtime.current_epoch, event.batch_idx) in runtime.skips
            if self._differ(skipping, not skipping):
                runtime.rewind(runtime.capture(), now=True)

    def _take_the_others_back(self, event: FetchEvent) -> None:
        rewind = self._runtime.bus.resume_state.rewind
        if event.stage == "train" and rewind is not None and rewind.instead_of is not None:
            self._differ(True, True)

    def _differ(self, skipping: bool, training: bool) -> bool:
        """Whether one rank skips a batch that another trains on. If so, each learns what the others skip."""
        runtime, votes = self._runtime, torch.tensor([skipping, training], dtype=torch.int32, device="cpu")
        dist.all_reduce(votes, dist.ReduceOp.MAX, group=runtime.ranks.group)
        if differ := bool(votes.all()):
            runtime.skips = frozenset().union(*runtime.ranks.exchange(runtime.skips, "the skipped batches"))
        return differ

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
