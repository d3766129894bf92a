"""Appending to a record: at once on a file system, and every half minute in a bucket."""

from __future__ import annotations

import os
import threading
import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import msgpack

from stepwell import storage
from stepwell.history import format as layout
from stepwell.history.format import Part
from stepwell.storage import blocks, uploads
from stepwell.storage.blocks import BLOCK_BYTES, HEADER_BYTES

_HEADER = blocks.header(layout.KIND, layout.FORMAT)
#: A block keeps room for its checksum.
_ROOM = BLOCK_BYTES - 16
_LONGEST = BLOCK_BYTES // 2
_A_PAUSE = 0.01
_PIECE_BYTES = 64 * BLOCK_BYTES


class Writer:
    """One attempt's part of one rank's record. It begins a block.

    Any thread may append. `status` gives what each block begins with.
    """

    def __init__(self, folder: str, run: str, rank: int, status: Callable[[], dict[str, Any]]) -> None:
        self._status, self._lock = status, threading.RLock()
        self._pack = msgpack.Packer(unicode_errors="backslashreplace").pack
        self._block, self._offset, self._written = bytearray(self._pack(("status", status()))), 0, 0
        own = [each for each in layout.parts_among(storage.files_in(folder)) if each[:2] == (run, rank)]
        new = Part(run, rank, own[-1].attempt + 1 if own else 0)
        self._file: _File | _Uploads
        if storage.is_bucket(folder):
            self._file = _Uploads(folder, new, lambda: self.append(("alive", time.time())))
            return
        os.makedirs(folder, exist_ok=True)
        try:
            self._file = _File(folder, own[-1] if own else new)
        except (OSError, layout.HistoryError, *blocks.UNREADABLE):
            # An earlier process still has it, its end is torn, or the mount can't append.
            self._file = _File(folder, new)

    @property
    def start(self) -> tuple[str, int]:
        """The file and the byte at which this attempt begins."""
        return self._file.start

    @property
    def written(self) -> int:
        return self._offset + self._written

    def append(self, record: Any) -> None:
        with self._lock:
            data = self._pack(record)
            if len(data) > _LONGEST:
                for at in range(0, len(data), _LONGEST):
                    self._add(self._pack(("piece", at, len(data), data[at : at + _LONGEST])))
            else:
                self._add(data)
            self._flush()

    def hurry(self) -> None:
        """Starts the next upload now, without waiting for it."""
        if isinstance(self._file, _Uploads):
            self._file.uploader.hurry()

    def close(self) -> None:
        try:
            with self._lock:
                self._seal()
                self._flush()
        finally:
            self._file.close()

    def _add(self, data: bytes) -> None:
        if len(self._block) + len(data) > _ROOM:
            self._seal()
            self._block += bytes(BLOCK_BYTES - len(self._block))
            self._flush()
            opening = bytearray(self._pack(("status", self._status())))
            self._block, self._offset, self._written = opening, self._offset + BLOCK_BYTES, 0
        self._block += data

    def _seal(self) -> None:
        if len(self._block) <= _ROOM:
            self._block += self._pack(("sum", zlib.crc32(self._block)))

    def _flush(self) -> None:
        """It can be repeated, so a Ctrl-C at any instruction leaves no hole."""
        while (written := self._written) < len(self._block):
            self._written += self._file.write(self._block[written:], self._offset + written)


class _File:
    """What was written is the kernel's at once, so it outlives the process."""

    def __init__(self, folder: str, part: Part) -> None:
        path = storage.join(folder, part.name)
        self._successor = storage.join(folder, Part(part.run, part.rank, part.attempt + 1).name)
        self._wrote_at, self._superseded = time.monotonic(), False
        self._file = file = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NONBLOCK, 0o666)
        try:
            if blocks.lock(file) is False:
                raise BlockingIOError(f"another process is writing to {path}")
            if size := os.fstat(file).st_size:
                blocks.block_size(os.pread(file, HEADER_BYTES, 0), layout.KIND, layout.FORMAT, layout.HistoryError)
                _check_end(file, size)
            filling = bytes(-(size - HEADER_BYTES) % BLOCK_BYTES) if size else _HEADER
            self._start = size + len(filling)
            self.start = path, self._start
            os.pwrite(file, filling, size)
        except BaseException:
            os.close(file)
            raise

    def write(self, data: bytearray, offset: int) -> int:
        """A process that was frozen may have been replaced meanwhile, and must then leave the record alone."""
        last, self._wrote_at = self._wrote_at, time.monotonic()
        if self._wrote_at - last > _A_PAUSE and not self._superseded:
            grown = os.fstat(self._file).st_size > self._start + offset + len(data)  # Where there are no locks.
            self._superseded = grown or os.path.exists(self._successor)
        return len(data) if self._superseded else os.pwrite(self._file, data, self._start + offset)

    def close(self) -> None:
        with suppress(OSError):
            blocks.unlock(self._file)
        os.close(self._file)


def _check_end(file: int, size: int) -> None:
    """Padding would make a torn record look whole."""
    length = (size - HEADER_BYTES) % BLOCK_BYTES
    records = layout.records_in(os.pread(file, length, max(size - length, 0)))
    if size < HEADER_BYTES or max((end for _, end in records), default=0) != length:
        raise layout.HistoryError("its last record is torn")


class _Uploads:
    """Objects can't be appended to, so a thread replaces the last piece until that is full."""

    def __init__(self, folder: str, part: Part, show_life: Callable[[], None]) -> None:
        self._folder, self._part, self._show_life = folder, part, show_life
        self.start = storage.join(folder, part.name), HEADER_BYTES
        #: All from the start of the first piece that isn't in the store for good.
        self._data, self._lock = bytearray(), threading.Lock()
        self.uploader = uploads.Uploader(self._upload_with_time, "The run's record", uploads.UPLOAD_SECONDS)

    def write(self, data: bytearray, offset: int) -> int:
        with self._lock:
            self._data[offset - self._part.piece * _PIECE_BYTES :] = data
        return len(data)

    def close(self) -> None:
        self.uploader.stop()
        self._upload()

    def _upload_with_time(self) -> None:
        self._show_life()
        self._upload()

    def _upload(self) -> None:
        while piece := bytes(self._data[:_PIECE_BYTES]):
            storage.write_bytes(storage.join(self._folder, self._part.name), _HEADER + piece)
            if len(piece) < _PIECE_BYTES:
                return
            with self._lock:
                del self._data[:_PIECE_BYTES]
                self._part = self._part._replace(piece=self._part.piece + 1)
