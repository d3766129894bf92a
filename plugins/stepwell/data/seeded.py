"""A loader whose every batch is decided by a seed, the epoch and the batch's index, and by nothing else."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader, Dataset, IterableDataset, RandomSampler, SequentialSampler

from stepwell_runtime.api import (
    Generators,
    MisconfigurationException,
    internal,
    lengths,
    own_generators,
    sampling,
    whole_number,
    workers,
)

_PASSED_ON = (
    "num_workers",
    "pin_memory",
    "timeout",
    "worker_init_fn",
    "multiprocessing_context",
    "prefetch_factor",
    "persistent_workers",
)
_ROUNDS = 6


def mix(*numbers: int) -> int:
    return int.from_bytes(hashlib.blake2b(repr(numbers).encode(), digest_size=8).digest(), "little") >> 1


@contextmanager
def seeded(generators: Generators, seed: int) -> Iterator[None]:
    with generators.untouched():
        sampling.seed_all(seed)
        yield


class _Shuffled:
    """A random order of `range(size)` in which any place can be looked up alone, so that none has to be listed.

    It's a Feistel network on the smallest even number of bits that holds `size`, applied until the result fits.
    With fewer than eight bits, some orders would be likelier than others.
    """

    def __init__(self, size: int, seed: int) -> None:
        self._size = size
        self._half = max(4, ((size - 1).bit_length() + 1) // 2)
        self._keys = [mix(seed, each) for each in range(_ROUNDS)]

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, place: int) -> int:
        half, mask = self._half, (1 << self._half) - 1
        while True:
            left, right = place >> half, place & mask
            for key in self._keys:
                mixed = (right + key) * 0x9E3779B97F4A7C15 & 0xFFFFFFFFFFFFFFFF
                mixed = (mixed ^ mixed >> 31) * 0xBF58476D1CE4E5B9 & 0xFFFFFFFFFFFFFFFF
                left, right = right, left ^ (mixed >> 32 & mask)
            place = left << half | right
            if place < self._size:
                return place


class _Batches(Dataset[Any]):
    """Loads one whole batch for each `(seed, indices)`, in whichever process that is asked."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self.dataset: Any = loader.dataset
        self._collate, self._batched = loader.collate_fn, loader.batch_sampler is not None
        self._generators = Generators()

    def __getitem__(self, order: tuple[int, Any]) -> Any:
        seed, indices = order
        with seeded(self._generators, seed):
            if not self._batched:
                return self._collate(self.dataset[indices])
            if getattr(self.dataset, "__getitems__", None):
                return self._collate(self.dataset.__getitems__(indices))
            return self._collate([self.dataset[index] for index in indices])


class _Orders:
    """The `(seed, indices)` of an epoch's batches, from the batch `first` on."""

    def __init__(self, loader: DataLoader[Any], seed: int) -> None:
        self._loader, self._seed = loader, seed
        self._generators = Generators()
        self.epoch = self.first = 0
        #: The rank whose batches are given, the number of ranks, and whether their shares are padded to one length.
        self.share = (0, 1, False)

    def places(self, count: int) -> range:
        """Which of `count` batches are given. Those past their end are taken from their beginning again."""
        rank, world_size, pad = self.share
        return range(rank, count + (-count % world_size if pad else 0), world_size)

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        epoch = self.epoch
        count, indices_of = self._lookup(mix(self._seed, epoch))
        for index in self.places(count)[self.first :]:
            yield mix(self._seed, epoch, index), indices_of(index % count)

    def order(self, epoch: int, by_sample: bool) -> Any:
        """The batches of all ranks, or their samples."""
        batches, seed = self._loader.batch_sampler, mix(self._seed, epoch)
        if type(batches) is BatchSampler and (order := _plain_order(batches.sampler, seed)) is not None:
            return order
        count, indices_of = self._lookup(seed)
        listed = list(map(indices_of, range(count)))
        return [index for batch in listed for index in batch] if by_sample else listed

    def _lookup(self, seed: int) -> tuple[int, Callable[[int], Any]]:
        loader = self._loader
        batches: Any = loader.batch_sampler
        order = _plain_order(batches.sampler, seed) if type(batches) is BatchSampler else None
        if order is not None:
            size, total = batches.batch_size, len(batches.sampler)
            return len(batches), lambda index: [
                order[at] for at in range(index * size, min(index * size + size, total))
            ]
        # Any other sampler has to be run through, though nothing is loaded for that.
        with seeded(self._generators, seed):
            for each in workers.generators_of(loader):
                each.manual_seed(seed)
            listed = lengths.listed(loader.sampler if batches is None else batches)
            return len(listed), listed.__getitem__


