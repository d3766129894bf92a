"""Wall-clock time for each machine and each handler."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from time import perf_counter
from typing import Any, cast

from stepwell.display.text import table, write
from stepwell.loggers.lookup import log_dir_of
from stepwell.orders import Slot
from stepwell.storage import PathLike, write_text
from stepwell_runtime.api import Event, Runtime, fixed_name, handed_out

_MOST_HANDLERS = 20


@handed_out
@dataclass
class Timing:
    """The seconds spent in something: in `total`, and on its `own`, without the machines and handlers inside it."""

    calls: int = 0
    total: float = 0.0
    own: float = 0.0


@dataclass
class _Span:
    name: str
    timing: Timing
    began: float
    inside: float = 0.0


class SimpleProfiler:
    """Times every machine and every handler, and reports when a run ends.

    Args:
        dirpath: the folder of the report. By default the trainer's `log_dir`.
        filename: write the report to `<fn>-<filename>.txt`. With neither argument, it is printed.
    """

    def __init__(self, dirpath: PathLike | None = None, filename: str | None = None) -> None:
        self.dirpath = None if dirpath is None else os.fspath(dirpath)
        self.filename = filename
        #: The present or the last run's times: by machine or `profile` block, and by "<handler> at <signal>".
        self.machines: dict[str, Timing] = {}
        self.handlers: dict[str, Timing] = {}
        self._open: list[_Span] = []
        self._trainer = cast(Runtime, None)  # Until `attach`.
        self._fn = ""

    def attach(self, runtime: Runtime) -> None:
        self._trainer = runtime
        runtime.on("*.ready", self._begin_pass, order=Slot.FIRST, durable=True)
        for state in ("completed", "failed", "suspended"):
            runtime.on(f"*.{state}", self._end_pass, order=Slot.GATE, durable=True)
        runtime.bus.around_handlers(self._time_handler)

    @contextmanager
    def profile(self, name: str) -> Iterator[None]:
        """Times a block of your own, which is then listed among the machines."""
        depth = len(self._open)
        self._push(name, self.machines)
        try:
            yield
        finally:
            self._pop_to(depth)

    def summary(self) -> str:
        """The report on the last run."""
        whole = sum(timing.own for timing in (*self.machines.values(), *self.handlers.values())) or 1.0
        parts = [f"Profile of {self._fn}. Own time leaves out the machines and handlers inside."]
        for title, timings, most in (("Machine", self.machines, None), ("Handler", self.handlers, _MOST_HANDLERS)):
            rows = [[title, "Calls", "Total (s)", "Mean (ms)", "Own (s)", "Own (%)"]]
            for name, each in sorted(timings.items(), key=lambda item: -item[1].own)[:most]:
                mean = 1e3 * each.total / max(each.calls, 1)
                share = 100 * each.own / whole
                rows.append(
                    [name, f"{each.calls:,}", *(f"{x:.3f}" for x in (each.total, mean, each.own)), f"{share:.1f}"]
                )
            parts.append(table(rows))
        return "\n\n".join(parts)

    @fixed_name("{cls}._begin_pass")
    def _begin_pass(self, event: Event) -> None:
        if event.machine == "run":
            self._fn, self.machines, self.handlers, self._open = str(event.trainer.state.fn), {}, {}, []
            self._begin_run()
        if self._open or event.machine == "run":
            self._push(event.machine, self.machines)

    @fixed_name("{cls}._end_pass")
    def _end_pass(self, event: Event) -> None:
        timing = self.machines.get(event.machine)
        # After a resume, a pass can end that didn't begin in this run.
        depth = next((at for at, span in enumerate(self._open) if span.timing is timing), None)
        if depth is not None:
            self._pop_to(depth)
            if event.machine == "run":
                self._end_run()

    def _time_handler(self, event: Event, work: Callable[[], Any]) -> None:
        subscription = self._trainer.bus.current
        assert subscription is not None
        depth = len(self._open)
        if not depth or isinstance(getattr(subscription.handler, "__self__", None), SimpleProfiler):
            work()
            return
        self._push(f"{subscription.name} at {event.name}", self.handlers)
        try:
            work()
        finally:
            self._pop_to(depth)

    def _push(self, name: str, timings: dict[str, Timing]) -> None:
        timing = timings.get(name) or timings.setdefault(name, Timing())
        self._entered(name)
        self._open.append(_Span(name, timing, perf_counter()))

    def _pop_to(self, depth: int) -> None:
        while len(self._open) > depth:
            span = self._open.pop()
            seconds = perf_counter() - span.began
            timing = span.timing
            timing.calls += 1
            timing.total += seconds
            timing.own += seconds - span.inside
            if self._open:
                self._open[-1].inside += seconds
            self._left()

    # For subclasses.

    def _begin_run(self) -> None:
        pass

    def _entered(self, name: str) -> None:
        pass

    def _left(self) -> None:
        pass

    def _end_run(self) -> None:
        if self.dirpath is not None or self.filename is not None:
            write_text(self._path(".txt"), lambda file: file.write(self.summary() + "\n"))
        elif self._trainer is None or self._trainer.is_global_zero:
            write(self.summary())

    def _path(self, suffix: str) -> str:
        trainer = self._trainer
        rank = f"-{trainer.global_rank}" if trainer.world_size > 1 else ""
        folder = self.dirpath or log_dir_of(trainer)
        return os.path.join(folder, f"{self._fn}-{self.filename or 'profile'}{rank}{suffix}")
