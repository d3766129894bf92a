"""Following one attempt's part of a record as it is written."""

from __future__ import annotations

from typing import Any

from stepwell import storage
from stepwell.history import files
from stepwell.history import format as layout
from stepwell.history.format import HistoryError
from stepwell.storage import blocks


class Tail:
    """Reads from `offset` in `path`, where an attempt began, until the next one begins. It keeps no file open."""

    def __init__(self, path: str, offset: int) -> None:
        self._path, self._at = path, offset
        self._on_disk = not storage.may_be_bucket(storage.split(path)[0])
        self._pieces = bytearray()
        self._attempts = 0

    def read(self) -> list[Any]:
        """The next records, at most a block's. None if no more have been written."""
        while self._attempts < 2:
            following, before = self._next_piece(), self._at  # Asked first, since this piece is whole by then.
            if not (self._on_disk or storage.exists(self._path)):
                break
            if records := self._read_block():
                return records
            if self._at == before:
                if following is None:
                    break
                self._path, self._at = following, blocks.HEADER_BYTES
        return []

    def _next_piece(self) -> str | None:
        if self._on_disk:
            return None
        folder, name = storage.split(self._path)
        (part,) = layout.parts_among([name])
        path = storage.join(folder, part._replace(piece=part.piece + 1).name)
        return path if storage.exists(path) else None

    def _read_block(self) -> list[Any]:
        with files.opened(self._path) as (file, size):
            start = file.seek(self._at - (self._at - blocks.HEADER_BYTES) % size)
            block = file.read(size)
        found, end = [], self._at - start
        try:
            for record, end in layout.records_in(block, end):  # noqa: B007, B020
                record = self._joined(record)
                self._attempts += type(record) is tuple and record[:1] == ("attempt",)
                if self._attempts < 2:
                    found.append(record)
        except blocks.UNREADABLE:
            raise HistoryError(f"Bytes {start} to {start + len(block)} of {self._path} are damaged.") from None
        self._at = start + (size if len(block) == size else end)
        return found

    def _joined(self, record: Any) -> Any:
        match record:
            case ("piece", int(at), int(length), bytes(data)):
                self._pieces[at:] = data
                if len(self._pieces) == length:
                    return blocks.unpacker(bytes(self._pieces)).unpack()
        return record
