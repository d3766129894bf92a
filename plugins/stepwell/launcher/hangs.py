"""Under `--restarts`, a run that hangs is ended, so that it can be started again."""

from __future__ import annotations

import faulthandler
import signal
import sys
import threading
from functools import partial

from stepwell.orders import Slot
from stepwell.watchdog import Stall, Watchdog
from stepwell_runtime.api import Event, Runtime

#: One that programs hardly ever handle themselves.
_SIGNAL = getattr(signal, "SIGRTMAX", signal.SIGUSR2)
#: How long a run that hangs has to begin its teardown, and then to finish it, before its process ends regardless.
_LEAVE_SECONDS, _SAVE_SECONDS = 10.0, 600.0


class Hang(BaseException):
    """Raised in the code that hangs. Not an `Exception`, which that code might take for one of its own."""


class EndOnHang:
    """Interrupts a run that the watchdog has found stalled, which then saves as after any failure."""

    def __init__(self, floor: float | None) -> None:
        self._floor = floor
        self._hung = False
        self._over: threading.Event | None = None

    def attach(self, runtime: Runtime) -> None:
        self._watchdog = watchdog = runtime.require_plugin(Watchdog, add=True)
        watchdog.on_stall = partial(self._interrupt, watchdog.on_stall)
        on = partial(runtime.on, durable=True, order=Slot.WATCHDOG_START)
        on("setup.ready", self._begin)
        on("teardown.ready", self._leave_time_to_save)
        for ending in ("completed", "failed", "suspended"):
            on(f"run.{ending}", self._end, order=Slot.WATCHDOG_END)

    def _begin(self, event: Event) -> None:
        if threading.current_thread() is threading.main_thread():
            signal.signal(_SIGNAL, _raise)
        self._over = over = threading.Event()
        self._thread = threading.Thread(target=self._show_life, args=(over,), name="stepwell-life", daemon=True)
        self._thread.start()

    def _show_life(self, over: threading.Event) -> None:
        """The watchdog needs the GIL. If something never gives that up, faulthandler's own thread ends the process."""
        seconds = (self._watchdog.limit or self._floor or self._watchdog.first_floor) + _LEAVE_SECONDS
        while True:
            _exit_after(seconds)
            if over.wait(_LEAVE_SECONDS / 4):
                return

    def _stop_showing_life(self) -> None:
        over, self._over = self._over, None
        if over is not None:
            over.set()
            self._thread.join()

    def _interrupt(self, users: object, stall: Stall) -> None:
        self._hung = True
        self._stop_showing_life()
        _exit_after(_LEAVE_SECONDS)
        try:
            if callable(users):
                users(stall)
        finally:
            if signal.getsignal(_SIGNAL) is _raise:
                signal.pthread_kill(threading.main_thread().ident or 0, _SIGNAL)

    def _leave_time_to_save(self, event: Event) -> None:
        if self._hung:
            _exit_after(_SAVE_SECONDS)

    def _end(self, event: Event) -> None:
        self._stop_showing_life()
        if self._hung and isinstance(event.exception, BaseException):
            _exit_after(_LEAVE_SECONDS)  # What hung may also keep the interpreter from ending.
        else:
            faulthandler.cancel_dump_traceback_later()
        self._hung = False

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_over": None, "_thread": None}


def _raise(number: int, frame: object) -> None:
    raise Hang("The watchdog has ended this run, which made no progress.")


def _exit_after(seconds: float) -> None:
    faulthandler.dump_traceback_later(seconds, exit=True, file=sys.__stderr__ or 2)
