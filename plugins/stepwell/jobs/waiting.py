"""One piece of code for a command's plain and awaitable forms: a generator that yields whenever it has to wait."""

from __future__ import annotations

import asyncio
import math
import threading
import time
from collections.abc import Generator
from concurrent.futures import Future
from typing import TypeVar

from stepwell_runtime.api import MisconfigurationException

_Result = TypeVar("_Result")
#: Yields what it is waiting for.
Steps = Generator[str, None, _Result]

_POLL_SECONDS = 0.02


def finish(steps: Steps[_Result], timeout: float | None, cancelled: threading.Event | None = None) -> _Result:
    if timeout is not None and (type(timeout) not in (int, float) or not timeout >= 0):
        raise MisconfigurationException(f"{timeout=} isn't a time. Give seconds, from 0, or None for no limit.")
    deadline = time.monotonic() + (math.inf if timeout is None else timeout)
    cancelled = cancelled or threading.Event()
    while True:
        try:
            wanted = next(steps)
        except StopIteration as end:
            result: _Result = end.value
            return result
        if time.monotonic() >= deadline or cancelled.wait(_POLL_SECONDS):
            raise TimeoutError(f"The job wasn't {wanted} within {timeout} s. Wait longer.")


async def afinish(steps: Steps[_Result], timeout: float | None) -> _Result:
    """In a thread of its own, since a few long waits would fill the loop's executor."""
    future: Future[_Result] = Future()
    future.set_running_or_notify_cancel()
    cancelled = threading.Event()

    def work() -> None:
        try:
            future.set_result(finish(steps, timeout, cancelled))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=work, name="stepwell-job", daemon=True).start()
    try:
        return await asyncio.wrap_future(future)
    finally:
        cancelled.set()
