"""What a journal's blocks hold, which docs/formats.md describes. They are reused in any order."""

from __future__ import annotations

import os
import stat
from typing import Any

import msgpack

from stepwell.storage import blocks

FORMAT = 1
HEADER = blocks.header("journal", FORMAT)
#: Ends a block whose run went on in another. It tells a lost block from a killed process.
CONTINUED = msgpack.packb(["continued"])

_RUN_FIELDS = {"number": int, "pid": int, "host": str, "fn": str, "module": str, "started_at": float}


class JournalError(Exception):
    """A file can't be used as a journal. The message says why."""


def block_size(descriptor: int) -> int:
    """Checks the file's header, and returns the size of its blocks."""
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        raise JournalError("it isn't a regular file")
    return blocks.block_size(os.pread(descriptor, blocks.HEADER_BYTES, 0), "journal", FORMAT, JournalError)


def opening(record: Any) -> tuple[int, dict[str, Any], int, Any]:
    """The serial, the run, the part of that run and the open passes, from a block's first record."""
    kind, serial, run, part, path = record
    if kind != "block" or type(serial) is not int or type(part) is not int or not isinstance(run, dict):
        raise ValueError("not the first record of a block")
    if any(type(run.get(name)) is not wanted for name, wanted in _RUN_FIELDS.items()):
        raise ValueError("not the description of a run")
    if not (0 <= run["started_at"] < 1e11 and 0 <= serial < 2**62 and 0 <= run["number"] < 2**31):
        raise ValueError("a number out of range")
    return serial, {name: run[name] for name in _RUN_FIELDS}, part, path
