"""The layout of a journal file, which docs/formats.md describes: a header, and then blocks of one size.

A block is msgpack arrays followed by zeros. Its first record says all that is needed to read the rest, so blocks can
be reused in any order, and losing one loses no other.
"""

from __future__ import annotations

import os
import stat
from typing import Any

import msgpack

FORMAT = 1
MAGIC = "stepwell-journal"
HEADER_BYTES = 64
BLOCK_BYTES = 16384
#: Ends a block whose run went on in another. It tells a lost block from a killed process.
CONTINUED = msgpack.packb(["continued"])
#: What msgpack raises for bytes that aren't a whole record.
UNREADABLE = (ValueError, TypeError, msgpack.UnpackException)

_RUN_FIELDS = {"number": int, "pid": int, "host": str, "fn": str, "module": str, "started_at": float}


class JournalError(Exception):
    """A file can't be used as a journal. The message says why."""


def header() -> bytes:
    return bytes(msgpack.packb([MAGIC, FORMAT, BLOCK_BYTES])).ljust(HEADER_BYTES, b"\0")


def unpacker(data: bytes) -> Any:
    """Reads records from `data`. No length that the data claims can make it allocate for more than the data's size."""
    records = msgpack.Unpacker(max_buffer_size=max(len(data), 1), use_list=False)
    records.feed(data)
    return records


def block_size(descriptor: int) -> int:
    """Checks the file's header, and returns the size of its blocks."""
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        raise JournalError("it isn't a regular file")
    data = os.pread(descriptor, HEADER_BYTES, 0)
    if not data:
        raise JournalError("it is empty")
    # Item by item, since a later format may have a longer header.
    records = unpacker(data)
    try:
        records.read_array_header()
        if records.unpack() == MAGIC:
            version = records.unpack()
            if type(version) is int and version > FORMAT:
                raise JournalError(f"it has format {version}, and this release reads up to {FORMAT}. Upgrade Stepwell")
            size = records.unpack()
            if version == FORMAT and type(size) is int and BLOCK_BYTES <= size <= 1 << 20:
                return size
            raise JournalError("its header is damaged")
    except UNREADABLE:
        pass
    raise JournalError("it doesn't begin with a Stepwell journal's header")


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
