"""Writing and removing checkpoints in the background, strictly in order."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from typing import Any


class Writer:
    """Does its jobs one after another on a thread that lives only while there are some.

    Once a job has failed, those behind it are dropped: a file is never pruned in favour of one that wasn't written.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._jobs: deque[Callable[[], None]] = deque()
        self._thread: threading.Thread | None = None
        self._working = False
        self._idle = threading.Event()
        self._idle.set()
        self._error: BaseException | None = None

    def submit(self, job: Callable[[], None], on_failure: Callable[[], object]) -> None:
        with self._lock:
            if self._error is not None:
                return
            self._jobs.append(job)
            if not self._working:
                self._working = True
                self._idle.clear()
                self._thread = threading.Thread(target=self._work, args=(on_failure,), name="stepwell-checkpoints")
                self._thread.start()

    def wait(self) -> None:
        """Returns when all jobs are done. Raises, once, what a failed one raised."""
        # An interrupted Thread.join can leave a running thread marked as stopped, so an event is waited for first.
        self._idle.wait()
        thread, self._thread = self._thread, None
        if thread is not None:
            thread.join()
        error, self._error = self._error, None
        if error is not None:
            raise error

    def _work(self, on_failure: Callable[[], object]) -> None:
        while True:
            with self._lock:
                if not self._jobs:
                    self._working = False
                    self._idle.set()
                    return
            try:
                self._jobs.popleft()()
            except BaseException as error:
                with self._lock:
                    self._error = error
                    self._jobs.clear()
                on_failure()

    def __reduce__(self) -> tuple[Any, ...]:
        return Writer, ()
