"""Reading a whole record."""

from __future__ import annotations

import math
import os
import struct
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple, TypeVar

from stepwell import storage
from stepwell.history import files, summary
from stepwell.history import format as layout
from stepwell.history.format import HistoryError
from stepwell.history.timeline import Timeline
from stepwell.storage import blocks
from stepwell_runtime.api import handed_out, internal

_Entry = TypeVar("_Entry")
_MOST_PROBLEMS = 20
_LONGEST_RECORD = 1 << 22


class Note(NamedTuple):
    """`kind` is "resumed", "rewound", "incident", "command", "stall", "saved", "save failed" or the user's own."""

    kind: str
    step: int
    time: float
    text: str


@dataclass
class Ending:
    """How an attempt ended on one rank. `stack` has frames as in a snapshot, and `line` is the user's innermost."""

    outcome: str = "killed"
    reason: str = summary.KILLED
    time: float = 0.0
    rank: int = 0
    step: int = 0
    epoch: int = 0
    #: -1 outside a batch.
    batch_idx: int = -1
    where: str = ""
    exception: str = ""
    line: str = ""
    stack: tuple[dict[str, Any], ...] = ()
    sample_indices: str = ""


@dataclass
class Attempt:
    """One call of `fit`, `validate`, `test` or `predict`. `call` counts the process's recorded fits before it."""

    fn: str = ""
    time: float = 0.0
    step: int = 0
    call: int = 0
    command: tuple[str, ...] = ()
    working_folder: str = ""
    #: Where the record was at the time, so that paths can be found after a move.
    folder: str = ""
    user: str = ""
    #: Whether the same command goes on from where this attempt ends.
    resumes_itself: bool = False
    checkpoint: str = ""
    settings: dict[str, Any] = field(default_factory=dict)
    ending: Ending | None = None


class _Stream:
    """What one rank has written."""

    def __init__(self) -> None:
        self.attempts: list[Attempt] = []
        self.batches = Timeline()
        self.notes: list[Note] = []
        self.curves: dict[str, list[tuple[int, float]]] = {}
        self.problems: list[str] = []
        self.skipped: list[tuple[int, int, int]] = []
        #: For each line of logged values, `global_step` at the time, and the curves that it made longer.
        self._lines: list[tuple[int, list[str]]] = []
        self._read_to: dict[str, int] = {}
        self._pieces = bytearray()

    def read(self, path: str) -> None:
        with files.opened(path) as (file, size):
            at = self._read_to.get(path, blocks.HEADER_BYTES)
            start = file.seek(at - (at - blocks.HEADER_BYTES) % size)
            while block := file.read(size):
                end = max(at - start, 0)
                try:
                    for record, end in layout.records_in(block, end):  # noqa: B007, B020
                        self._take(record)
                except (*blocks.UNREADABLE, LookupError, struct.error):
                    self._complain(f"Bytes {start} to {start + len(block)} of {path} are damaged.")
                    end = len(block)
                start, at = start + size, start + (size if len(block) == size else end)
                self._read_to[path] = at
                if len(block) < size:
                    break

    def _complain(self, problem: str) -> None:
        if problem not in self.problems and len(self.problems) < _MOST_PROBLEMS:
            self.problems.append(problem)

    def _take(self, record: Any) -> None:
        if type(record) is bytes and len(record) == layout.BATCH.size:
            return self.batches.add(record)
        match record:
            case ("logged", int(global_step), int(step), dict(values)):
                self._add_line(global_step, step, values)
            case ("losses", (int(), int(), int()) as key, tuple(losses)):
                self.batches.fill_in(key, losses)
            case ("skipped", (int(), int(), int()) as key):
                self.batches.arrive(key)
                self.skipped.append(key)
            case ("back", int(step)):
                self._go_back(step)
            case ("note", str(kind), int(step), float(time), str(text)):
                self.notes.append(Note(kind, step, _moment(time), text))
            case ("attempt", dict(attempt)):
                self.attempts.append(_filled(Attempt(), attempt))
            case ("ending", dict() | None as ending) if self.attempts:
                self.attempts[-1].ending = None if ending is None else _filled(Ending(), ending)
            case ("piece", int(at), int(length), bytes(data)) if at in (0, len(self._pieces)):
                self._pieces[at:] = data
                if len(self._pieces) == length <= _LONGEST_RECORD and not self._pieces.startswith(b"\x94\xa5piece"):
                    self._take(blocks.unpacker(bytes(self._pieces)).unpack())
            case (str(), *_):
                pass  # Such as a status, or what a later release has added.
            case _:
                raise ValueError("not a record")
        return None

    def _add_line(self, global_step: int, step: int, values: dict[Any, Any]) -> None:
        longer = []
        for name, value in values.items():
            curve, point = self.curves.setdefault(str(name), []), (step, float(value))
            if curve and curve[-1][0] == step:
                curve[-1] = point
            else:
                curve.append(point)
                longer.append(str(name))
        self._lines.append((global_step, longer))

    def _go_back(self, step: int) -> None:
        self.batches.go_back(step)
        while self._lines and self._lines[-1][0] > step:
            for name in self._lines.pop()[1]:
                self.curves[name].pop()
                if not self.curves[name]:
                    del self.curves[name]


