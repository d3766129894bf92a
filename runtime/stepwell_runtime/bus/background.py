"""Handlers that are heard off the training thread. Each has a queue and a thread, so a slow one holds up no other."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextvars
import inspect
import threading
from collections import deque
from collections.abc import Awaitable
from contextlib import suppress
from time import monotonic
from typing import TYPE_CHECKING, Any

from stepwell_runtime.bus.frozen import frozen
from stepwell_runtime.bus.loop_thread import LoopThread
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
        self._own_loop: LoopThread | None = None
        self._lock = threading.RLock()

    def note_loop(self, subscription: Subscription) -> None:
        if (loop := running_loop()) is not None:
            with self._lock:
                self._loops[subscription] = loop

    def deliver(self, subscription: Subscription, event: Event) -> None:
        with self._lock:  # Any thread may send a signal.
            # A function that hears several signals hears them in order.
            worker = next((each for each in self._workers if each.handler == subscription.handler), None)
            worker = worker or self._new_worker(subscription)
            worker.subscription = subscription
            worker.put(subscription, event)
        if event.exception is None and event.machine != "run":  # Otherwise the end is near, and reports it.
            worker.raise_error()

    def _new_worker(self, subscription: Subscription) -> _Worker:
        # A loop whose own thread is training, as in a notebook, couldn't run anything until the end.
        loops = (host_loop.get(), self._loops.get(subscription))
        loop = next((each for each in loops if each is not None and each is not running_loop()), None)
        # A long run may subscribe many functions for one signal each.
        gone = [each for each in self._workers if each.subscription._removed and each.idle and each.error is None]
        for spent in gone:
            self._workers.remove(spent)
            self._loops.pop(spent.subscription, None)
            spent.close()
        self._workers.append(worker := _Worker(self, subscription, loop))
        return worker

    def _shared_loop(self) -> asyncio.AbstractEventLoop:
        """One for all handlers, since a client that they share belongs to the loop that first used it."""
        with self._lock:
            self._own_loop = self._own_loop or LoopThread()
            return self._own_loop.loop

    def finish(self) -> list[BaseException]:
        """Waits for what is queued, and returns the errors that are yet to be raised."""
        began = monotonic()
        try:
            for share, kept in ((_LAST_CALL, 1), (1.0, 0)):
                deadline = began + share * self.timeout
                # A handler may send a signal to one that was idle.
                while monotonic() < deadline and (busy := [each for each in self._workers if not each.idle]):
                    busy[0].wait(deadline)
                for worker in self._workers:
                    worker.drop_all_but(kept)
        finally:
            with self._lock:
                workers, self._workers = self._workers, []
                self._loops = {key: loop for key, loop in self._loops.items() if not (key._removed or loop.is_closed())}
            for worker in workers:
                worker.close()
            with self._lock:
                own, self._own_loop = self._own_loop, None
            if own is not None:
                own.close(max(0.1, began + self.timeout - monotonic()))
        return [worker.error for worker in workers if worker.error is not None]

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({**vars(Background()), **state})


class _Worker:
    def __init__(self, limits: Background, first: Subscription, loop: asyncio.AbstractEventLoop | None) -> None:
        self.handler, self._name, self._runtime = first.handler, first.name, first.bus.runtime
        self._limits, self._host_loop = limits, loop
        #: The one that it last heard by.
        self.subscription = first
        self.error: BaseException | None = None
        self._queue: deque[tuple[Subscription, Event, int]] = deque()
        self._bytes = self._dropped = 0
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None
        self._busy = self._closed = False
        self._awaited: concurrent.futures.Future[Any] | None = None

    @property
    def idle(self) -> bool:
        with self._changed:
            return not (self._queue or self._busy)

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
        if (error := self.error) is not None:
            self.error = None
            raise error

    def wait(self, deadline: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self.idle, max(0.0, deadline - monotonic()))

    def drop_all_but(self, count: int) -> None:
        with self._changed:
            while len(self._queue) > count:
                self._drop_oldest()

    def close(self) -> None:
        self.drop_all_but(0)
        with self._changed:
            self._closed, unfinished, thread, awaited = True, self._busy, self._thread, self._awaited
            self._changed.notify_all()
        if awaited is not None:
            with suppress(RuntimeError):  # Its loop has closed meanwhile.
                awaited.cancel()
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
            while not (self._queue or self._closed) and self._runtime.running:
                self._changed.wait(1.0)
            if not self._queue:
                self._thread = None
                return None
            subscription, event, size = self._queue.popleft()
            self._bytes, self._busy = self._bytes - size, True
            return subscription, event

    def _await(self, result: Awaitable[Any]) -> None:
        async def outcome() -> BaseException | None:
            try:
                await result
            except (SystemExit, KeyboardInterrupt) as error:  # asyncio would end the whole loop for these.
                return error
            return None

        loop = self._host_loop
        if loop is None or not loop.is_running():
            loop = self._limits._shared_loop() if self._runtime.running and not self._closed else None
        if loop is None:
            error = asyncio.run(outcome())
        else:
            future = asyncio.run_coroutine_threadsafe(outcome(), loop)
            with self._changed:
                self._awaited = future
            try:
                while not (self._closed or loop.is_closed() or future.done()):
                    concurrent.futures.wait([future], 0.1)
                with suppress(RuntimeError):  # Its loop has closed.
                    future.cancel()
                error = future.result()
            finally:
                self._awaited = None
        if error is not None:
            raise error
