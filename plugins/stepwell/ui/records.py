"""Runs' records, read on other threads so that a large one holds up no request."""

from __future__ import annotations

import hashlib
import os
import threading
from collections.abc import Callable
from dataclasses import asdict
from itertools import islice
from time import monotonic
from typing import Any

from stepwell import storage
from stepwell.history import RunRecord, RunSummary, find_runs, read_run
from stepwell.ui.curves import MAX_CURVES, Point, extended

BATCH_LOSS = "loss of each batch"
MAX_LISTED, MAX_LOADED, MAX_MARKS = 500, 24, 200
_AT_ONCE = 50_000


def key_of(path: str) -> str:
    """The id of a record in the page. A run's own id won't do, since a copy of its folder has the same."""
    return hashlib.sha256(os.fsencode(os.path.realpath(path) if storage.is_local(path) else path)).hexdigest()[:12]


def name_of(path: str) -> str:
    """The end of the record's folder, such as "digits/lightning_logs/version_3"."""
    folder = storage.split(path)[0].removeprefix(os.path.join(os.getcwd(), ""))
    return "/".join(folder.split("/")[-3:])


def listed(run: RunSummary) -> dict[str, Any]:
    """A run that is known only from its record. One that is running is on another machine, or has no inspector."""
    named = {name: getattr(run, name) for name in ("module", "pid", "host", "script", "started_at")}
    status = "unreachable" if run.outcome == "running" else run.outcome
    return {**named, "id": key_of(run.path), "folder": name_of(run.path), "status": status, "ended": True, "rank": None}


class _Repeated:
    """Work that is done again when somebody looks, after a rest of five times as long as it took."""

    def __init__(self, work: Callable[[], None], least_rest: float) -> None:
        self._work, self._least_rest, self._due = work, least_rest, 0.0
        self.problem: str | None = None

    def nudge(self) -> None:
        if monotonic() >= self._due:
            self._due = float("inf")
            threading.Thread(target=self._run, name="stepwell-ui-records", daemon=True).start()

    def _run(self) -> None:
        began = monotonic()
        try:
            self._work()
            self.problem = None
        except Exception as error:  # An object store has errors of its own, and the page shows any.
            self.problem = str(error) or repr(error)
        self._due = monotonic() + max(self._least_rest, 5 * (monotonic() - began))


class Recorded:
    """What the page shows of one record. `read` replaces its public attributes, and never changes one in place."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.reading = _Repeated(self.read, 0.3)
        self.record: RunRecord | None = None
        #: The summary, and the ending that goes with it.
        self.state: tuple[RunSummary, dict[str, Any] | None] | None = None
        self.curves: dict[str, Any] = {"curves": [], "left_out": 0, "step": 0, "marks": [], "loading": True}
        #: For each curve, and under `None` for the batches' losses: how many points were taken, and those kept.
        self._taken: dict[str | None, tuple[int, list[Point]]] = {}
        self._rewinds = 0

    def read(self) -> None:
        if (record := self.record) is None:
            record = read_run(self.path)
        else:
            record.refresh()
        if (rewinds := sum(note.kind in ("resumed", "rewound") for note in record.notes)) != self._rewinds:
            self._rewinds, self._taken = rewinds, {}
        names = list(islice((name for name in record.curves if name != "epoch"), MAX_CURVES))
        curves = [{"name": name, "points": self._logged(name, record.curves[name])} for name in names]
        if losses := self._losses(record):
            curves.insert(0, {"name": BATCH_LOSS, "points": losses})
        marks = [note._asdict() for note in record.notes if note.kind != "saved"][-MAX_MARKS:]
        left_out = len(record.curves.keys() - {"epoch"}) - len(names)
        self.curves = {"curves": curves, "left_out": left_out, "step": record.summary.global_step, "marks": marks}
        summary, ending = record.summary, record.ending
        self.record = record
        verdict = {"outcome": summary.outcome, "reason": summary.reason}
        self.state = summary, None if ending is None else {**asdict(ending), **verdict}

    def _logged(self, name: str, values: list[tuple[int, float]]) -> list[Point]:
        taken, points = self._taken.get(name, (0, []))
        # The last value may yet be replaced by another at its step.
        points = extended(points, values[taken:-1])
        self._taken[name] = max(len(values) - 1, 0), points
        return extended(points, values[-1:])

    def _losses(self, record: RunRecord) -> list[Point]:
        (taken, points), batches = self._taken.get(None, (0, [])), record.batches
        for start in range(taken, len(batches), _AT_ONCE):
            some = [(at, batches[at]) for at in range(start, min(start + _AT_ONCE, len(batches)))]
            points = extended(points, ((batch.step, batch.loss) for _, batch in some if batch.loss is not None))
            # Losses that are on a device are filled in later.
            taken = next((at + 1 for at, batch in reversed(some) if batch.loss is not None), taken)
        self._taken[None] = taken, points
        return points

    def describe(self, summary: RunSummary) -> dict[str, Any]:
        """Like `WatchedRun.describe`. `summary` stands in until the record has been read."""
        summary, ending = self.state or (summary, None)
        attempts = self.record.attempts if self.record else []
        # A killed attempt has no ending, and only for the last is it known how long it went on.
        earlier = sum(max(0.0, each.ending.time - each.time) for each in attempts[:-1] if each.ending)
        return {
            **listed(summary),
            "fn": ", ".join(dict.fromkeys(each.fn for each in attempts)),
            "started_at": attempts[0].time if attempts else summary.started_at,
            "command": attempts[-1].command[1:] if attempts else [summary.script],
            "global_step": summary.global_step,
            "world_size": summary.world_size,
            "age": earlier + max(0.0, summary.updated_at - summary.started_at),
            "progress": float(summary.outcome == "finished"),
            "ending": ending,
            "recorded": True,
            "machines": [],
            "time": {"samples": 0, "places": []},
        }


class Records:
    """The records below a folder, and any other that a live run has named."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        #: The newest first.
        self.found: dict[str, RunSummary] = {}
        self.problems: list[str] = []
        self.searching = _Repeated(self._search, 2.0)
        self._loaded: dict[str, Recorded] = {}

    def _search(self) -> None:
        problems: list[str] = []
        found = find_runs(self.folder, problems)
        self.found = {key_of(run.path): run for run in reversed(found[-MAX_LISTED:])}
        self.problems = problems[:3] + [f"Only the latest {MAX_LISTED} records are listed."] * (len(found) > MAX_LISTED)

    def get(self, path: str) -> Recorded:
        """The record as it was last read. It is read again if that is due."""
        recorded = self._loaded.pop(path) if path in self._loaded else Recorded(path)
        self._loaded[path] = recorded
        if len(self._loaded) > MAX_LOADED:
            del self._loaded[next(iter(self._loaded))]
        recorded.reading.nudge()
        return recorded
