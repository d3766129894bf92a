"""Polls this user's live runs, and keeps the last few that have ended."""

from __future__ import annotations

import asyncio
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from time import monotonic, time
from typing import Any

from stepwell.remote import RemoteError, ask, live_runs
from stepwell.remote.comparison import compare
from stepwell.remote.jobs import Job, jobs_of
from stepwell.ui import endings
from stepwell.ui.records import Records
from stepwell.ui.watched import WatchedRun

#: Seconds between snapshots of a run that a page is showing, and of any other.
SHOWN_INTERVAL, HIDDEN_INTERVAL = 0.1, 1.0
ENDED_RUNS_KEPT = 8
#: For this long after a run's end, its record may still learn that another rank was the cause.
_SETTLING_SECONDS = 10.0
_UNREADABLE = (KeyError, TypeError, ValueError, AttributeError)


def _live_jobs() -> list[Job]:
    return jobs_of(live_runs())


class Watcher:
    """Follows each run in a task of its own, so that one which doesn't answer holds up no other."""

    def __init__(self, records: Records) -> None:
        self.records = records
        self.runs: dict[str, WatchedRun] = {}
        self.problem: str | None = None
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._wake: dict[str, asyncio.Event] = {}
        self._threads = ThreadPoolExecutor(max_workers=64, thread_name_prefix="stepwell-ui")

    async def ask(self, run: WatchedRun, command: str, **arguments: Any) -> dict[str, Any]:
        call = partial(ask, run.address, command, **arguments)
        return await asyncio.get_running_loop().run_in_executor(self._threads, call)

    async def refresh(self, run: WatchedRun) -> None:
        asked_at = time()
        try:
            snapshot = await self.ask(run, "snapshot")
            if not run.ended:
                run.take(snapshot)
                run.alive_at = asked_at
        except RemoteError as error:
            run.problem = str(error)
        except _UNREADABLE as error:
            run.problem = f"Its snapshot can't be read ({error!r}). Does it run another version of Stepwell?"

    def show(self, run: WatchedRun) -> None:
        """Notes that a page is showing the run, which makes it and its fellow ranks polled often."""
        now = monotonic()
        for each in self._ranks_with(run) or [run]:
            if now - each.shown_at > HIDDEN_INTERVAL and not each.ended:
                self._wake[each.address.id].set()
            each.shown_at = now
        self._settle(run)

    def _settle(self, run: WatchedRun) -> None:
        """Finds out how the run ended: from its record, or else from the ranks' last snapshots."""
        if not (run.ended or run.own_ending):
            run.ending = None
            return
        summary, ending = (run.record and self.records.get(run.record).state) or (None, None)
        # What was read last may be older than this run.
        if summary and ending and summary.started_at >= run.started_at - 1 and run.is_last_in(summary):
            run.ending, run.ending_is_recorded = ending, True
        elif run.job is not None and not run.ending_is_recorded:
            ranks = [each for each in self.runs.values() if each.job is not None and each.job.id == run.job.id]
            run.ending = endings.cause([each.own_ending for each in ranks if each.own_ending])

    def successor(self, run: WatchedRun) -> WatchedRun | None:
        """The latest run that the same process or script has begun since `run` ended."""
        later = [each for each in self.runs.values() if run.ended and each.follows(run)]
        return max(later, key=lambda each: each.started_at, default=None)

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
            run.ended_at, self._wake[key] = None, asyncio.Event()
            self._tasks[key] = asyncio.create_task(self._follow(run, self._wake[key]))
        for job in (job for job in jobs if job.id is not None):
            for rank, address in job.ranks.items():
                self.runs[address.id].job, self.runs[address.id].rank = job, rank
        for key in self._tasks.keys() - live.keys():
            self._tasks.pop(key).cancel()
            del self._wake[key]
            if key in self.runs:
                self.runs[key].ended_at = self.runs[key].ended_at or time()
        for job in jobs:
            if job.caller is not None:  # It hasn't ended, and its ranks stand for it.
                self.runs.pop(job.caller.id, None)
        ended = sorted((run for run in self.runs.values() if run.ended), key=lambda run: (run.shown_at, run.started_at))
        for run in ended[:-ENDED_RUNS_KEPT]:
            del self.runs[run.address.id]
        for run in ended[-ENDED_RUNS_KEPT:]:
            if time() - (run.ended_at or 0) < _SETTLING_SECONDS:
                self._settle(run)

    async def _follow(self, run: WatchedRun, wake: asyncio.Event) -> None:
        loop = asyncio.get_running_loop()

        def end(snapshot: dict[str, Any] | None) -> None:
            with suppress(*_UNREADABLE):
                run.end(snapshot)

        def wait() -> None:
            with suppress(RemoteError, RuntimeError):  # The second, if the server has stopped by then.
                loop.call_soon_threadsafe(end, endings.last_snapshot(run.address))

        # Not one of the pool's threads, which Python waits for when it exits.
        threading.Thread(target=wait, name="stepwell-ui-ending", daemon=True).start()
        while True:
            await self.refresh(run)
            interval = SHOWN_INTERVAL if monotonic() - run.shown_at < 2 else HIDDEN_INTERVAL
            wake.clear()
            with suppress(asyncio.TimeoutError):
                # At an even pace the samples could fall in step with the batches, and always find the same place.
                await asyncio.wait_for(wake.wait(), interval * random.uniform(0.5, 1.5))
