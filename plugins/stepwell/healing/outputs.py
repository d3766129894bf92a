"""Keeping a run going when a logger or a periodic save fails."""

from __future__ import annotations

import time
from collections.abc import Sequence
from functools import partial
from numbers import Real

from stepwell.checkpoints import Checkpoints
from stepwell.events import Event, OutputErrorEvent
from stepwell.healing.incidents import Incident, Incidents
from stepwell.plugin import MisconfigurationException, Order, Runtime

_LOGGER, _SAVE = "logger_error", "failed_save"


class RetryOutputs:
    """Tries a logger's call or a periodic save again if it raises, and then goes on without it.

    Args:
        save_waits: the seconds to wait before each further try of a save. A logger is tried again at once.
        max_failed_saves: how many saves in a row may be given up. The next one fails the run.
    """

    def __init__(self, save_waits: Sequence[float] = (0.2, 2.0), max_failed_saves: int = 2) -> None:
        if not (isinstance(save_waits, Sequence) and all(isinstance(each, Real) and each >= 0 for each in save_waits)):
            raise MisconfigurationException(f"{save_waits=} isn't a list of seconds. Give one such as (1, 10).")
        if type(max_failed_saves) is not int or max_failed_saves < 0:
            raise MisconfigurationException(f"{max_failed_saves=} isn't a count. Give a whole number from 0.")
        self.save_waits, self.max_failed_saves = tuple(save_waits), max_failed_saves
        self._error = ""
        #: A logger that is down fails on every call, which is one incident. Each has its count of dropped calls.
        self._loggers: dict[str, tuple[Incident, int]] = {}

    def attach(self, runtime: Runtime) -> None:
        self._runtime, self._incidents = runtime, runtime.require_plugin(Incidents, add=True)
        on = partial(runtime.on, durable=True, order=Order.DECIDE)
        on("run.ready", self._begin, order=Order.PLACE)
        on("output_error", self._decide)
        on("train.completed", self._check_last_save, order=Order.PERSIST + 1)
        on("train_epoch.completed", self._count_dropped, order=Order.PLACE)
        on("train.completed", self._count_dropped, order=Order.PLACE)
        on("teardown.ready", self._count_dropped)

    def _begin(self, event: Event) -> None:
        self._loggers = {}

    def _decide(self, event: OutputErrorEvent) -> None:
        waits = self.save_waits if event.output == "checkpoint" else (0,)
        if event.error is not None:
            self._error = f"{type(event.error).__name__}: {event.error}".rstrip(".") + "."
            event.action = "retry" if event.attempt <= len(waits) else "drop"
        if event.action == "retry":
            time.sleep(waits[event.attempt - 1])
        elif event.output == "checkpoint":
            self._note_save(event)
        else:
            self._note_logger(event.source, dropped=event.error is not None)

    def _note_save(self, event: OutputErrorEvent) -> None:
        if event.error is not None and self._failed_saves() >= self.max_failed_saves:
            reason = f"The run can no longer save: {self._error} That is more failures in a row than "
            reason += f"max_failed_saves={self.max_failed_saves} allows. Make room, or repair the storage."
            raise self._incidents.budget_spent(reason, _SAVE) from event.error
        if self._runtime.is_global_zero:  # Under FSDP, all ranks get the error.
            action = "retried" if event.error is None else "dropped"
            self._incidents.record(_SAVE, action, f"A save raised {self._error}", source=event.source)

    def _failed_saves(self) -> int:
        checkpoints = self._runtime.find_plugin(Checkpoints)
        return 0 if checkpoints is None else checkpoints.failed_saves

    def _check_last_save(self, event: Event) -> None:
        if self._failed_saves():
            reason = "Training has ended, and its last checkpoint could not be saved. Call save_checkpoint elsewhere."
            raise self._incidents.budget_spent(reason, _SAVE)

    def _note_logger(self, name: str, dropped: bool) -> None:
        if name not in self._loggers:
            detail = f"{name} raised {self._error} Its further errors in this run aren't warned of."
            action = "dropped" if dropped else "retried"
            incident = self._incidents.record(_LOGGER, action, detail, source=name, dropped_calls=int(dropped))
            self._loggers[name] = incident, 0
        incident, count = self._loggers[name]
        self._loggers[name] = incident, count + dropped

    def _count_dropped(self, event: Event) -> None:
        for name, (incident, count) in self._loggers.items():
            if count != incident["dropped_calls"]:
                self._loggers[name] = self._incidents.amend(incident, action="dropped", dropped_calls=count), count
