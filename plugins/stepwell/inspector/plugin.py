"""The subscriber that keeps a socket open for as long as a run lasts."""

from __future__ import annotations

import logging
import multiprocessing
import os
from functools import partial
from typing import Any

from stepwell.control import control_of
from stepwell.control.rank_sync import only_waits, strategy_of
from stepwell.inspector.commands import Commands
from stepwell.inspector.server import Server
from stepwell.orders import Slot
from stepwell.remote import RunAddress, folder
from stepwell.remote.jobs import Member, announce
from stepwell_runtime.api import Event, Runtime

log = logging.getLogger("stepwell")


class Inspector:
    """Serves `stepwell ps`, `inspect`, `pause` and the rest during a run. It hears no signal about a batch."""

    def __init__(self) -> None:
        #: Where the present run listens. `None` between runs, and if the socket couldn't be opened.
        self.address: RunAddress | None = None
        self._server: Server | None = None
        self._commands: Commands | None = None

    def attach(self, runtime: Runtime) -> None:
        self._runtime, self._control = runtime, control_of(runtime)
        on = partial(runtime.on, durable=True)
        on("run.ready", self._open, order=Slot.INSPECTOR_OPEN)
        on("setup.ready", self._name_job, order=Slot.INSPECTOR_OPEN)
        on("restore.ready", self._forget_exception)
        for signal in ("train.failed", "teardown.ready"):
            on(signal, self._note_exception, order=Slot.INSPECTOR_OPEN)
        for state in ("completed", "failed", "suspended"):
            on(f"run.{state}", self._close, order=Slot.LAST)

    def _open(self, event: Event) -> None:
        self._close(event)
        try:
            address = folder.new_address()
            self._commands = Commands(self._runtime, self._control, address)
            self._server, self.address = Server(address, self._commands.respond), address
            if only_waits(self._runtime):
                announce(address, Member())
        except Exception as error:
            # Not warnings.warn, which a filter can turn into the very failure that this avoids.
            log.warning("The inspector could not start, and the run goes on without it: %s", error)

    def _name_job(self, event: Event) -> None:
        strategy = strategy_of(self._runtime)
        if strategy is None or self.address is None or self._commands is None:
            return
        starter = multiprocessing.parent_process()
        parent = (starter and starter.pid) or os.getppid()
        self._commands.member = Member(strategy.job_id, strategy.global_rank, strategy.world_size, parent)
        try:
            announce(self.address, self._commands.member)
        except OSError as error:
            log.warning("The inspector will show this rank apart from its job: %s", error)

    def _note_exception(self, event: Event) -> None:
        if self._commands is not None and event.exception is not None:
            self._commands.note(event.exception)

    def _forget_exception(self, event: Event) -> None:
        if self._commands is not None:
            self._commands.forget_exception()

    def _close(self, event: Event) -> None:
        server, self._server, self._commands, self.address = self._server, None, None, None
        if server is not None:
            server.close()

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "address": None, "_server": None, "_commands": None}
