"""The plugin through which any run can be paused, stepped, stopped and called into."""

from __future__ import annotations

import threading
from time import perf_counter

from stepwell.control.commands import Commands
from stepwell.control.session import Session
from stepwell.orders import Slot
from stepwell.strategies.votes import declare_votes
from stepwell_runtime.api import Event, Runtime, internal

_adding = threading.Lock()


class Control(Commands):
    """Commands whichever run its runtime is in, be it a plain `fit` on the main thread.

    Between runs the commands do nothing, except for `break_at`, which is then meant for the next.
    """

    def attach(self, runtime: Runtime) -> None:
        self._session = Session(runtime)
        declare_votes(runtime)
        runtime.on("run.ready", self._begin, order=Slot.FIRST, durable=True)
        for ending in ("completed", "failed", "suspended"):
            runtime.on(f"run.{ending}", self._end, order=Slot.CONTROL_END, durable=True)

    @property
    @internal
    def training_thread(self) -> int | None:
        """The ident of the thread that is in the run, or `None` between runs."""
        return self._session.thread

    @property
    @internal
    def since_pause(self) -> float | None:
        """The seconds since this rank was last held with the others, or `None`. No machine moves during a hold."""
        return None if (held_at := self._session.held_at) is None else perf_counter() - held_at

    def _begin(self, event: Event) -> None:
        self._session.begin()

    def _end(self, event: Event) -> None:
        if self._session.thread is not None:
            self._retire(self._session)

    def _retire(self, session: Session) -> None:
        if self._session is session:
            self._session = Session(session.runtime)
        if session.reserved:
            session.end()
        else:
            session.close()


def control_of(runtime: Runtime) -> Control:
    """The runtime's `Control`. One is added if it has none."""
    with _adding:
        return runtime.require_plugin(Control, add=True)
