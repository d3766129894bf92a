"""Writing and removing checkpoints in the background, strictly in order."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from typing import Any


class Writer:
    """Does its jobs one after another on a thread that lives only while there are some, or without one if it must.

    Once a job has failed, those behind it aren't done: a file is never pruned in favour of one that wasn't written.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        #: Held by the thread that is doing the jobs.
        self._turn = threading.RLock()
        #: Each job, until it's done, and what to call if it fails.
        self._jobs: deque[tuple[Callable[[], None], Callable[[], object]]] = deque()
        self._thread: threading.Thread | None = None
        self._error: BaseException | None = None
        #: The job that failed and those behind it, until `forget`.
        self._undone: list[tuple[Callable[[], None], Callable[[], object]]] = []

    def submit(self, job: Callable[[], None], on_failure: Callable[[], object]) -> None:
        with self._lock:
            if self._error is not None:
                self._undone.append((job, on_failure))
                return
            self._jobs.append((job, on_failure))
            if len(self._jobs) > 1:
                return
        thread = threading.Thread(target=self._work, args=(BaseException,), name="stepwell-checkpoints")
        try:
            thread.start()
        except (RuntimeError, MemoryError):
            self._work(Exception)
        else:
            self._thread = thread

    def wait(self) -> None:
        """Returns when all jobs are done. Raises, once, what a failed one raised."""
        # There are jobs left for this thread only if an interruption kept the other from starting.
        self._work(Exception)
        thread, self._thread = self._thread, None
        if thread is not None:
            thread.join()
        error, self._error = self._error, None
        if error is not None:
            raise error

    def redo(self) -> None:
        """After `wait` has raised: does the jobs that were left, in this thread."""
        with self._lock:
            self._jobs.extend(self._undone)
        self.wait()

    def forget(self) -> None:
        """Frees the jobs that were left, one of which holds a copy of the state."""
        self._undone = []

    def _work(self, failures: type[BaseException]) -> None:
        """A job that is cut short by anything but `failures`, such as Ctrl-C, is done again by the next `wait`."""
        with self._turn:
            while self._jobs:
                job, on_failure = self._jobs[0]
                try:
                    job()
                except failures as error:
                    with self._lock:
                        self._error, self._undone = error, list(self._jobs)
                        self._jobs.clear()
                    on_failure()
                else:
                    with self._lock:
                        self._jobs.popleft()

    def __reduce__(self) -> tuple[Any, ...]:
        return Writer, ()
