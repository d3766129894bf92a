"""Which places in a pass's order each batch has, so that a position can be counted in samples."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from stepwell_runtime.resume.generators import GeneratorStates


class Division(NamedTuple):
    """How a pass is cut into batches. Checkpoints store it as a dict.

    The batches that the ranks have at one step are together a stretch of the order, so what is done is always the
    order's beginning. Batches are counted here as the loader gives them, from 0 at `start`.
    """

    #: What a change is noticed by: each loader's batch size, and the number of processes.
    sizes: list[int | None]
    world_size: int
    #: The most batches that the loop takes.
    limit: int | float = math.inf
    #: The length of the dataset. It and the next five are those of `Sampling`, if the loader has indices.
    samples: int | None = None
    recipe: dict[str, Any] | None = None
    batch_size: int | None = None
    rank: int = 0
    ranks: int = 1
    by_sample: bool = True
    #: If this is the rest of a pass that began in another way: its stretch of the order, and its first `batch_idx`.
    start: int = 0
    end: int | None = None
    first: int = 0
    #: The places of a batch from before that, whose work was partly done. It comes first, and is only finished.
    lead: list[int] | None = None
    #: How that pass began: the generators, and the places of a first batch with a digest of its indices.
    opened_with: GeneratorStates | None = None
    head: tuple[list[int], int] | None = None

    @property
    def stride(self) -> int:
        return (self.batch_size or 1) * self.ranks

    @property
    def batches(self) -> int:
        """How many the rest of a pass has."""
        assert self.end is not None
        return (self.lead is not None) + -((self.start - self.end) // self.stride)

    def edge(self, number: int) -> int:
        """The place at which the batch `number` begins."""
        place = self.start + max(0, number - (self.lead is not None)) * self.stride
        if self.end is None or place == self.start:
            return place
        if place >= self.end:
            return self.end
        # The last batch borrows from the one before it, until each rank has a sample, or for BatchNorm two.
        return min(place, self.end - self.ranks * min(2, (self.batch_size or 1) // 2))

    def places(self, number: int, count: int) -> list[int]:
        """Those of this rank's batch, in an order of `count` items."""
        if self.lead is not None and not number:
            return self.lead
        stretch, size, rank = range(self.edge(number), self.edge(number + 1)), self.batch_size or 1, self.rank
        own = stretch[rank :: self.ranks] if self.by_sample else stretch[rank * size : rank * size + size]
        return [place for place in own if place < count] or [rank % count]  # No rank may be without a batch.


class Rest:
    """The sampler that a loader is given for the rest of one pass, in the place of its own."""

    length_is_sure = True

    def __init__(self, division: Division, order: Any) -> None:
        self._division, self._order = division, order

    def __len__(self) -> int:
        return self._division.batches

    def __iter__(self) -> Iterator[Any]:
        for number in range(len(self)):
            items = [self._order[place] for place in self._division.places(number, len(self._order))]
            yield items if self._division.batch_size else items[0]
