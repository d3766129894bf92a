"""A note on a failed run's exception, saying where the run was."""

from __future__ import annotations

from collections import deque
from typing import TYPE_CHECKING

from stepwell.control.path import path_of
from stepwell.orders import Slot
from stepwell_runtime.api import add_note

if TYPE_CHECKING:
    from stepwell_runtime.api import Event, Runtime

_OPENING = "The run failed at: "


class FailureNote:
    """Adds one note to the exception of a failed run: the path of states, with the epoch and the batch."""

    def __init__(self) -> None:
        # The notes and not their exceptions, whose tracebacks hold batches and graphs.
        self._written: deque[str] = deque(maxlen=64)

    def attach(self, runtime: Runtime) -> None:
        runtime.on("run.ready", self._forget, order=Slot.SYNC, durable=True)
        runtime.on("*.failed", self._note, order=Slot.SYNC, durable=True)

    def _forget(self, event: Event) -> None:
        self._written.clear()

    def _note(self, event: Event) -> None:
        exception, runtime = event.exception, event.trainer
        notes = getattr(exception, "__notes__", [])
        if exception is None or not runtime.running or not isinstance(notes, list):
            return
        if any(note in self._written for note in notes):
            return  # An inner machine has failed first, and knew better.
        # An exception object can be raised again, in another run.
        notes[:] = [note for note in notes if not str(note).startswith(_OPENING)]
        path = path_of([*runtime.active_machines(), runtime.bus.machines[event.machine]])
        self._written.append(f"{_OPENING}{path} ({runtime.state.fn}, global step {runtime.global_step}).")
        add_note(exception, self._written[-1])
