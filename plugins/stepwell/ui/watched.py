"""What the page shows of one run that has, or had, a socket."""

from __future__ import annotations

from time import monotonic, time
from typing import Any

from stepwell.history import RunSummary
from stepwell.remote import RunAddress
from stepwell.remote.comparison import is_waiting, still_for
from stepwell.remote.jobs import Job
from stepwell.remote.position_text import short_path
from stepwell.remote.stack import telling_line
from stepwell.ui.curves import SampledCurves
from stepwell.ui.endings import ending_of
from stepwell.ui.progress import Progress
from stepwell.ui.records import name_of
from stepwell.ui.timing import Timing
from stepwell.ui.tree import Tree

_PASSED_ON = (
    *("module", "command", "fn", "stage", "epoch", "global_step", "max_epochs", "max_steps", "batches_per_epoch"),
    *("active", "handler", "pausing", "stack", "exception", "changes", "learning_rates"),
    *("world_size", "stopping", "unsaved", "calls"),
)


class WatchedRun:
    def __init__(self, address: RunAddress) -> None:
        self.address = address
        self.record: str | None = None
        #: These two are filled only while the run has no record.
        self.curves, self.rates = SampledCurves(), SampledCurves()
        #: Unix times: when it began, when it last answered a poll, and when it was found to have ended.
        self.started_at = self.alive_at = time()
        self.ended_at: float | None = None
        #: How this rank ended, and the better account that its record or the other ranks give.
        self.own_ending: dict[str, Any] | None = None
        self.ending: dict[str, Any] | None = None
        self.ending_is_recorded = False
        self.job: Job | None = None
        self.rank: int | None = None
        self.problem: str | None = None
        self.shown_at = float("-inf")
        self._snapshot: dict[str, Any] = {}
        self._rows: list[dict[str, Any]] = []
        self._tree, self._timing, self._progress = Tree(), Timing(), Progress()
        self._answered_at = monotonic()
        self._age = 0.0

    def take(self, snapshot: dict[str, Any]) -> None:
        now, fitting = monotonic(), snapshot["fn"] == "fit"
        self._rows = self._tree.rows(snapshot)
        self._progress.add(now, snapshot)
        self._timing.add(now, snapshot, None if fitting else self._progress.batches_done)
        self.record, self.started_at = snapshot.get("record"), snapshot["started_at"]
        if self.record is None:
            self._sample(snapshot, fitting)
        self.own_ending = ending_of(snapshot) if snapshot["exception"] else None
        self._answered_at, self._age = now, time() - self.started_at
        self._snapshot, self.problem = snapshot, None

    def _sample(self, snapshot: dict[str, Any], fitting: bool) -> None:
        step = snapshot["global_step"]
        # Until a validation has ended, its metrics are means over only some of its batches.
        if not (fitting and "validation" in snapshot["active"]):
            self.curves.add(max(step - fitting, 0), snapshot["metrics"])  # Loggers count steps from 0.
        if fitting:
            names, rates = [f"lr {name}" for name in snapshot["learning_rate_names"]], snapshot["learning_rates"]
            self.rates.add(step, dict(zip(["lr"] if len(names) == 1 else names, rates, strict=True)))

    def end(self, last: dict[str, Any] | None) -> None:
        """Takes the snapshot that the run sent as it ended, or `None` if its process died."""
        self.ended_at = self.ended_at or time()
        if last is not None:
            self.take({**last, "active": [], "handler": None, "stack": []})
        self.own_ending = ending_of({"rank": self.rank or 0, **self._snapshot}, killed=last is None)

    @property
    def ended(self) -> bool:
        return self.ended_at is not None

    def is_last_in(self, record: RunSummary) -> bool:
        """Whether its record still ends with this run, and not with a resume or a `test` that came after it."""
        return self.ended_at is None or (record.fn == self._snapshot.get("fn") and record.started_at <= self.ended_at)

    def follows(self, earlier: WatchedRun) -> bool:
        if self is earlier or not self._snapshot or self.rank or self.started_at < earlier.alive_at:
            return False
        script, same_process = self._snapshot["command"][:1], self.address.pid == earlier.address.pid
        return same_process or script == earlier._snapshot.get("command", [])[:1]

    @property
    def status(self) -> str:
        ending = self.ending or self.own_ending
        if self.ended:
            return ending["outcome"] if ending else "ended"
        if self.own_ending:
            return "failed" if self.own_ending["outcome"] == "failed" else "stopping"
        # A run closes its socket a moment before it leaves the list, which is no reason for alarm.
        if self.problem is not None and monotonic() - self._answered_at > 0.75:
            return "silent"
        if not self._snapshot:
            return "connecting"
        if self._snapshot.get("stopping"):
            return "stopping"
        if self._snapshot["paused"]:
            return "paused"
        if self._timing.stuck_seconds is not None:
            return "stuck"
        return "pausing" if self._snapshot.get("pausing") else "running"

    def summary(self) -> dict[str, Any]:
        named = {name: self._snapshot.get(name) for name in ("module", "fn", "command")}
        who = {"id": self.address.id, "pid": self.address.pid, "rank": self.rank, "started_at": self.started_at}
        folder = self.record and name_of(self.record)
        return {**who, "status": self.status, "ended": self.ended, "folder": folder, **named}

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
        progress, ending = self._progress, self.ending or self.own_ending
        return {
            **{name: self._snapshot.get(name) for name in _PASSED_ON},
            **self.summary(),
            "problem": self.problem,
            "silent_seconds": monotonic() - self._answered_at,
            "age": self._age,
            "machines": self._rows,
            "batches_done": progress.batches_done,
            "batches": progress.batches,
            "progress": 1.0 if self.status == "finished" else progress.share,
            "seconds_left": progress.seconds_left,
            "steps_per_second": self._timing.steps_per_second,
            "stuck_seconds": self._timing.stuck_seconds,
            "time": self._timing.shares(),
            "line": telling_line(self._snapshot.get("stack", [])),
            "ending": ending,
            **({"global_step": ending["step"]} if ending and self.ended else {}),
            "recorded": self.record is not None,
        }
