"""A thread that looks at the machines now and then, and reports when they have stopped moving."""

from __future__ import annotations

import itertools
import logging
import math
import shlex
import threading
from collections.abc import Callable
from time import perf_counter
from typing import TYPE_CHECKING, Any

from stepwell.control import Control
from stepwell.control.path import path_of
from stepwell.control.rank_sync import only_waits, strategy_of
from stepwell.history.plugin import History
from stepwell.orders import Slot
from stepwell.recovery.worker_stacks import of_workers
from stepwell.watchdog.baselines import Activity, Baselines
from stepwell.watchdog.stall import Stall, all_stacks
from stepwell.watchdog.stall_report import StallReporter
from stepwell_runtime.api import MisconfigurationException, Order, check_callable

if TYPE_CHECKING:
    from stepwell_runtime.api import Event, Machine, Runtime

log = logging.getLogger("stepwell")

#: How long the end of a run waits for an `on_stall` that hasn't returned.
_JOIN_SECONDS = 5.0
#: A rank looks for another's stall at one sample in so many, which spares a shared disk.
_SAMPLES_PER_POLL = 5


class Watchdog:
    """Reports a state that lasts too long, once, with all threads' stacks. It does nothing per batch.

    Args:
        limit: the seconds that any state may last. Without one, the next three arguments decide.
        factor: how many times longer than usual a state may last.
        floor: the seconds that a state may always last.
        first_floor: the same for a machine's first pass, which may compile, download or start workers.
        on_stall: called with the `Stall`, on the watchdog's thread, after the warning is logged.
    """

    def __init__(
        self,
        limit: float | None = None,
        *,
        factor: float = 10.0,
        floor: float = 60.0,
        first_floor: float = 600.0,
        on_stall: Callable[[Stall], Any] | None = None,
    ) -> None:
        self.limit = None if limit is None else _above("limit", limit, 0)
        self.factor = _above("factor", factor, 1)
        self.floor = _above("floor", floor, 0)
        self.first_floor = _above("first_floor", first_floor, 0)
        if on_stall is not None:
            check_callable(on_stall, "on_stall callback", "stall")
        self.on_stall = on_stall
        #: One for each runtime that is running, so that trainers can share a watchdog.
        self._watches: dict[int, _Watch] = {}

    def attach(self, runtime: Runtime) -> None:
        runtime.on("run.ready", self._start, order=Slot.WATCHDOG_START, durable=True)
        runtime.on("setup.ready", self._join, order=Slot.WATCHDOG_START, durable=True)
        runtime.on("restore.completed", self._count_from_here, order=Order.REPORT, durable=True)
        for ending in ("completed", "failed", "suspended"):
            runtime.on(f"run.{ending}", self._end, order=Slot.WATCHDOG_END, durable=True)

    def _start(self, event: Event) -> None:
        if only_waits(event.trainer):
            return
        watch = self._watches[id(event.trainer)] = _Watch(self, event.trainer)
        try:
            watch.thread.start()
        except RuntimeError as error:
            log.warning("The watchdog can't start: %s. The run goes on without it.", error)

    def _join(self, event: Event) -> None:
        watch = self._watches.get(id(event.trainer))
        strategy = strategy_of(event.trainer)
        if watch is not None and strategy is not None:
            watch.reporter = StallReporter(event.trainer, strategy, threading.get_ident())

    def _count_from_here(self, event: Event) -> None:
        if (watch := self._watches.get(id(event.trainer))) is not None:
            watch.baselines.count_from_here()

    def _end(self, event: Event) -> None:
        if (watch := self._watches.pop(id(event.trainer), None)) is not None:
            watch.over.set()
            if watch.thread.is_alive():
                watch.thread.join(_JOIN_SECONDS)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_watches": {}}


class _Watch:
    """The sampling of one run. A *wait* is the time from one transition, of any machine, to the next."""

    def __init__(self, watchdog: Watchdog, runtime: Runtime) -> None:
        self._watchdog = watchdog
        self._runtime = runtime
        self._training_thread = threading.get_ident()
        self._interval = min(1.0, max(0.002, (watchdog.limit or watchdog.floor) / 10))
        self.baselines = Baselines(runtime)
        self.reporter: StallReporter | None = None
        self.over = threading.Event()
        self.thread = threading.Thread(target=self._watch, name="stepwell-watchdog", daemon=True)
        self._sampled_at = perf_counter()
        self._began = self._waited = 0.0
        self._activity: Activity | None = None
        self._reported = self._was_paused = False

    def _watch(self) -> None:
        try:
            for count in itertools.count(1):
                if self.over.wait(self._interval):
                    return
                self._sample()
                if self.reporter is not None and count % _SAMPLES_PER_POLL == 0:
                    self.reporter.answer_others(self._was_paused)
        except Exception:
            log.warning("The watchdog has failed. The run goes on without it.", exc_info=True)

    def _last_move(self) -> float:
        return max(machine.since for machine in list(self._runtime.bus.machines.values()))

    def _sample(self) -> None:
        runtime = self._runtime
        began = self._last_move()
        active = runtime.active_machines()
        now = perf_counter()
        # A process that was stopped as a whole, as by Ctrl-Z, hasn't stalled for that time.
        elapsed, self._sampled_at = min(now - self._sampled_at, self._interval + 1.0), now
        if began != self._began:
            if self._activity is not None:
                self.baselines.learn(self._activity, self._waited)
            self._began, self._waited, self._activity, self._reported = began, min(now - began, elapsed), None, False
        else:
            self._waited += elapsed
        was_paused = self._was_paused
        self._was_paused = any(isinstance(plugin, Control) and plugin.paused for plugin in list(runtime.plugins))
        if was_paused or self._was_paused or not active:
            self._waited, self._activity = 0.0, None
            return
        self._activity = activity = Activity(active[-1].name, active[-1].state, runtime.state.stage)
        if not self._reported and self._waited > (allowed := self._allowed(activity, active)):
            handler = runtime.bus.current
            stacks = all_stacks(self._training_thread, of_workers(runtime))
            name = None if handler is None else handler.name
            stall = Stall(activity.machine, activity.state, path_of(active), self._waited, allowed, name, stacks)
            if self._last_move() == began:  # Or else the stacks are of another activity.
                self._reported = True
                self._report(stall)

    def _allowed(self, activity: Activity, active: list[Machine]) -> float:
        watchdog = self._watchdog
        if watchdog.limit is not None:
            return watchdog.limit
        usual = self.baselines.usual(activity, active)
        return max(watchdog.floor, watchdog.first_floor if usual is None else watchdog.factor * usual)

    def _report(self, stall: Stall) -> None:
        # What becomes of the run is up to `on_stall`, which under `stepwell run --restarts` ends it.
        log.warning("%s%s", str(stall), "" if self._watchdog.on_stall else "\n\nThe run is left running.")
        if (history := self._runtime.find_plugin(History)) is not None:
            history.note("stall", str(stall))
        if self.reporter is not None and self.reporter.report():
            log.warning("To see all ranks side by side: stepwell inspect %s", shlex.quote(self.reporter.folder))
        if self._watchdog.on_stall is not None:
            try:
                self._watchdog.on_stall(stall)
            except Exception:
                log.warning("The watchdog's on_stall callback has failed.", exc_info=True)


def _above(name: str, value: Any, least: int) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not least < value < math.inf:
        raise MisconfigurationException(f"The watchdog's {name} can't be {value!r}. Give a number above {least}.")
    return float(value)
