"""What is in a record, and what its files are called. docs/formats.md describes both."""

from __future__ import annotations

import re
import struct
import zlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from stepwell.storage import blocks

FORMAT = 1
KIND = "record"
#: Under `default_root_dir`, for runs that have no log folder.
FOLDER = ".stepwell_history"

#: A `Batch`, with one byte for `steps` and for whether there is a loss.
BATCH = struct.Struct("<IIIBd5H")
HAS_LOSS = 0x80
GENERATORS = ("torch", "python", "numpy", "device")

_NAME = re.compile(r"run-([0-9a-f]{8})(?:\.rank([0-9]{1,9}))?(?:\.([0-9]{1,9})-([0-9]{1,9}))?\.history")


class HistoryError(Exception):
    """A record can't be found or read. The message says why."""


class Batch(NamedTuple):
    """The fingerprint of a training batch. `step` is `global_step` when it began, and `steps` how far that moved."""

    step: int
    epoch: int
    batch_idx: int
    steps: int
    loss: float | None
    samples: int
    #: A checksum for each of `GENERATORS`, as the batch left it.
    generators: tuple[int, ...]

    def packed(self) -> bytes:
        flags = min(self.steps, HAS_LOSS - 1) | (0 if self.loss is None else HAS_LOSS)
        loss = 0.0 if self.loss is None else self.loss
        return BATCH.pack(self.step, self.epoch, self.batch_idx, flags, loss, self.samples, *self.generators)

    @classmethod
    def unpacked(cls, data: bytes | bytearray, offset: int = 0) -> Batch:
        step, epoch, batch_idx, flags, loss, samples, *generators = BATCH.unpack_from(data, offset)
        loss = loss if flags & HAS_LOSS else None
        return cls(step, epoch, batch_idx, flags & ~HAS_LOSS, loss, samples, tuple(generators))


class Part(NamedTuple):
    """One file of a record. There is another when an attempt can't append to the last, as in an object store."""

    run: str
    rank: int = 0
    attempt: int = 0
    piece: int = 0

    @property
    def name(self) -> str:
        rank = f".rank{self.rank}" if self.rank else ""
        later = f".{self.attempt}-{self.piece}" if self.attempt or self.piece else ""
        return f"run-{self.run}{rank}{later}.history"


def parts_among(names: Iterable[str]) -> list[Part]:
    """In the order in which they were written."""
    found = (_NAME.fullmatch(name.rpartition("/")[2]) for name in names if name.endswith(".history"))
    return sorted(Part(each[1], *(int(number or 0) for number in each.groups()[1:])) for each in found if each)


def records_in(block: bytes, start: int = 0) -> Iterator[tuple[Any, int]]:
    """Each whole record from `start` on, and where it ends. Raises one of `blocks.UNREADABLE` at damage."""
    records, at = blocks.unpacker(block[start:]), start
    for record in records:
        if record == 0:
            if block[at:].strip(b"\0"):
                raise ValueError("records after the padding")
            return
        if type(record) is tuple and record[:1] == ("sum",) and record[1:] != (zlib.crc32(block[:at]),):
            raise ValueError("a wrong checksum")
        at = start + records.tell()
        yield record, at
