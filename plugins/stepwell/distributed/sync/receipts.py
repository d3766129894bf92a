"""Proof that the collectives behind an update have really happened.

gloo returns when a collective is done, and raises if it fails. NCCL only queues it. Once it is aborted it ends with
whatever its buffer holds, nothing raises, and an update that was queued behind it spoils the weights. So the ranks
queue a *receipt* after the gradients: a sum of one number, which is right only if every rank has come that far.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor

from stepwell.checkpoints import CheckpointEvent, Checkpoints
from stepwell.checkpoints.format import files
from stepwell.distributed.rank_checkpoints import RanksAutoSave, RankWriters
from stepwell.healing import SkipBadSamples, SplitOnOutOfMemory
from stepwell_runtime.api import Event, Order, Runtime

if TYPE_CHECKING:
    from stepwell.distributed.base import Distributed

_TORN = "an update had been queued behind a collective that was aborted"
_FAILURES = tuple(f"{name}.failed" for name in ("fetch", "forward", "backward", "closure", "train_batch"))


def backend_blocks() -> bool:
    return bool(dist.get_backend() == "gloo")


class Receipts:
    """Lives as long as the strategy, since a checkpoint may be asked for after a failed run."""

    def __init__(self, runtime: Runtime, strategy: Distributed) -> None:
        self._runtime, self._strategy = runtime, strategy
        #: The run that the receipts are counted in.
        self._counted_in: str | None = None
        self._count = 0
        self._waits = self._listening = False
        #: The last sum, which may still be queued, and what it should come to. It vouches for all before it.
        self._last: tuple[Tensor | int, int] = (0, 0)

    def send(self) -> None:
        """Call it between the collectives and the update, on all ranks."""
        strategy = self._strategy
        if self._counted_in != strategy.run_id:
            self._counted_in, self._count, self._last = strategy.run_id, 0, (0, 0)
            self._waits = self._state_is_needed_after_a_failure()
        # Another number each time, since an aborted collective may hand out what an earlier one has left.
        self._count += 1
        total = torch.full((1,), self._count, dtype=torch.int64, device=strategy.root_device)
        dist.all_reduce(total)
        expected = self._count * strategy.world_size
        if not self._waits:
            self._last = total, expected
            self._listen()
        elif int(total) != expected:
            raise dist.DistError("The ranks' gradients were not averaged, since a collective was aborted.")

    def start_over(self) -> None:
        """After the ranks have rejoined, since some may have sent more than others."""
        self._counted_in = None

    def _state_is_needed_after_a_failure(self) -> bool:
        """Only then is it worth a wait for the device, which keeps every rank at the failed rank's step."""
        runtime = self._runtime
        checkpoints = runtime.find_plugin(Checkpoints)
        if checkpoints is None:
            return False
        in_parts = isinstance(checkpoints.writers, RankWriters) and checkpoints.writers.saves_in_parts
        return (
            (in_parts and runtime.find_plugin(RanksAutoSave) is not None)
            or any(isinstance(each, SkipBadSamples | SplitOnOutOfMemory) for each in runtime.plugins)
            or any(not each.durable for name in _FAILURES for each in runtime.bus.subscribers(name))
        )

    def _listen(self) -> None:
        if not self._listening and self._runtime.find_plugin(Checkpoints) is not None:
            self._listening = True
            self._runtime.on("checkpoint.processed", self._mark_if_spoilt, order=Order.REPORT, durable=True)
            self._runtime.on("checkpoint_loaded", self._forget, durable=True)

    def _mark_if_spoilt(self, event: CheckpointEvent) -> None:
        total, expected = self._last
        if int(total) != expected:
            event.checkpoint[files.HEADER]["torn"] = _TORN
            if "position" in event.checkpoint:
                event.checkpoint["position"]["torn"] = _TORN

    def _forget(self, event: Event) -> None:
        self._last = (0, 0)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_last": (int(self._last[0]), self._last[1])}
