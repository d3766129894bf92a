"""Ending an epoch early, as a module asks for by returning -1 from `on_train_batch_start`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from stepwell.orders import Slot
from stepwell_runtime.api import BatchEvent, Event, Subscription


class EpochSkipper:
    """Calls the hook. On -1, makes the batch the epoch's last, and leaves out its training."""

    def __init__(self, hook: Callable[[Event], Any]) -> None:
        self._hook = hook
        self._wrapper: Subscription | None = None

    def ask(self, event: BatchEvent) -> None:
        if self._wrapper is not None:
            self._wrapper.remove()
            self._wrapper = None
        answer = self._hook(event)
        if isinstance(answer, int) and answer == -1:
            event.is_last_batch = True
            bus = event.trainer.bus
            self._wrapper = bus.around("training_batch_loop", _leave_out, order=Slot.BEFORE_PLACE, this_run=True)

    def trained(self, event: Event) -> bool:
        return self._wrapper is None


def _leave_out(event: Event, work: Callable[[], Any]) -> None:
    pass
