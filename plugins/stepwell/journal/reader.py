"""Reading a journal: whole, live, cut short or damaged. Nothing in the file is trusted."""

from __future__ import annotations

import os
import socket
import time
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from stepwell.journal import format as layout
from stepwell.journal.format import JournalError
from stepwell.remote.position_text import pass_text
from stepwell.storage import mounts, stand_ins
from stepwell.storage.blocks import HEADER_BYTES, UNREADABLE, is_alive, is_locked, unpacker
from stepwell.storage.uploads import UPLOAD_SECONDS

OPEN_STATES = ("ready", "started", "processed")
_STATES = frozenset((*OPEN_STATES, "completed", "failed", "suspended"))
#: A kill can leave one transition without its first byte. More than that after a block's end is damage.
_TORN_BYTES = 256
_MOST_SECONDS = 1e10


class Pass(NamedTuple):
    """A machine's pass, and the state that it had reached. `number` is its epoch, batch or loader, if it has one."""

    machine: str
    state: str
    number: int | None

    def __str__(self) -> str:
        return pass_text(self.machine, self.number, self.state)


class Transition(NamedTuple):
    machine: str
    state: str
    number: int | None
    #: Since the run began.
    seconds: float


@dataclass
class Stretch:
    """Transitions with none missing between them, and the passes that were open at the first."""

    open: list[Pass]
    transitions: list[Transition]


@dataclass
class RecordedRun:
    """One call of `fit`, `validate`, `test` or `predict`."""

    number: int
    pid: int
    host: str
    fn: str
    module: str
    started_at: float
    #: "finished", "failed", "suspended", "running", "killed", or "unknown" if its end wasn't recorded or is lost.
    outcome: str = "killed"
    #: Where it failed or was suspended, or else the passes that were open last. Outermost first.
    path: list[Pass] = field(default_factory=list)
    exception: str | None = None
    traceback: str | None = None
    global_step: int | None = None
    #: From its beginning to its last record.
    seconds: float = 0.0
    #: Whether the file still has its transitions from the first on.
    whole: bool = True
    stretches: list[Stretch] = field(default_factory=list, repr=False)

    @property
    def transitions(self) -> list[Transition]:
        return [transition for stretch in self.stretches for transition in stretch.transitions]


@dataclass
class Contents:
    #: Oldest first.
    runs: list[RecordedRun]
    #: A sentence for each part of the file that couldn't be read.
    problems: list[str]


@dataclass
class _Block:
    serial: int
    run: dict[str, Any]
    part: int
    open: list[Pass]
    transitions: list[Transition] = field(default_factory=list)
    #: What its "error" and "end" records say about the run.
    facts: dict[str, Any] = field(default_factory=dict)
    #: Whether the run's next record is in another block, lost, or was never written.
    goes_on: bool = False
    damaged: bool = False


def read_journal(path: str | os.PathLike[str]) -> Contents:
    """Reads all that is whole in a journal. Raises `JournalError` if the file is none, or has a newer format."""
    try:
        descriptor = os.open(stand_ins.resolved(os.fspath(path)), os.O_RDONLY | os.O_NONBLOCK)
        try:
            size = layout.block_size(descriptor)
            live = bool(is_locked(descriptor)) or _is_being_uploaded(os.fspath(path), descriptor)
            blocks, problems = _read_blocks(descriptor, size, live)
        finally:
            os.close(descriptor)
    except (OSError, JournalError) as error:
        reason = getattr(error, "strerror", None) or error
        raise JournalError(f"Can't read {os.fspath(path)!r} as a journal: {reason}.") from None
    by_run: dict[int, list[_Block]] = {}
    for block in sorted(blocks, key=lambda block: block.serial):
        by_run.setdefault(block.run["number"], []).append(block)
    runs = [_assemble(each) for each in by_run.values()]
    if live and runs and runs[-1].outcome in ("killed", "unknown") and _may_be_alive(runs[-1]):
        runs[-1].outcome = "running"
    return Contents(runs, problems)


def _is_being_uploaded(path: str, descriptor: int) -> bool:
    fresh = time.time() - os.fstat(descriptor).st_mtime < 4 * UPLOAD_SECONDS
    return fresh and not mounts.surely_renames(os.path.dirname(path))


