"""Handlers that are heard off the training thread. Each has a queue and a thread, so a slow one holds up no other."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextvars
import inspect
import threading
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from time import monotonic
from typing import TYPE_CHECKING, Any

from stepwell_runtime.bus.frozen import frozen
from stepwell_runtime.errors import add_note, warn_without_raising

if TYPE_CHECKING:
    from stepwell_runtime.bus.events import Event
    from stepwell_runtime.bus.subscription import Subscription

#: The event loop of the host that has started this run in a thread.
host_loop: contextvars.ContextVar[asyncio.AbstractEventLoop | None] = contextvars.ContextVar("host_loop", default=None)
#: The share of the time at the end after which only the newest event is still delivered.
_LAST_CALL = 0.8


def running_loop() -> asyncio.AbstractEventLoop | None:
    with suppress(RuntimeError):
        return asyncio.get_running_loop()
    return None


class Background:
    """`bus.background`. Its limits can be assigned."""

    def __init__(self) -> None:
        #: The seconds that a run's end waits for all handlers together.
        self.timeout = 30.0
        #: A handler that is further behind than either of these loses its oldest events.
        self.max_events, self.max_bytes = 1024, 256 * 2**20
        self._workers: list[_Worker] = []
        self._loops: dict[Subscription, asyncio.AbstractEventLoop] = {}

    def note_loop(self, subscription: Subscription) -> None:
        if (loop := running_loop()) is not None:
            self._loops[subscription] = loop

    def deliver(self, subscription: Subscription, event: Event) -> None:
        # A function that hears several signals hears them in order.
        worker = next((each for each in self._workers if each.handler == subscription.handler), None)
        if worker is None:
            # A loop whose own thread is training, as in a notebook, couldn't run anything until the end.
            loops = (host_loop.get(), self._loops.get(subscription))
            loop = next((each for each in loops if each is not None and each is not running_loop()), None)
            self._workers.append(worker := _Worker(self, subscription, loop))
        worker.put(subscription, event)
        if event.exception is None and event.machine != "run":  # Otherwise the end is near, and reports it.
            worker.raise_error()

    def finish(self) -> list[BaseException]:
        """Waits for what is queued, and returns the errors that are yet to be raised."""
        workers, self._workers, began = self._workers, [], monotonic()
        try:
            for share, kept in ((_LAST_CALL, 1), (1.0, 0)):
                for worker in workers:
                    worker.wait(began + share * self.timeout)
                for worker in workers:
                    worker.drop_all_but(kept)
        finally:
            for worker in workers:
                worker.close()
            self._loops = {each: loop for each, loop in self._loops.items() if not loop.is_closed()}
        return [worker.error for worker in workers if worker.error is not None]

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_workers": [], "_loops": {}}


class _Worker:
    def __init__(self, limits: Background, first: Subscription, loop: asyncio.AbstractEventLoop | None) -> None:
        self.handler, self._name, self._runtime = first.handler, first.name, first.bus.runtime
        self._limits, self._host_loop = limits, loop
        self.error: BaseException | None = None
        self._queue: deque[tuple[Subscription, Event, int]] = deque()
        self._bytes = self._dropped = 0
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None
        self._busy = self._closed = False
        self._own_loop: asyncio.AbstractEventLoop | None = None
        self._cancel: Callable[[], Any] | None = None

    # On the training thread.

    def put(self, subscription: Subscription, event: Event) -> None:
        copy, size = frozen(event)
        limits, dropped = self._limits, self._dropped
        with self._changed:
            while self._queue and (len(self._queue) >= limits.max_events or self._bytes + size > limits.max_bytes):
                self._drop_oldest()
            self._queue.append((subscription, copy, size))
            self._bytes += size
            if self._thread is None:
                work = contextvars.copy_context().run
                thread = threading.Thread(target=work, args=(self._work,), name="stepwell-handler", daemon=True)
                thread.start()
                self._thread = thread
            self._changed.notify_all()
        if self._dropped and not dropped:
            warn_without_raising(
                f"The background handler {self._name} can't keep up, so its oldest events are being dropped. Have it "
                "hear fewer with every=, or raise trainer.bus.background.max_events and max_bytes."
            )

    def _drop_oldest(self) -> None:
        self._bytes -= self._queue.popleft()[2]
        self._dropped += 1

    def raise_error(self) -> None:
        error, self.error = self.error, None
        if error is not None:
            raise error

    def wait(self, deadline: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not (self._queue or self._busy), max(0.0, deadline - monotonic()))

    def drop_all_but(self, count: int) -> None:
        with self._changed:
            while len(self._queue) > count:
                self._drop_oldest()

    def close(self) -> None:
        self.drop_all_but(0)
        with self._changed:
            self._closed, unfinished, thread = True, self._busy, self._thread
            self._changed.notify_all()
        if unfinished and (cancel := self._cancel) is not None:
            with suppress(RuntimeError):  # Its loop has closed meanwhile.
                cancel()
        if thread is not None:
            thread.join(0.1 if unfinished else self._limits.timeout)
        if self._dropped or unfinished:
            late = f" It was still at work after {self._limits.timeout:g} s, and was left behind." * unfinished
            missed = f"missed {self._dropped} events" if self._dropped else "didn't finish"
            warn_without_raising(f"The background handler {self._name} {missed}.{late}")

    # On its own thread.

    def _work(self) -> None:
        while (taken := self._take()) is not None:
            subscription, event = taken
            try:
                if inspect.isawaitable(result := self.handler(event)):
                    self._await(result)
            except (asyncio.CancelledError, concurrent.futures.CancelledError):
                self._dropped += 1
            except BaseException as error:
                if subscription.on_error == "warn":
                    subscription.warn_of(error, event.name)
                elif self.error is None:
                    add_note(error, f"Raised by the background handler {subscription.name} at the signal {event.name}.")
                    self.error = error
            taken = event = result = None  # type: ignore[assignment]

    def _take(self) -> tuple[Subscription, Event] | None:
        with self._changed:
            self._busy = False
            self._changed.notify_all()
            # A signal outside a run, as of a save, has no end that would stop this thread.
            self._changed.wait_for(lambda: self._queue or self._closed or not self._runtime.running)
            if not self._queue:
                self._thread, loop, self._own_loop = None, self._own_loop, None
                if loop is not None:
                    loop.close()
                return None
            subscription, event, size = self._queue.popleft()
            self._bytes, self._busy = self._bytes - size, True
            return subscription, event

    def _await(self, result: Awaitable[Any]) -> None:
        async def wait() -> None:
            await result

        if (loop := self._host_loop) is not None and loop.is_running():
            future = asyncio.run_coroutine_threadsafe(wait(), loop)
            self._cancel = future.cancel
            while not concurrent.futures.wait([future], 0.1).done and not future.cancelled():
                if loop.is_closed():
                    future.cancel()
            future.result()
        else:
            loop = self._own_loop = self._own_loop or asyncio.new_event_loop()
            task = loop.create_task(wait())
            self._cancel = lambda: loop.call_soon_threadsafe(task.cancel)
            loop.run_until_complete(task)
