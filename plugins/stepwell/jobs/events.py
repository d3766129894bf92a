"""A job's events. They are read from its records, so none is lost; the run's socket says when there are more."""

from __future__ import annotations

import asyncio
import threading
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Any

from stepwell.history.format import BATCH, Batch
from stepwell.history.tail import Tail
from stepwell.jobs.sockets import Sockets
from stepwell.jobs.waiting import Steps, afinish, finish
from stepwell.launcher.job_folder import JobFolder
from stepwell.remote import RemoteError, ask
from stepwell_runtime.api import MisconfigurationException, handed_out

_RUN_ENDS = ("run.completed", "run.failed", "run.suspended")
_NOTES = ("resumed", "rewound", "saved", "save failed", "incident", "command", "stall")
_NAMES = (
    *("train_batch.completed", "train_epoch.completed", "validation.completed", "test.completed", "logged", "note"),
    *("run.started", *_RUN_ENDS, *_NOTES),
)
_BLANK = dict.fromkeys(("time", "epoch", "global_step", "batch_idx", "exception", "text"))


@handed_out
class JobEvents:
    """What `Job.events` returns: an iterator and an async iterator of dicts, which ends with the job."""

    def __init__(self, folder: JobFolder, pattern: str | Sequence[str] | None, after: int) -> None:
        patterns = ["*"] if pattern is None else list(pattern) if isinstance(pattern, list | tuple) else [pattern]
        self._names: set[str] = set()
        for each in patterns or [None]:
            if not (names := [name for name in _NAMES if isinstance(each, str) and fnmatchcase(name, each)]):
                raise MisconfigurationException(f"{each!r} matches no event of a job. They are: {', '.join(_NAMES)}.")
            self._names.update(names)
        if type(after) is not int:
            raise MisconfigurationException(f"{after=} isn't an event's index. Give a whole number.")
        self._folder, self._sockets, self._after = folder, Sockets(folder), after
        #: Each open run's number in the job, the restart that it is of, and its record.
        self._tails: list[tuple[int, int, Tail]] = []
        self._listed_to = self._runs = self._restart = self._count = 0
        self._written = -1
        self._waiting: deque[dict[str, Any]] = deque()
        self._reading = threading.Lock()  # The thread of a cancelled read may still be at work.
        self._closed = False

    def close(self) -> None:
        """Ends the iteration, also in another thread. A reader holds nothing open, so it need not be closed."""
        self._closed = True

    def __enter__(self) -> JobEvents:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __iter__(self) -> JobEvents:
        return self

    def __next__(self) -> dict[str, Any]:
        if not self._waiting:
            finish(self._fill(), None)
        if self._closed or not self._waiting:
            raise StopIteration
        return self._waiting.popleft()

    def __aiter__(self) -> JobEvents:
        return self

    async def __anext__(self) -> dict[str, Any]:
        await (asyncio.sleep(0) if self._waiting else afinish(self._fill(), None))
        if self._closed or not self._waiting:
            raise StopAsyncIteration
        return self._waiting.popleft()

    def _fill(self) -> Steps[None]:
        while not (self._waiting or self._closed):
            live = self._folder.is_live()  # Asked first, so that what a dead job wrote last is still read.
            with self._reading:
                if self._read():
                    continue
            if not live:
                return
            before = self._written
            if (run := self._sockets.present()) is not None:
                with suppress(RemoteError):
                    self._written = ask(run, "watch", written=before)["written"]
            if self._written == before:
                yield "heard from"

    def _read(self) -> bool:
        lines, self._listed_to = self._folder.lines("records", self._listed_to)
        for line in lines:
            self._tails.append((self._runs, line["restart"], Tail(line["path"], line["offset"])))
            self._runs, self._restart = self._runs + 1, line["restart"]
        for entry in list(self._tails):
            run, restart, tail = entry
            records = tail.read()
            events = [event for event in map(_event, records) if event is not None]
            for event in events:
                if self._count > self._after and event["name"] in self._names:
                    self._waiting.append({**_BLANK, "metrics": {}, **event, "index": self._count, "run": run})
                self._count += 1
            if any(each["name"] in _RUN_ENDS for each in events) or (not records and restart < self._restart):
                self._tails.remove(entry)
            if records:
                return True
        return False


def _event(record: Any) -> dict[str, Any] | None:
    match record:
        case bytes() if len(record) == BATCH.size:
            batch = Batch.unpacked(record)
            place = {"global_step": batch.step + batch.steps, "epoch": batch.epoch, "batch_idx": batch.batch_idx}
            return {
                "name": "train_batch.completed",
                **place,
                "metrics": {} if batch.loss is None else {"loss": batch.loss},
            }
        case ("event", dict(event)):
            return event
        case ("attempt", dict(attempt)):
            return {
                "name": "run.started",
                "time": attempt["time"],
                "global_step": attempt["step"],
                "text": attempt["fn"],
            }
        case ("logged", step, _, values):
            return {"name": "logged", "global_step": step, "metrics": values}
        case ("note", kind, step, time, text):
            name, text = (kind, text) if kind in _NOTES else ("note", f"{kind}: {text}")
            return {"name": name, "time": time, "global_step": step, "text": text}
    return None
