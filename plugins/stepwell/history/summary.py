"""How a run stands, from the last block of its record alone."""

from __future__ import annotations

import os
import socket
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, BinaryIO

from stepwell import storage
from stepwell.history import files
from stepwell.history import format as layout
from stepwell.history.format import Batch, HistoryError
from stepwell.storage import blocks, uploads
from stepwell_runtime.api import handed_out

_STATUS = {
    **dict.fromkeys(("id", "module", "script", "fn", "outcome", "reason", "host"), str),
    **dict.fromkeys(("global_step", "world_size", "pid"), int),
    **dict.fromkeys(("started_at", "updated_at"), float),
}
_OUTCOMES = ("running", "finished", "stopped", "failed")
#: How many blocks at a file's end may be damaged before it is refused.
_LAST_BLOCKS = 8
KILLED = "it recorded no ending, and its process is gone"


@handed_out
@dataclass
class RunSummary:
    """A run as `stepwell runs` lists it. `outcome` is "running", "finished", "stopped", "failed" or "killed"."""

    id: str
    path: str
    module: str
    script: str
    fn: str
    outcome: str
    reason: str
    global_step: int
    world_size: int
    host: str
    pid: int
    started_at: float
    updated_at: float
    #: The latest attempt's, if that isn't the record's own, as when `stepwell run` resumes in a time-stamped one.
    log_folder: str = ""


def find_runs(folder: str | os.PathLike[str] = ".", problems: list[str] | None = None) -> list[RunSummary]:
    """The runs below `folder`, oldest first. For each record that can't be read, `problems` gets a sentence."""
    found = []
    for _, each in files.runs_below(storage.normalize(folder)):
        try:
            found.append(summary_of(each))
        except HistoryError as error:
            if problems is not None:
                problems.append(str(error))
    return sorted(found, key=lambda run: run.started_at)


def summary_of(run: files.Files) -> RunSummary:
    """That of the first rank, unless another brought it down."""
    first, *others = (run[rank] for rank in sorted(run))
    summary = summary_of_rank(first)
    if others and summary.outcome in ("stopped", "failed"):
        for rank, cause in ranks_that_ended(run, summary).items():
            # A launcher stops the other ranks when one has died, and their collectives raise.
            if rank and (cause.outcome == "killed" or (cause.outcome == "failed" and not is_echo(cause.reason))):
                if summary.outcome == "stopped" or is_echo(summary.reason) or cause.updated_at < summary.updated_at:
                    summary.outcome, summary.reason = cause.outcome, f"rank {rank}: {cause.reason}"
                break
    return summary


def ranks_that_ended(run: files.Files, first: RunSummary) -> dict[int, RunSummary]:
    """The ranks of the latest attempt. Those with an error of their own come first, the earliest at the front."""
    found = {}
    for rank in range(first.world_size) if first.world_size <= len(run) else run:
        with suppress(HistoryError, KeyError):
            if (each := summary_of_rank(run[rank])).started_at == first.started_at:
                found[rank] = each

    def order(item: tuple[int, RunSummary]) -> tuple[Any, ...]:
        each = item[1]
        return each.outcome != "failed" or is_echo(each.reason), each.outcome != "killed", each.updated_at

    return dict(sorted(found.items(), key=order))


def is_echo(reason: str) -> bool:
    """Whether an error only says that another rank is gone."""
    return reason.startswith(("DeadlockDetectedException", "Dist")) or "gloo" in reason or "NCCL" in reason


def summary_of_rank(paths: list[str]) -> RunSummary:
    refusal = None
    for path in reversed(paths):
        try:
            with files.opened(path) as (file, size):
                return _summary(file, size, path, paths[0])
        except HistoryError as error:  # A kill may have cut the newest file short at its very start.
            refusal = refusal or error
    assert refusal is not None
    raise refusal


def _summary(file: BinaryIO, size: int, path: str, first_path: str) -> RunSummary:
    starts = range(blocks.HEADER_BYTES, file.seek(0, os.SEEK_END), size)
    for start in reversed(starts[-_LAST_BLOCKS:]):
        file.seek(start)
        if (summary := _from_block(file.read(size), first_path)) is not None:
            if summary.outcome == "running" and not _is_running(summary, file, path):
                summary.outcome, summary.reason = "killed", KILLED
            return summary
    raise HistoryError("it is damaged, or cut short before its first entry")


def _from_block(block: bytes, path: str) -> RunSummary | None:
    records: list[Any] = []
    with suppress(*blocks.UNREADABLE):
        records.extend(blocks.unpacker(block[: len(block.rstrip(b"\0")) + layout.BATCH.size]))
    step = alive = None
    for record in reversed(records):
        if type(record) is bytes and len(record) == layout.BATCH.size and step is None:
            batch = Batch.unpacked(record)
            step = batch.step + batch.steps
        elif type(record) is tuple and len(record) == 2:
            kind, status = record
            if kind == "alive" and type(status) is float and alive is None:
                alive = status
            if kind == "status" and _is_status(status):
                summary = RunSummary(path=path, **{name: status[name] for name in _STATUS})
                summary.log_folder = logs if type(logs := status.get("log_folder")) is str else ""
                summary.global_step = summary.global_step if step is None else step
                summary.updated_at = alive if alive and alive < 1e11 else summary.updated_at
                return summary
    return None


def _is_status(status: Any) -> bool:
    if type(status) is not dict or any(type(status.get(name)) is not kind for name, kind in _STATUS.items()):
        return False
    times = all(0 <= status[name] < 1e11 for name in ("started_at", "updated_at"))
    return times and status["outcome"] in _OUTCOMES and 0 < status["pid"] < 2**31 and status["world_size"] > 0


def _is_running(run: RunSummary, file: BinaryIO, path: str) -> bool:
    locked = None
    if storage.is_local(path):
        locked, run.updated_at = blocks.is_locked(file.fileno()), os.fstat(file.fileno()).st_mtime
        if storage.may_be_bucket(os.path.dirname(path)):  # Its writer doesn't keep the file open there.
            locked = locked or None
    if run.host == socket.gethostname():
        return locked is not False and blocks.is_alive(run.pid)
    # Locks may be local to each machine.
    return bool(locked) or time.time() - run.updated_at < 4 * uploads.UPLOAD_SECONDS
