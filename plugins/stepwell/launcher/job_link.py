"""The plugin that each trainer of a job gets: it tells the job's hosts where a run listens and where it is recorded."""

from __future__ import annotations

import logging
import os
import time
from functools import partial
from typing import Any

from stepwell.control import control_of
from stepwell.history.plugin import History
from stepwell.inspector import Inspector
from stepwell.launcher.job_folder import JobFolder
from stepwell.launcher.restarts import RESTART_COUNT
from stepwell.metrics import Metrics
from stepwell.orders import Slot
from stepwell_runtime.api import Event, Order, Runtime

log = logging.getLogger("stepwell")

_ENDS = ("run.completed", "run.failed", "run.suspended")


class JobLink:
    """Hears nothing about a batch, which the record has anyway."""

    def __init__(self, folder: JobFolder) -> None:
        self._folder = folder

    def attach(self, runtime: Runtime) -> None:
        self._runtime, self._control = runtime, control_of(runtime)
        self._inspector = runtime.require_plugin(Inspector, add=True)
        if runtime.find_plugin(History) is None:
            runtime.add_plugin(History(self._folder.file("records")))
        self._history = runtime.require_plugin(History)
        runtime.on("setup.ready", self._begin, order=Slot.PREPARE, durable=True)

    def _begin(self, event: Event) -> None:
        if not self._runtime.is_global_zero:
            return
        on = partial(self._runtime.on, durable=True, this_run=True)
        on("restore.completed", self._name_record, order=Slot.AFTER_PLACE, once=True)
        for signal in ("train_epoch.completed", "validation.completed", "test.completed", *_ENDS):
            on(signal, self._record, order=Order.REPORT)
        with self._folder.steering():
            if self._folder.paused:
                self._control.pause()
            self._tell("sockets", address=self._inspector.address)

    def _name_record(self, event: Event) -> None:
        if (start := self._history.attempt_start) is not None:
            self._tell("records", path=start[0], offset=start[1], restart=int(os.environ.get(RESTART_COUNT, 0)))

    def _record(self, event: Event) -> None:
        runtime, error = self._runtime, event.exception
        if runtime.sanity_checking:
            return
        if event.name in _ENDS:
            self._tell("endings", name=event.name)
        # After a failure, the device may be what has failed.
        metrics = None if event.state == "failed" else runtime.find_plugin(Metrics)
        values = {} if metrics is None else metrics.logged_metrics
        self._history.add_event(
            name=event.name,
            time=time.time(),
            epoch=runtime.current_epoch,
            global_step=runtime.global_step,
            metrics={str(name): float(value) for name, value in values.items()},
            exception=f"{type(error).__name__}: {error}" if event.state == "failed" else None,
        )

    def _tell(self, name: str, /, **values: Any) -> None:
        try:
            self._folder.append(name, **values)
        except OSError as error:
            log.warning("The run goes on, but its job's hosts may not find it: %s", error)
