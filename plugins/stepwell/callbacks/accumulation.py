"""Changing the number of accumulated batches from epoch to epoch."""

from __future__ import annotations

from collections.abc import Mapping

from stepwell.hooks import Callback
from stepwell.metrics import moments
from stepwell_runtime.api import Event, MisconfigurationException, Order, Runtime, fixed_name, limits


class GradientAccumulationScheduler(Callback):
    """Accumulates as `{first_epoch: batches}` says. A subclass may override `get_accumulate_grad_batches`."""

    def __init__(self, scheduling: Mapping[int, int]) -> None:
        super().__init__()
        if not (isinstance(scheduling, Mapping) and scheduling):
            raise MisconfigurationException(
                f"scheduling={scheduling!r} isn't a schedule. Give {{first_epoch: batches}}, such as {{0: 8, 4: 2}}."
            )
        checked = limits.accumulation(scheduling)
        assert isinstance(checked, dict)
        self.scheduling = {0: 1, **checked}

    def get_accumulate_grad_batches(self, epoch: int) -> int:
        return limits.accumulation_at(self.scheduling, epoch)

    def subscribe(self, trainer: Runtime) -> None:
        if not moments.fitting(trainer):
            return
        if trainer.accumulate_grad_batches != 1:
            raise MisconfigurationException(
                f"accumulate_grad_batches={trainer.accumulate_grad_batches} and a GradientAccumulationScheduler both "
                "say how many batches to accumulate. Leave one of them out."
            )
        # Until the first epoch it's the whole schedule, so that `estimated_stepping_batches` is right.
        trainer.accumulate_grad_batches = dict(self.scheduling)
        moments.listen(trainer, Order.PLACE, {"train_epoch.ready": self._apply})
        ends = {f"run.{state}": self._withdraw for state in ("completed", "failed", "suspended")}
        moments.listen(trainer, Order.REPORT, ends)

    @fixed_name("{cls}._apply")
    def _apply(self, event: Event) -> None:
        batches = self.get_accumulate_grad_batches(event.trainer.current_epoch)
        event.trainer.accumulate_grad_batches = limits.whole_number("get_accumulate_grad_batches()", batches, 1)

    def _withdraw(self, event: Event) -> None:
        event.trainer.accumulate_grad_batches = 1
