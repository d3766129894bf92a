"""Polls this user's live runs, and remembers what the page shows of them."""

from __future__ import annotations

import asyncio
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from time import monotonic, time
from typing import Any

from stepwell.remote import RemoteError, RunAddress, ask, live_runs
from stepwell.remote.comparison import compare, is_waiting, still_for
from stepwell.remote.jobs import Job, jobs_of
from stepwell.remote.position_text import short_path
from stepwell.remote.stack import telling_line
from stepwell.ui.curves import Curves
from stepwell.ui.timing import Timing
from stepwell.ui.tree import Tree

#: Seconds between snapshots of a run that a page is showing, and of any other.
SHOWN_INTERVAL, HIDDEN_INTERVAL = 0.1, 1.0
ENDED_RUNS_KEPT = 8
_PASSED_ON = (
    *("module", "command", "fn", "stage", "epoch", "global_step", "max_epochs", "max_steps", "batches_per_epoch"),
    *("active", "handler", "pausing", "stack", "exception", "changes", "learning_rates"),
)


class WatchedRun:
    def __init__(self, address: RunAddress) -> None:
        self.address = address
        self.curves = Curves()
        self.rates = Curves()
        self.ended = False
        self.job: Job | None = None
        self.rank: int | None = None
        self.problem: str | None = None
        self.shown_at = float("-inf")
        self._snapshot: dict[str, Any] = {}
        self._rows: list[dict[str, Any]] = []
        self._tree = Tree()
        self._timing = Timing()
        self._answered_at = monotonic()
        self._age = 0.0

    def take(self, snapshot: dict[str, Any]) -> None:
        now = monotonic()
        step = snapshot["global_step"]
        self._rows = self._tree.rows(snapshot)
        self._timing.add(now, snapshot)
        # Until a validation has ended, its metrics are means over only some of its batches.
        if not (snapshot["fn"] == "fit" and "validation" in snapshot["active"]):
            self.curves.add(step, snapshot["metrics"])
        names = [f"lr {name}" for name in snapshot["learning_rate_names"]]
        self.rates.add(step, dict(zip(["lr"] if len(names) == 1 else names, snapshot["learning_rates"], strict=True)))
        self._answered_at, self._age = now, time() - snapshot["started_at"]
        self._snapshot, self.problem = snapshot, None

    @property
    def status(self) -> str:
        if self._snapshot.get("exception"):
            return "failed"
        if self.ended:
            return "ended"
        # A run closes its socket a moment before it leaves the list, which is no reason for alarm.
        if self.problem is not None and monotonic() - self._answered_at > 0.75:
            return "silent"
        if not self._snapshot:
            return "connecting"
        if self._snapshot["paused"]:
            return "paused"
        if self._timing.stuck_seconds is not None:
            return "stuck"
        return "pausing" if self._snapshot.get("pausing") else "running"

    def summary(self) -> dict[str, Any]:
        named = {name: self._snapshot.get(name) for name in ("module", "fn")}
        who = {"id": self.address.id, "pid": self.address.pid, "rank": self.rank}
        return {**who, "status": self.status, "ended": self.ended, **named}

    def as_rank(self) -> dict[str, Any]:
        """What is shown of it beside the other ranks."""
        if not (snapshot := self._snapshot):
            return self.summary()
        answers = self.status != "silent"
        return {
            **self.summary(),
            "global_step": snapshot["global_step"],
            "where": short_path(snapshot),
            "line": telling_line(snapshot["stack"]),
            "seconds": still_for(snapshot) if answers else monotonic() - self._answered_at,
            "waits": snapshot["blocked_in"] if answers and is_waiting(snapshot) else None,
        }

    def evidence(self) -> dict[str, Any] | None:
        """What `compare` needs of it, once that is known."""
        if self.status == "silent":
            return {"rank": self.rank, "error": self.problem}
        return {**self._snapshot, "rank": self.rank} if self._snapshot else None

    def describe(self) -> dict[str, Any]:
        return {
            **{name: self._snapshot.get(name) for name in _PASSED_ON},
            **self.summary(),
            "problem": self.problem,
            "silent_seconds": monotonic() - self._answered_at,
            "age": self._age,
            "machines": self._rows,
            "batches_done": self._snapshot["machines"]["train_batch"]["current"]["completed"] if self._snapshot else 0,
            "steps_per_second": self._timing.steps_per_second,
            "stuck_seconds": self._timing.stuck_seconds,
            "time": self._timing.shares(),
        }


