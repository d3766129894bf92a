"""A bounded stream of plain-data events, from the training thread to a reader in the host."""

from __future__ import annotations

import asyncio
import threading
import time
import weakref
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

from stepwell.control.rank_sync import only_waits
from stepwell.control.session import Session, promise
from stepwell.metrics import Metrics
from stepwell.orders import Slot
from stepwell_runtime.api import Event, MisconfigurationException, Subscription, fixed_name, handed_out, limits

#: What a host that shows progress needs.
USUAL = (
    "*_batch.completed",
    "train_epoch.completed",
    "validation.completed",
    "test.completed",
    "run.completed",
    "run.failed",
    "run.suspended",
)

#: The streams of runs whose ranks are in other processes, each with its patterns and size. See `relay`.
relayed: weakref.WeakKeyDictionary[Session, list[tuple[weakref.ref[EventStream], tuple[Any, ...], int]]]
relayed = weakref.WeakKeyDictionary()


@handed_out
class EventStream:
    """What `RunHandle.events` returns: an iterator and an async iterator of dicts, which ends with the run."""

    def __init__(self, session: Session, pattern: str | Sequence[str] | None, size: int) -> None:
        patterns = USUAL if pattern is None else tuple(pattern) if isinstance(pattern, list | tuple) else (pattern,)
        if not patterns:
            raise MisconfigurationException(f"{pattern=} names no signal. Give a glob, several, or None.")
        #: How many events were dropped so far, because the reader was `size` behind.
        self.missed = 0
        self._told = 0
        self._size = limits.whole_number("size", size, 1)
        self._session = session
        self._metrics = session.runtime.find_plugin(Metrics)
        self._lock = threading.Lock()
        self._waiting: deque[dict[str, Any]] = deque()
        #: Exists only while a reader waits, so that a busy or absent reader costs the run no wake-up.
        self._news: Future[bool] | None = None
        self._ended = False
        self._subscriptions: list[Subscription] = []
        try:
            for index, each in enumerate(patterns):
                put = partial(_tell, weakref.ref(self), _covering(patterns[:index], each))
                self._subscriptions.append(session.listen(each, put, Slot.STREAM))
        except MisconfigurationException:
            self.close()
            raise
        if only_waits(session.runtime):
            relayed.setdefault(session, []).append((weakref.ref(self), patterns, self._size))

    def close(self) -> None:
        """Stops listening. What has come already can still be read."""
        with self._lock:
            self._ended = True
            subscriptions, self._subscriptions = self._subscriptions, []
            news, self._news = self._news, None
        for each in subscriptions:
            each.remove()
        if news is not None:
            news.set_result(True)

    def __enter__(self) -> EventStream:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __iter__(self) -> EventStream:
        return self

    def __next__(self) -> dict[str, Any]:
        while isinstance(taken := self._take(), Future):
            if self._session.on_training_thread:
                raise RuntimeError("The training thread can't wait for its own events. Read them in another thread.")
            taken.result()
        if taken is None:
            raise StopIteration
        return _with_numbers(taken)

    def __aiter__(self) -> EventStream:
        return self

    async def __anext__(self) -> dict[str, Any]:
        # Before anything is taken, so that a cancelled read loses nothing, and a full stream starves no other task.
        await asyncio.sleep(0)
        while isinstance(taken := self._take(), Future):
            await asyncio.wrap_future(taken)
        if taken is None:
            raise StopAsyncIteration
        if all(getattr(value, "is_cpu", True) for value in taken["metrics"].values()):
            return _with_numbers(taken)
        try:
            return await asyncio.to_thread(_with_numbers, taken)
        except asyncio.CancelledError:
            with self._lock:
                self.missed += 1
                self._told -= taken["missed"]
            raise

    def _take(self) -> dict[str, Any] | Future[bool] | None:
        """The next event, or else what to wait for, or `None` at the end."""
        with self._lock:
            if self._waiting:
                missed, self._told = self.missed - self._told, self.missed
                return {**self._waiting.popleft(), "missed": missed}
            if self._ended:
                return None
            self._news = self._news or promise()
            return self._news

    def _put(self, earlier: tuple[str, ...], event: Event) -> None:
        if earlier and any(fnmatchcase(event.name, each) for each in earlier):
            return
        trainer, exception = event.trainer, event.exception
        stage = trainer.state.stage
        described = {
            "name": event.name,
            "time": time.time(),
            "stage": None if stage is None else stage.value,
            "epoch": trainer.current_epoch,
            "global_step": trainer.global_step,
            "batch_idx": getattr(event, "batch_idx", None),
            "dataloader_idx": getattr(event, "dataloader_idx", None),
            # These are copies, and stay on their device until the reader takes them.
            "metrics": {} if self._metrics is None else self._metrics.logged_metrics,
            "exception": None if exception is None else f"{type(exception).__name__}: {exception}",
        }
        self._add(described)

    def _add(self, described: dict[str, Any], missed: int = 0) -> None:
        with self._lock:
            if self._ended:
                return
            self.missed += missed
            if len(self._waiting) == self._size:
                self._waiting.popleft()
                self.missed += 1
            self._waiting.append(described)
            news, self._news = self._news, None
        if news is not None:
            news.set_result(True)


@fixed_name("_tell")
def _tell(reference: weakref.ref[EventStream], earlier: tuple[str, ...], event: Event) -> None:
    # Weakly, so that a stream which its reader has dropped is neither filled nor kept alive by the trainer.
    if (stream := reference()) is not None:
        stream._put(earlier, event)


def _covering(earlier: Sequence[Any], pattern: Any) -> tuple[str, ...]:
    """Those of the `earlier` patterns that may match a signal of `pattern` too, which must not be told twice."""
    if not isinstance(pattern, str) or any(sign in pattern for sign in "*?["):
        return tuple(earlier)
    return tuple(each for each in earlier if each == pattern or ("." in pattern and fnmatchcase(pattern, each)))


def _with_numbers(event: dict[str, Any]) -> dict[str, Any]:
    return {**event, "metrics": {key: float(value) for key, value in event["metrics"].items()}}
