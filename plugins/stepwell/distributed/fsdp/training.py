"""Training steps on a sharded model, which all ranks must take the same way."""

from __future__ import annotations

import logging
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from stepwell.distributed.fsdp.model import ROOT, ShardedModel
from stepwell.distributed.sync import receipts
from stepwell.distributed.sync.lockstep import update_together
from stepwell.orders import Slot
from stepwell_runtime.api import (
    BackwardEvent,
    ClosureEvent,
    DeadlockDetectedException,
    Event,
    ForwardEvent,
    MisconfigurationException,
    Order,
    Runtime,
    fixed_name,
)

if TYPE_CHECKING:
    from stepwell.distributed.fsdp.strategy import FSDP

log = logging.getLogger("stepwell")

_WAY = "units gathered"


class Training:
    """Lives for one `fit`. Gradients are reduced on every batch, so that accumulating them needs only shards."""

    def __init__(
        self,
        runtime: Runtime,
        strategy: FSDP,
        model: ShardedModel,
        count: Callable[[], None],
        send_receipt: Callable[[], None],
    ) -> None:
        self._runtime, self._strategy, self._model = runtime, strategy, model
        self._count, self._send_receipt = count, send_receipt
        #: A hash of the units that have been gathered since the ranks last compared, in order.
        self._way = 0
        self._has_skipped = False
        model.on_enter = self._note
        self._on = on = partial(runtime.on, durable=True, this_run=True, order=Order.PLACE)
        on("configure_optimizers.completed", self._begin)
        on("backward.ready", self._before_backward, order=Slot.AGREE)
        on("optimizer_step.processed", self._after_update, order=Slot.SYNC)
        on("train_batch.processed", self._settle, order=Slot.FINISH_GRADIENTS)
        on("skip.processed", self._settle, order=Slot.FINISH_GRADIENTS)
        on("going_back", self._leave_the_step)
        on("going_back", self._reconnect, order=Slot.AFTER_REPORT)
        on("teardown.started", self._end)
        if not strategy.compare_steps:
            on("vote", self._vote)
            on("voted", self._compare_ballots)
        runtime.bus.around("forward", self._step, order=Slot.CONVERT, this_run=True)

    def _begin(self, event: Event) -> None:
        runtime = self._runtime
        held = {id(each) for each in event.module.parameters()}
        groups = [group for optimizer in runtime.optimizers for group in optimizer.param_groups]
        if any(id(each) not in held for group in groups for each in group["params"]):
            raise MisconfigurationException(
                "An optimizer holds a parameter that the module doesn't, and sharding has replaced them all. "
                "Make the optimizer in configure_optimizers, from the parameters that the module has then."
            )
        if not event.module.automatic_optimization:
            self._on("closure.processed", self._check_reduced)
        # Before clipping too, which is a collective that a veto turns off.
        update_together(runtime, self._strategy, Slot.BEFORE_DECIDE, Slot.AGREE)
        if not receipts.backend_blocks():
            self._on("closure.processed", self._before_update, order=Slot.AGREE)

    def _note(self, index: int) -> None:
        self._way = hash((self._way, index))
        self._count()
        if self._model.holding and index != ROOT:
            self._model.continue_forward()

    def _step(self, event: ForwardEvent, work: Callable[[], Any]) -> Any:
        if event.stage != "train":
            return work()
        model = self._model
        model.holding = True
        try:
            model.gather_root()
            outputs = work()
        finally:
            model.holding = False
        automatic = event.module.automatic_optimization
        if not (self._strategy.compare_steps or (automatic and outputs is None)):
            return outputs
        if not automatic:
            self._compare("the end of training_step")
            return outputs
        if not (skipping := self._compare("the end of training_step", outputs is None)):
            return outputs
        model.settle()
        if len(skipping) < self._strategy.world_size and self._strategy.is_global_zero and not self._has_skipped:
            self._has_skipped = True
            log.warning("training_step returned None on rank %d, so all ranks skip that batch.", skipping[0])
        return None

    def _compare(self, where: str, skipping: bool = False) -> list[int]:
        """Makes sure that all ranks have gathered the same units, and returns those that skip the batch."""
        strategy, way, self._way = self._strategy, self._way, 0
        try:
            said = strategy.exchange((way, skipping), where)
        except DeadlockDetectedException as error:
            if not skipping or strategy.group is None or strategy.group.broken:
                raise
            if not strategy.compare_steps:
                raise DeadlockDetectedException(
                    f"training_step returned None on rank {strategy.global_rank}, and the other ranks have gone on. "
                    "Return None on all ranks, or leave out FSDP(compare_steps=False)."
                ) from error
            raise DeadlockDetectedException(
                f"training_step returned None on rank {strategy.global_rank} before it had called the layers that "
                "the other ranks are gathering. Return None after the forward pass, or on all ranks."
            ) from error
        _check_same([way for way, _ in said])
        return [rank for rank, (_, skips) in enumerate(said) if skips]

    def _vote(self, event: Any) -> None:
        event.ballot[_WAY], self._way = self._way, 0

    def _compare_ballots(self, event: Any) -> None:
        _check_same([each[_WAY] for each in event.ballots])

    @fixed_name("Training._before_backward")
    def _before_backward(self, event: BackwardEvent) -> None:
        if self._strategy.compare_steps and not event.module.automatic_optimization:
            self._compare("manual_backward")
        self._count()
        event.loss = self._model.ready_for_backward(event.loss)

    @fixed_name("Training._check_reduced")
    def _check_reduced(self, event: ClosureEvent) -> None:
        if self._model.has_unreduced_gradients():
            raise MisconfigurationException(
                "Some gradients were never reduced. Call self.manual_backward(loss), not loss.backward()."
            )

    @fixed_name("Training._before_update")
    def _before_update(self, event: ClosureEvent) -> None:
        if event.updating:
            self._send_receipt()

    @fixed_name("Training._after_update")
    def _after_update(self, event: Event) -> None:
        self._model.reshard()

    @fixed_name("Training._settle")
    def _settle(self, event: Event) -> None:
        self._model.settle()

    def _leave_the_step(self, event: Event) -> None:
        self._way = 0
        self._model.settle()

    def _reconnect(self, event: Event) -> None:
        self._model.reconnect(self._strategy.group)

    def _end(self, event: Event) -> None:
        self._model.on_enter = None


def _check_same(ways: list[int]) -> None:
    if other := next((rank for rank, each in enumerate(ways) if each != ways[0]), None):
        raise DeadlockDetectedException(
            f"Ranks 0 and {other} have called different layers, and so have gathered wrong weights. "
            "Under FSDP, training must call the same sharded layers in the same order on all ranks."
        )