def _live_jobs() -> list[Job]:
    return jobs_of(live_runs())


class Watcher:
    """Follows each run in a task of its own, so that one which doesn't answer holds up no other."""

    def __init__(self) -> None:
        self.runs: dict[str, WatchedRun] = {}
        self.problem: str | None = None
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._wake: dict[str, asyncio.Event] = {}
        self._threads = ThreadPoolExecutor(max_workers=64, thread_name_prefix="stepwell-ui")

    async def ask(self, run: WatchedRun, command: str, **arguments: Any) -> dict[str, Any]:
        call = partial(ask, run.address, command, **arguments)
        return await asyncio.get_running_loop().run_in_executor(self._threads, call)

    async def refresh(self, run: WatchedRun) -> None:
        try:
            run.take(await self.ask(run, "snapshot"))
        except RemoteError as error:
            run.problem = str(error)
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            run.problem = f"Its snapshot can't be read ({error!r}). Does it run another version of Stepwell?"

    def show(self, run: WatchedRun) -> None:
        """Notes that a page is showing the run, which makes it and its fellow ranks polled often."""
        now = monotonic()
        for each in self._ranks_with(run) or [run]:
            if now - each.shown_at > HIDDEN_INTERVAL and not each.ended:
                self._wake[each.address.id].set()
            each.shown_at = now

    def job_of(self, run: WatchedRun) -> dict[str, Any] | None:
        """The ranks of the run's job that live on this machine, side by side."""
        if run.job is None or not (ranks := self._ranks_with(run)):
            return None
        evidence = [found for each in ranks if (found := each.evidence()) is not None]
        differs = compare(evidence, run.job.world_size)._asdict() if evidence else {"ranks": [], "reason": ""}
        return {"world_size": run.job.world_size, "differs": differs, "ranks": [each.as_rank() for each in ranks]}

    def _ranks_with(self, run: WatchedRun) -> list[WatchedRun]:
        fellows = [] if run.job is None else [self.runs.get(each.id) for each in run.job.ranks.values()]
        return [each for each in fellows if each is not None and not each.ended]

    async def watch(self) -> None:
        """Goes on until it is cancelled."""
        try:
            while True:
                try:
                    self._update(await asyncio.get_running_loop().run_in_executor(self._threads, _live_jobs))
                    self.problem = None
                except (RemoteError, OSError) as error:
                    self.problem = str(error)
                await asyncio.sleep(0.5)
        finally:
            for task in self._tasks.values():
                task.cancel()
            self._threads.shutdown(wait=False, cancel_futures=True)

    def _update(self, jobs: list[Job]) -> None:
        live = {address.id: address for job in jobs for address in job.ranks.values()}
        for key in [key for key in live if key not in self._tasks]:
            run = self.runs.setdefault(key, WatchedRun(live[key]))
            run.ended, self._wake[key] = False, asyncio.Event()
            self._tasks[key] = asyncio.create_task(self._follow(run, self._wake[key]))
        for job in (job for job in jobs if job.id is not None):
            for rank, address in job.ranks.items():
                self.runs[address.id].job, self.runs[address.id].rank = job, rank
        for key in self._tasks.keys() - live.keys():
            self._tasks.pop(key).cancel()
            del self._wake[key]
            self.runs[key].ended = True
        for job in jobs:
            if job.caller is not None:  # It hasn't ended, and its ranks stand for it.
                self.runs.pop(job.caller.id, None)
        ended = sorted((run for run in self.runs.values() if run.ended), key=lambda run: run.shown_at)
        for run in ended[:-ENDED_RUNS_KEPT]:
            del self.runs[run.address.id]

    async def _follow(self, run: WatchedRun, wake: asyncio.Event) -> None:
        while True:
            await self.refresh(run)
            interval = SHOWN_INTERVAL if monotonic() - run.shown_at < 2 else HIDDEN_INTERVAL
            wake.clear()
            with suppress(asyncio.TimeoutError):
                # At an even pace the samples could fall in step with the batches, and always find the same place.
                await asyncio.wait_for(wake.wait(), interval * random.uniform(0.5, 1.5))