def _filled(entry: _Entry, values: dict[Any, Any]) -> _Entry:
    """Takes the values that have the type of their field's default, since the file may be anybody's."""
    for each in fields(entry):  # type: ignore[arg-type]
        if type(value := values.get(each.name)) is type(getattr(entry, each.name)):
            setattr(entry, each.name, _moment(value) if each.name == "time" else value)  # type: ignore[arg-type]
    kinds = {"file": str, "line": int, "function": str, "code": str, "internal": bool}
    for frame in getattr(entry, "stack", ()):
        if type(frame) is not dict or any(type(frame.get(name)) is not kind for name, kind in kinds.items()):
            raise ValueError("not a frame")
    plain = (str, int, float, bool, type(None))
    words = [*getattr(entry, "command", ()), *getattr(entry, "settings", ())]
    if any(type(each) is not str for each in words):
        raise ValueError("not text")
    if not all(isinstance(each, plain) for each in getattr(entry, "settings", {}).values()):
        raise ValueError("not a setting")
    return entry


def _moment(time: float) -> float:
    return time if 0 <= time < 1e11 else 0.0


@handed_out
class RunRecord:
    """All that a run has recorded. What a rewind or a resume took back is gone from `batches` and `curves`."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._streams: dict[int, _Stream] = {}
        self.refresh()

    def refresh(self) -> None:
        """Reads what has been appended since."""
        self._files = files.files_of(self._path)
        #: The run as `find_runs` lists it.
        self.summary = summary.summary_of(self._files)
        self._first = self._stream(min(self._files))

    def _stream(self, rank: int) -> _Stream:
        stream = self._streams.setdefault(rank, _Stream())
        for path in self._files.get(rank, ()):
            try:
                stream.read(path)
            except HistoryError as error:
                stream._complain(str(error))
        return stream

    @property
    def attempts(self) -> list[Attempt]:
        """Each call that belongs to the run, with its `command`, `settings` and `ending`."""
        return self._first.attempts

    @property
    def settings(self) -> dict[str, Any]:
        """Those that the run began with, by dotted name."""
        return self.attempts[0].settings if self.attempts else {}

    @property
    def curves(self) -> dict[str, list[tuple[int, float]]]:
        """The steps and values of each logged name, as the loggers got them."""
        return self._first.curves

    @property
    def notes(self) -> list[Note]:
        """Resumes, rewinds, incidents, commands, stalls and saves, each with `kind`, `step`, `time` and `text`."""
        return self._first.notes

    @property
    def batches(self) -> Timeline:
        """The first rank's fingerprints, each with `step`, `epoch`, `batch_idx` and `loss`."""
        return self._first.batches

    @property
    @internal
    def skipped(self) -> list[tuple[int, int, int]]:
        """The step, epoch and index of each batch that was ever passed over."""
        return self._first.skipped

    @property
    def problems(self) -> list[str]:
        """A sentence for each part that couldn't be read."""
        return [problem for stream in self._streams.values() for problem in stream.problems]

    def batches_of(self, rank: int) -> Timeline:
        """The fingerprints of any rank."""
        return self._stream(rank).batches

    @property
    def ending(self) -> Ending | None:
        """How the run ended, on the rank that failed first. `None` while it is running."""
        if self.summary.outcome == "running":
            return None
        rank = min(self._files)
        if self.summary.outcome in ("failed", "killed") and self.summary.reason.startswith("rank "):
            rank = next(iter(summary.ranks_that_ended(self._files, self.summary)), rank)
        stream = self._stream(rank)
        # A test that went well doesn't hide how training had ended.
        for attempt in reversed(stream.attempts):
            if attempt.ending is None:
                break
            if attempt.ending.outcome != "finished" or self.summary.outcome == "finished":
                return attempt.ending
        ending = Ending(time=self.summary.updated_at, rank=rank, step=self.summary.global_step)
        if stream.batches and self.summary.fn == "fit":
            last = stream.batches[-1]
            ending.step, ending.epoch = last.step + last.steps, last.epoch
            ending.where = f"after train_epoch {last.epoch}, train_batch {last.batch_idx}"
        return ending

    def first_non_finite(self) -> tuple[int, layout.Batch] | None:
        """The rank and the batch with which the final stretch of losses that are nan or inf began."""
        found = []
        for rank in self._files:
            batches, first = self.batches_of(rank), None
            for index in reversed(range(len(batches))):
                if (loss := (batch := batches[index]).loss) is not None:
                    if math.isfinite(loss):
                        break
                    first = batch
            found += [] if first is None else [(rank, first)]
        return min(found, key=lambda each: each[1][:3], default=None)


def read_run(run: str | os.PathLike[str], folder: str | os.PathLike[str] = ".") -> RunRecord:
    """The record of `run`: its file, a folder with one run in it, or the start of the id of a run below `folder`."""
    name, path = os.fspath(run), storage.normalize(run)
    if not (name and storage.exists(path)):
        found = [each for key, each in files.runs_below(storage.normalize(folder)) if name and key.startswith(name)]
    elif os.path.isdir(path) if storage.is_local(path) else storage.stamp(path) is None:
        found = list(files.runs_in(path, storage.files_in(path)).values())
        found = found or [each for _, each in files.runs_below(path)]
    else:
        return RunRecord(path)
    paths = sorted(each[min(each)][0] for each in found)
    if not paths and name and storage.exists(path):
        inside, resumed = f"{path.rstrip('/')}/", summary.find_runs(folder)
        paths = [each.path for each in resumed if each.log_folder and f"{each.log_folder}/".startswith(inside)]
        if not paths:
            raise HistoryError(
                f"There is no record in {name!r}. A run that was resumed may keep it in the folder where it began. "
                "`stepwell runs` lists them."
            )
    if not paths:
        raise HistoryError(f"There is no run {name!r} below {os.fspath(folder)!r}. `stepwell runs` lists them.")
    if len(paths) > 1:
        raise HistoryError(
            f"{name!r} could mean {len(paths)} runs, which `stepwell runs` lists. "
            f"Give one's id or its file, such as {' or '.join(paths[:3])}."
        )
    return RunRecord(paths[0])
