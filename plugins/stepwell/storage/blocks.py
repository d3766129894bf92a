"""The layout that journals and records share: a header, and then blocks of one size.

A block is msgpack records followed by zeros. Its first record says all that is needed to read the rest, so a reader can
begin at any block, and losing one loses no other.
"""

from __future__ import annotations

import os
from typing import Any

import msgpack

HEADER_BYTES = 64
BLOCK_BYTES = 16384
#: What msgpack raises for bytes that aren't a whole record.
UNREADABLE = (ValueError, TypeError, msgpack.UnpackException)


def header(kind: str, version: int) -> bytes:
    return bytes(msgpack.packb([f"stepwell-{kind}", version, BLOCK_BYTES])).ljust(HEADER_BYTES, b"\0")


def unpacker(data: bytes) -> Any:
    """Reads records from `data`. No length that the data claims can make it allocate for more than the data's size."""
    records = msgpack.Unpacker(max_buffer_size=max(len(data), 1), use_list=False)
    records.feed(data)
    return records


def block_size(data: bytes, kind: str, newest: int, refusal: type[Exception]) -> int:
    """Checks the header at the start of `data`, and returns the size of the file's blocks."""
    if not data:
        raise refusal("it is empty")
    # Item by item, since a later format may have a longer header.
    records = unpacker(data)
    try:
        records.read_array_header()
        if records.unpack() == f"stepwell-{kind}":
            version = records.unpack()
            if type(version) is int and version > newest:
                raise refusal(f"it has format {version}, and this release reads up to {newest}. Upgrade Stepwell")
            size = records.unpack()
            if version == newest and type(size) is int and BLOCK_BYTES <= size <= 1 << 20:
                return size
            raise refusal("its header is damaged")
    except UNREADABLE:
        pass
    raise refusal(f"it doesn't begin with a Stepwell {kind}'s header")


def lock(descriptor: int, *, shared: bool = False) -> bool | None:
    """Takes the writer's lock, without waiting. `None` on a file system that has no locks, as some clusters' don't."""
    import fcntl

    try:
        fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except OSError as error:
        return False if isinstance(error, BlockingIOError) else None
    return True


def unlock(descriptor: int) -> None:
    """Closing wouldn't do while a forked loader worker lives."""
    import fcntl

    fcntl.flock(descriptor, fcntl.LOCK_UN)


def is_locked(descriptor: int) -> bool | None:
    if free := lock(descriptor, shared=True):
        unlock(descriptor)
    return None if free is None else not free


def is_alive(pid: int) -> bool:
    """Loader workers share a run's lock and outlive a kill by some seconds, so the lock alone doesn't tell."""
    try:
        os.kill(pid, 0)
    except OSError as error:
        return not isinstance(error, ProcessLookupError)
    return True
