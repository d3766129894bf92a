"""The end of a grace period."""

from __future__ import annotations

import signal
import threading
from collections.abc import Callable
from time import monotonic
from typing import Any

_POLL_SECONDS = 0.02
#: A deadline that finds the run in a bad place is put off by at most this share of its time.
_EXTENSION = 0.25


class Deadline:
    """Calls `expire` once `seconds` are over, and a little later if `inconvenient()`. Make it on the main thread."""

    def __init__(self, seconds: float, inconvenient: Callable[[], object], expire: Callable[[], None]) -> None:
        self._inconvenient = inconvenient
        self._expire = expire
        self._began = monotonic()
        self._latest = self._began + seconds * (1 + _EXTENSION)
        self._over = threading.Event()
        #: The host's handler of SIGALRM and its timer, while those are borrowed.
        self._borrowed: tuple[Any, float, float] | None = None
        self._thread = threading.Thread(target=self._wait, args=(seconds,), name="stepwell-grace", daemon=True)
        try:
            self._thread.start()
        except (RuntimeError, MemoryError):
            # A process has only one alarm, which the host may be using, so it is the second choice.
            if hasattr(signal, "setitimer") and signal.getsignal(signal.SIGALRM) is not None:
                handler = signal.signal(signal.SIGALRM, self._check)
                self._borrowed = handler, *signal.setitimer(signal.ITIMER_REAL, seconds or _POLL_SECONDS, _POLL_SECONDS)

    def cancel(self) -> None:
        self._over.set()
        if self._thread.is_alive():
            self._thread.join()
        if self._borrowed is not None:
            (handler, delay, interval), self._borrowed = self._borrowed, None
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.signal(signal.SIGALRM, handler)
            if delay:
                signal.setitimer(signal.ITIMER_REAL, max(delay - (monotonic() - self._began), _POLL_SECONDS), interval)

    def _wait(self, seconds: float) -> None:
        while not self._over.wait(seconds):
            self._check()
            seconds = _POLL_SECONDS

    def _check(self, *_: Any) -> None:
        if not self._over.is_set() and (monotonic() >= self._latest or not self._inconvenient()):
            self._over.set()
            self._expire()
