"""One rank's fingerprints, as they stand after every rewind and resume."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterable, Iterator

from stepwell.history.format import BATCH, Batch

#: A step, an epoch and a batch's index.
Key = tuple[int, ...]


class Timeline:
    """A sequence of `Batch`, in the order of training. They are kept packed, since there may be many millions."""

    def __init__(self) -> None:
        self.data = bytearray()
        #: Whether the next batch may be one that is here already.
        self._went_back = False

    def __len__(self) -> int:
        return len(self.data) // BATCH.size

    def __getitem__(self, index: int) -> Batch:
        return Batch.unpacked(self.data, range(len(self))[index] * BATCH.size)

    def __iter__(self) -> Iterator[Batch]:
        return map(self.__getitem__, range(len(self)))

    def find(self, key: Key) -> int:
        """The index of the first batch at `key` or after it."""
        return bisect_left(range(len(self)), key, key=lambda index: self[index][:3])

    def add(self, packed: bytes) -> None:
        if self._went_back:
            self.arrive(Batch.unpacked(packed)[:3])
        self.data += packed

    def go_back(self, step: int) -> None:
        """Drops the batches that took training beyond `step`."""
        kept = bisect_left(range(len(self)), step + 1, key=lambda index: self[index].step + self[index].steps)
        del self.data[kept * BATCH.size :]
        self._went_back = True

    def arrive(self, key: Key) -> None:
        """Training goes on at `key`, which may be inside an accumulation window that had been done before."""
        del self.data[self.find(key) * BATCH.size :]
        self._went_back = False

    def fill_in(self, key: Key, losses: Iterable[float | None]) -> None:
        """Losses that were on a device when their batches were recorded."""
        first = self.find(key)
        if first < len(self) and self[first][:3] == key:
            for index, loss in zip(range(first, len(self)), losses, strict=False):
                self.data[index * BATCH.size : (index + 1) * BATCH.size] = self[index]._replace(loss=loss).packed()
