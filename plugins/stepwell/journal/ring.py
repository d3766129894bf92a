"""Writing one run into a journal file, through a memory map of one block at a time.

What is stored in a shared map is the kernel's at once, so it survives the process, and costs no system call.
"""

from __future__ import annotations

import contextlib
import itertools
import logging
import mmap
import os
import shutil
import stat
import struct
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgpack

from stepwell import storage
from stepwell.journal import format as layout
from stepwell.journal.format import CONTINUED, JournalError
from stepwell.storage import blocks
from stepwell.storage.blocks import HEADER_BYTES
from stepwell.storage.uploads import Uploader

log = logging.getLogger("stepwell")

# msgpack's marks for an array of three, a double, nil and a 32-bit number.
_ARRAY_OF_3 = 0x93
_DOUBLE = b"\xcb"
_NIL = 0xC0
_UINT32 = 0xCE

#: What stores a transition but for its first byte, the bytes before its time, and its whole size.
Template = tuple[Callable[..., None], bytes, int]


def template(signal: str, numbered: bool) -> Template:
    """For `[signal, seconds, number or nil]`. Filling it in is much faster than packing a record."""
    head = msgpack.packb(signal) + _DOUBLE
    rest = struct.Struct(f">{len(head)}sdB{'I' if numbered else ''}")
    return rest.pack_into, head, 1 + rest.size


def _copy_of(path: str) -> int:
    """The descriptor of a temporary file that holds what `path` does."""
    with tempfile.TemporaryFile() as copy:
        with contextlib.suppress(FileNotFoundError), storage.reading(path) as file:
            shutil.copyfileobj(file, copy)
        return os.dup(copy.fileno())


class Ring:
    """Appends records, and reuses the oldest block once the file has reached `max_bytes`."""

    def __init__(self, path: Path, max_bytes: int, run: dict[str, Any], open_passes: Callable[[], Any]) -> None:
        self._open_passes = open_passes
        self._pack = msgpack.Packer(unicode_errors="backslashreplace").pack
        self._map: Any = None
        self._at = self._room = self._part = 0
        path.parent.mkdir(parents=True, exist_ok=True)
        self._path = str(path)
        self._uploader: Uploader | None = None
        # A mount that can't rename can't map a file either, so the ring is kept on this machine, and uploaded.
        in_place = storage.renames(str(path.parent))
        self._file = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NONBLOCK, 0o666) if in_place else _copy_of(self._path)
        try:
            self._lock()
            if stat.S_ISREG(os.fstat(self._file).st_mode) and os.fstat(self._file).st_size == 0:
                self._write(layout.HEADER, 0)
            self._block_bytes = layout.block_size(self._file)
            self._run = {**run, "number": self._take_stock(max_bytes) + 1}
            self._next_block()
            self._uploader = None if in_place else Uploader(self._upload, "The journal")
        except BaseException:
            self.close()
            raise

    # In both of these the first byte goes last: until it is there, a reader sees the zero that ends the block.

    def append(self, record: tuple[Any, ...]) -> None:
        data = self._pack(record)
        if self._at + len(data) > self._room:
            self._make_room(len(data))
        block, at = self._map, self._at
        end = at + len(data)
        block[at + 1 : end] = data[1:]
        block[at] = data[0]
        self._at = end

    def fill_in(self, template: Template, seconds: float, number: int | None = None) -> None:
        store, head, size = template
        if self._at + size > self._room:
            self._make_room(size)
        block, at = self._map, self._at
        if number is None:
            store(block, at + 1, head, seconds, _NIL)
        else:
            store(block, at + 1, head, seconds, _UINT32, number)
        block[at] = _ARRAY_OF_3
        self._at = at + size

    def give_up(self, reason: str) -> None:
        """Says in the block's last bytes that the run goes on unrecorded, so that it isn't taken for killed."""
        data = self._pack(("stopped", reason[:200]))
        if self._at + len(data) > self._room + len(CONTINUED):
            data = self._pack(("stopped", ""))
        self._map[self._at : self._at + len(data)] = data

    def close(self) -> None:
        if self._map is not None:
            self._map.close()
        if (uploader := self._uploader) is not None:
            self._uploader = None
            uploader.stop()
            try:
                self._upload()
            except OSError as error:
                log.warning("The end of the journal could not be written to %r: %s.", self._path, error.strerror)
        with contextlib.suppress(OSError):
            blocks.unlock(self._file)
        with contextlib.suppress(OSError):
            os.close(self._file)

    def _upload(self) -> None:
        storage.write_bytes(self._path, os.pread(self._file, os.fstat(self._file).st_size, 0))

    def _lock(self) -> None:
        for _ in range(10):
            if blocks.lock(self._file) is not False:
                return
            time.sleep(0.005)  # A reader takes the lock for an instant, to learn whether a run is live.
        raise JournalError("another run is writing to it")

    def _take_stock(self, max_bytes: int) -> int:
        """Settles the order in which blocks will be used, and returns the number of the file's latest run."""
        present = -(-(os.fstat(self._file).st_size - HEADER_BYTES) // self._block_bytes)
        count = max(present, (max_bytes - HEADER_BYTES) // self._block_bytes, 3)
        serials = {}
        runs = {}
        for slot in range(present):
            data = os.pread(self._file, self._block_bytes, self._offset(slot))
            with contextlib.suppress(*blocks.UNREADABLE):
                serials[slot], run, _, _ = layout.opening(blocks.unpacker(data).unpack())
                runs[slot] = run["number"]
        oldest_first = sorted(serials, key=serials.__getitem__)
        # A job that is restarted after a crash mustn't write over the record of that crash.
        endings = list({runs[slot]: slot for slot in oldest_first}.values())
        kept = set(endings[-max(1, count // 4) :])
        unused = (slot for slot in range(count) if slot not in serials)
        self._slots = itertools.cycle(itertools.chain(unused, (slot for slot in oldest_first if slot not in kept)))
        self._serial = max(serials.values(), default=0)
        return int(max(runs.values(), default=0))

    def _make_room(self, size: int) -> None:
        self._next_block()
        if self._at + size > self._room:
            raise JournalError(f"a record of {size} bytes doesn't fit into a block")

    def _next_block(self) -> None:
        offset = self._offset(next(self._slots))
        self._serial += 1
        first = self._pack(("block", self._serial, self._run, self._part, self._open_passes()))
        self._part += 1
        if len(first) > self._block_bytes // 2:
            raise JournalError("the names of the open machines don't fit into a block")
        # Writing the whole block claims its space, so that a full disk is an error here and no SIGBUS later.
        self._write(b"\0" + first[1:].ljust(self._block_bytes - 1, b"\0"), offset)
        lead = offset % mmap.ALLOCATIONGRANULARITY
        block = mmap.mmap(self._file, lead + self._block_bytes, offset=offset - lead)
        block[lead] = first[0]
        previous, end = self._map, self._at
        self._map, self._at, self._room = block, lead + len(first), lead + self._block_bytes - len(CONTINUED)
        if previous is not None:
            previous[end + 1 : end + len(CONTINUED)] = CONTINUED[1:]
            previous[end] = CONTINUED[0]
            previous.close()

    def _offset(self, slot: int) -> int:
        return HEADER_BYTES + slot * self._block_bytes

    def _write(self, data: bytes, offset: int) -> None:
        size = os.fstat(self._file).st_size
        try:
            while data:
                written = os.pwrite(self._file, data, offset)
                data, offset = data[written:], offset + written
        except OSError:
            os.ftruncate(self._file, size)  # Part of a block would look like damage.
            raise
