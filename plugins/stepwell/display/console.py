"""Messages and results, for a script that has set up no logging of its own."""

from __future__ import annotations

import logging
import re
import sys
import threading
from typing import Any

from stepwell.display.text import table, write
from stepwell.orders import Slot
from stepwell_runtime.api import Event, Order, RunEvent, Runtime, TrainerFn

log = logging.getLogger("stepwell")


class _Messages(logging.Handler):
    """On the `stepwell` logger from the first of the runs that overlap until the last has ended."""

    def __init__(self) -> None:
        super().__init__()
        self._runs: set[int] = set()
        self._guard = threading.Lock()
        self._level_set = False

    def emit(self, record: logging.LogRecord) -> None:
        try:
            # Looked up each time, since a progress bar takes the stream over in order to stay below the text.
            print(self.format(record), file=sys.stderr, flush=True)
        except Exception:
            self.handleError(record)

    def join(self, run: int) -> None:
        with self._guard:
            if not self._runs:
                if log.hasHandlers():
                    return
                log.addHandler(self)
                self._level_set = log.level == logging.NOTSET
                if self._level_set:
                    log.setLevel(logging.INFO)
            self._runs.add(run)

    def leave(self, run: int) -> None:
        with self._guard:
            if self._runs == {run}:
                log.removeHandler(self)
                if self._level_set and log.level == logging.INFO:
                    log.setLevel(logging.NOTSET)
            self._runs.discard(run)


_messages = _Messages()


class _OnlyWarnings(logging.Filter):
    """For the ranks that would repeat rank 0's messages to a host that has set up logging."""

    def filter(self, record: logging.LogRecord) -> bool:
        return record.levelno != logging.INFO


class Console:
    """Prints the results of `validate` and `test`, and shows Stepwell's messages unless the host handles them."""

    def __init__(self) -> None:
        self._quiet = _OnlyWarnings()

    def attach(self, runtime: Runtime) -> None:
        runtime.on("run.ready", self._show_messages, order=Slot.PREPARE, durable=True)
        runtime.on("run.completed", self._print_results, order=Order.REPORT, durable=True)
        for state in ("completed", "failed", "suspended"):
            runtime.on(f"run.{state}", self._hide_messages, order=Slot.CONSOLE_CLOSE, durable=True)

    def _show_messages(self, event: Event) -> None:
        if event.trainer.is_global_zero:
            _messages.join(id(self))
        else:
            log.addFilter(self._quiet)

    def _hide_messages(self, event: Event) -> None:
        _messages.leave(id(self))
        log.removeFilter(self._quiet)

    def _print_results(self, event: RunEvent) -> None:
        options, results = event.options, event.result
        wanted = options.verbose and options.fn in (TrainerFn.VALIDATING, TrainerFn.TESTING)
        if not (wanted and event.trainer.is_global_zero and isinstance(results, list)):
            return
        columns = [
            {re.sub(r"/dataloader_idx_\d+$", "", str(key)): value for key, value in result.items()}
            for result in results
            if isinstance(result, dict)
        ]
        if names := list(dict.fromkeys(name for column in columns for name in column)):
            heads = ["Value"] if len(columns) == 1 else [f"Loader {index}" for index in range(len(columns))]
            rows = [[name, *(_figure(column.get(name, "")) for column in columns)] for name in names]
            write(table([["Test metric" if options.fn is TrainerFn.TESTING else "Validation metric", *heads], *rows]))


def _figure(value: Any) -> str:
    return f"{value:.6g}" if isinstance(value, float) else str(value)
