"""A run in a thread of its own, and the handle by which a host program drives it."""

from __future__ import annotations

import asyncio
import atexit
import concurrent.futures
import contextvars
import functools
import logging
import os
import threading
import weakref
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, Literal

from stepwell.control.commands import Commands, seconds
from stepwell.control.plugin import control_of
from stepwell.control.session import Session
from stepwell.control.stream import EventStream
from stepwell_runtime.api import (
    MisconfigurationException,
    Runtime,
    TrainerFn,
    TrainerStatus,
    handed_out,
    host_loop,
    limits,
    running_loop,
)

log = logging.getLogger("stepwell")

Status = Literal["running", "paused", "finished", "stopped", "failed"]

_ENDINGS: dict[TrainerStatus, Status] = {TrainerStatus.FINISHED: "finished", TrainerStatus.SUSPENDED: "stopped"}
#: The runs that are under way, each with the process that it is in.
_live: dict[RunHandle, int] = {}


def start(runtime: Runtime, /, *args: Any, fn: str = "fit", paused: bool = False, **kwargs: Any) -> RunHandle:
    """`Trainer.start`, for any `Runtime`."""
    names = [each.value for each in TrainerFn]
    if fn not in names:
        raise MisconfigurationException(f"{fn=} isn't a kind of run. Give one of {names}.")
    work = functools.partial(getattr(runtime, str(fn)), *args, **kwargs)
    return RunHandle(runtime, work, limits.switch("paused", paused))


@handed_out
class RunHandle(Commands):
    """One run in the background, as `Trainer.start` returns it. `await run` is `run.wait()` for asyncio."""

    def __init__(self, runtime: Runtime, work: Callable[[], Any], paused: bool) -> None:
        self.trainer: Runtime = runtime
        self._control = control_of(runtime)
        self._session = self._control._session
        self._ending: Status | None = None
        self._result: Any = None
        self._exception: BaseException | None = None
        self._streams: weakref.WeakSet[EventStream] = weakref.WeakSet()
        self._lock = threading.Lock()
        context = contextvars.copy_context()
        context.run(host_loop.set, running_loop())
        self._thread = threading.Thread(target=context.run, args=(self._run, work), name="stepwell-run", daemon=False)
        self._session.reserve(paused)
        _watch_for_exit()
        _live[self] = os.getpid()
        try:
            self._thread.start()
        except RuntimeError:
            self._finish("failed")
            raise
        # Only the arguments are checked before the run's first signal, and a mistake in those is raised here.
        if not self._session.begun.result():
            self.wait()

    @property
    def status(self) -> Status:
        """One of "running", "paused", "finished", "stopped" and "failed"."""
        return self._ending or ("paused" if self.paused else "running")

    def wait(self, timeout: float | None = None) -> Any:
        """Returns the call's result, which is `None` for a stopped run, or raises its exception.

        After `timeout` seconds it raises `TimeoutError`, and the run goes on.
        """
        if threading.current_thread() is self._thread:
            raise RuntimeError("A run can't wait for its own end. Call wait() in another thread.")
        if not concurrent.futures.wait([self._session.closed], seconds(timeout)).done:
            raise self._late("over", timeout)
        if self._thread.is_alive():
            self._thread.join()
        if self._exception is not None:
            raise self._exception
        return self._result

    def events(self, pattern: str | Sequence[str] | None = None, size: int = 1024) -> EventStream:
        """The signals that match a glob or several, from now on, as dicts of plain data.

        By default, the ends of batches, epochs, evaluations and the run. A reader that is `size` events behind loses
        the oldest, and the next event's "missed" says how many.
        """
        stream = EventStream(self._session, pattern, size)
        with self._lock:
            self._streams.add(stream)
            if self._ending is not None:
                stream.close()
        return stream

    # For asyncio.

    async def apause(self, timeout: float | None = None) -> bool:
        """`pause`, without blocking the event loop."""
        return await self._await_hold(timeout, Session.pause)

    async def astep(self, n: int = 1, timeout: float | None = None) -> bool:
        """`step`, without blocking the event loop."""
        return await self._await_hold(timeout, lambda session: session.step(n))

    async def await_for_pause(self, timeout: float | None = None) -> bool:
        """`wait_for_pause`, without blocking the event loop."""
        return await self._await_hold(timeout, Session.next_hold)

    def __await__(self) -> Generator[Any, None, Any]:
        return self._await_end().__await__()

    async def _await_end(self) -> Any:
        if threading.current_thread() is not self._thread:
            try:
                await asyncio.wrap_future(self._session.closed)
            except asyncio.CancelledError:
                self.stop()
                # So that the save is on disk when the task is over. A second cancellation gives this up.
                await asyncio.wrap_future(self._session.closed)
                self._thread.join()
                raise
        return self.wait()

    async def _await_hold(self, timeout: float | None, ask: Callable[[Session], Future[bool]]) -> bool:
        limit = seconds(timeout)
        future = ask(self._session)
        if self._session.on_training_thread:
            return self.paused
        try:
            return future.result() if future.done() else await asyncio.wait_for(asyncio.wrap_future(future), limit)
        except asyncio.TimeoutError:
            raise self._late("held", timeout) from None

    # On the run's thread.

    def _run(self, work: Callable[[], Any]) -> None:
        ending: Status = "failed"
        try:
            self._result = work()
            ending = _ENDINGS.get(self.trainer.state.status, "failed")
        except BaseException as exception:
            self._exception = exception
            if self._session.begun.done():
                # Nobody may ever wait for this run.
                log.error("A run in the background failed with %r. Its wait() raises that.", exception)
        finally:
            self._finish(ending)

    def _finish(self, ending: Status) -> None:
        self._control._retire(self._session)
        with self._lock:
            self._ending = ending
            for stream in list(self._streams):
                stream.close()
        self._session.close()
        _live.pop(self, None)

    def __repr__(self) -> str:
        return f"<RunHandle {self.status}>"


@functools.cache
def _watch_for_exit() -> None:
    # Python joins its threads before it calls atexit's functions, and so would wait for a paused run for ever. This
    # earlier hook is the one that concurrent.futures uses, and at that time loader workers and executors still live.
    with suppress(RuntimeError):
        getattr(threading, "_register_atexit", atexit.register)(_stop_all)


def _stop_all() -> None:
    # A forked loader worker runs this hook too, with a copy of the list and none of the threads.
    runs = [run for run, pid in list(_live.items()) if pid == os.getpid()]
    for run in runs:
        run.stop()
    for run in runs:
        run._thread.join()