def _read_blocks(descriptor: int, size: int, live: bool) -> tuple[list[_Block], list[str]]:
    blocks = []
    problems = []
    for offset in range(HEADER_BYTES, os.fstat(descriptor).st_size, size):
        data = os.pread(descriptor, size, offset)
        if len(data) < size and not live:
            problems.append(f"The file is cut short at byte {offset + len(data)}.")
        records = unpacker(data)
        block = None
        at = 0
        try:
            while at < len(data) and data[at]:
                if block is None:
                    serial, run, part, path = layout.opening(records.unpack())
                    block = _Block(serial, run, part, _passes(path))
                    blocks.append(block)
                else:
                    _take(records.unpack(), block, problems)
                at = records.tell()
            # A run's next block is written before its first byte, over whatever was there.
            damaged = len(data[at:].rstrip(b"\0")) > (_TORN_BYTES if at else size // 2)
        except UNREADABLE:
            damaged = True
        if damaged and len(data) == size and not live:
            problems.append(f"Bytes {offset + at} to {offset + size} are damaged, and were skipped.")
        if block is not None:
            block.damaged = damaged or (at == len(data) and at < size)
    return blocks, problems


def _take(record: Any, block: _Block, problems: list[str]) -> None:
    if type(record) is not tuple or not record or type(kind := record[0]) is not str:
        raise ValueError("not a record")
    machine, dot, state = kind.partition(".")
    if dot:
        _, seconds, number = record
        _check_pass(machine, state, number)
        block.transitions.append(Transition(machine, state, number, _seconds(seconds)))
    elif kind in ("error", "end"):
        _, seconds, path, exception, traceback, *ending = record
        if not all(text is None or type(text) is str for text in (exception, traceback)):
            raise ValueError("not an exception")
        facts = {"seconds": _seconds(seconds), "path": _passes(path), "exception": exception, "traceback": traceback}
        if kind == "end":
            facts["outcome"], facts["global_step"] = outcome, step = ending
            if outcome not in ("finished", "failed", "suspended") or type(step) is not int:
                raise ValueError("not an ending")
        block.facts = facts
    elif kind in ("continued", "stopped"):
        block.goes_on = True
        if kind == "stopped":
            _, reason = record
            problems.append(f"Run {block.run['number']} went on unrecorded: {reason or 'a write failed'}.")
    else:
        raise ValueError("not a known record")


def _seconds(value: Any) -> float:
    if type(value) is not float or not 0 <= value < _MOST_SECONDS:
        raise ValueError("not a time")
    return value


def _check_pass(machine: Any, state: Any, number: Any) -> None:
    if type(machine) is not str or state not in _STATES or not (number is None or type(number) is int):
        raise ValueError("not a pass")


def _passes(path: Any) -> list[Pass]:
    for each in path:
        _check_pass(*each)
    return [Pass(*each) for each in path]


def _assemble(blocks: list[_Block]) -> RecordedRun:
    run = RecordedRun(**blocks[0].run)
    previous = None
    last = blocks[-1]
    for block in blocks:
        if previous is None or previous.damaged or block.part != previous.part + 1:
            run.stretches.append(Stretch(block.open, []))
        run.stretches[-1].transitions += block.transitions
        if block.transitions:
            run.seconds = block.transitions[-1].seconds
        if block.facts:
            run.exception, run.traceback = block.facts["exception"], block.facts["traceback"]
        previous = block
    run.whole = blocks[0].part == 0 and len(run.stretches) == 1
    if "outcome" in last.facts:
        vars(run).update(last.facts)
        return run
    if last.goes_on or last.damaged:
        run.outcome = "unknown"
    passes = {each.machine: each for each in last.open if each.state in OPEN_STATES}
    for machine, state, number, _ in last.transitions:
        if state in OPEN_STATES:
            passes[machine] = Pass(machine, state, number)
        else:
            passes.pop(machine, None)
    run.path = list(passes.values())
    return run


def _may_be_alive(run: RecordedRun) -> bool:
    return run.host != socket.gethostname() or not 0 < run.pid < 2**31 or is_alive(run.pid)