def _plain_order(sampler: Any, seed: int) -> Sequence[int] | _Shuffled | None:
    if type(sampler) is SequentialSampler:
        return range(len(sampler))
    if type(sampler) is RandomSampler and not sampler.replacement and sampler._num_samples is None:
        return _Shuffled(len(sampler), seed)
    return None


def _unchanged(batch: Any) -> Any:
    return batch


class _Counted(Iterator[Any]):
    """One pass. A generator couldn't go on after a batch that raises."""

    def __init__(self, owner: SeededLoader, batches: Iterator[Any]) -> None:
        self._owner, self.batches = owner, batches

    def __next__(self) -> Any:
        try:
            batch = next(self.batches)
        except Exception as error:
            self._owner._index += not isinstance(error, StopIteration) and workers.is_about_the_batch(error)
            raise
        self._owner._index += 1
        return batch


class SeededLoader:
    """Wraps a `DataLoader` of a map-style dataset, and seeds each batch from `(seed, epoch, index)`.

    A resume then starts at its batch at once, and is exact with persistent workers too. The batches are the same
    for any number of workers, and loading leaves the global generators alone.
    """

    def __init__(self, loader: DataLoader[Any], seed: int = 0) -> None:
        if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
            raise MisconfigurationException(
                f"SeededLoader can't wrap {loader!r}: it needs a DataLoader of a dataset with indices. "
                "A stream resumes quickly if its loader has state_dict and load_state_dict."
            )
        self.loader, self.seed = loader, whole_number("seed", seed, 0)
        self.dataset, self.batch_size = loader.dataset, loader.batch_size
        self._orders = _Orders(loader, self.seed)
        self._inner = DataLoader(
            _Batches(loader),
            batch_size=None,
            sampler=self._orders,
            collate_fn=_unchanged,
            generator=torch.Generator(),
            **{name: getattr(loader, name) for name in _PASSED_ON},
        )
        self._epoch = self._index = 0
        self._resuming = False
        self._iterator: Any = None

    def __len__(self) -> int:
        return len(self._orders.places(len(self.loader)))

    @internal
    def shard(self, rank: int, world_size: int, pad: bool) -> SeededLoader:
        """A loader of every `world_size`th batch. With `pad`, the first batches come again to make the shares equal."""
        own = SeededLoader(self.loader, self.seed)
        own._orders.share = rank, world_size, pad
        return own

    @property
    @internal
    def share(self) -> tuple[int, int, bool]:
        return self._orders.share

    @internal
    def order(self, by_sample: bool) -> Any:
        """This epoch's batches of all ranks, or their samples."""
        self._tell_samplers()
        return self._orders.order(self._epoch, by_sample)

    @internal
    def around(self, loader: DataLoader[Any], *numbers: int) -> SeededLoader:
        """One for another loader, whose seeds differ by epoch and by `numbers`."""
        return SeededLoader(loader, mix(self.seed, self._epoch, *numbers))

    def _tell_samplers(self) -> None:
        for sampler in workers.samplers_of(self.loader):
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(self._epoch)

    def __iter__(self) -> Iterator[Any]:
        if self._index and not self._resuming:
            self._epoch, self._index = self._epoch + 1, 0
        self._resuming = False
        self._orders.epoch, self._orders.first = self._epoch, self._index
        self._tell_samplers()
        workers.end_iterator(self._inner, self._iterator)
        self._iterator = iter(self._inner)
        return _Counted(self, self._iterator)

    def set_epoch(self, epoch: int) -> None:
        """Makes the next pass that of `epoch`. Without this, each pass is the next epoch."""
        if not (self._resuming and epoch == self._epoch):
            self._epoch, self._index, self._resuming = epoch, 0, False

    def state_dict(self) -> dict[str, int]:
        return {"epoch": self._epoch, "index": self._index}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self._epoch, self._index = state["epoch"], state["index"]
        self._resuming = self._index < len(self)

    @property
    @internal
    def seeded_batches(self) -> DataLoader[Any]:
        """The loader that does the work. Its sampler gives each batch's `(seed, indices)`."""
        return self._inner

    @property
    @internal
    def state_is_complete(self) -> bool:
        """False if the sampler or the dataset has a generator of its own, which the seeds don't reach."""
        seeded = workers.generators_of(self.loader)
        return all(any(found.generator is each for each in seeded) for found in own_generators(self.loader).values())

    @property
    @internal
    def length_is_sure(self) -> bool:
        return lengths.is_length_sure(self.loader)

    @internal
    def abandon_pass(self) -> None:
        """Says that the pass whose state was loaded is over, even if it has batches left."""
        self._resuming = False

    @internal
    def shut_down_workers(self) -> None:
        workers.end_iterator(self._inner, self._iterator)
        workers.shut_down(self._inner)
        self._iterator = None
