"""The copy of a stream that is read in its place, in each worker or else in the main process."""

from __future__ import annotations

import copy
import inspect
import zlib
from collections.abc import Iterator
from itertools import islice, repeat
from typing import Any

import datasets
from datasets.iterable_dataset import BufferShuffledExamplesIterable, MappedExamplesIterable
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from stepwell_runtime.data.digests import digest
from stepwell_runtime.data.hugging_face.bookmarks import Bookmark, Delivery, Place, pack, unpack
from stepwell_runtime.data.hugging_face.functions import Variables
from stepwell_runtime.data.hugging_face.shuffle import Shuffle, starts_threads
from stepwell_runtime.data.hugging_face.stages import BatchedMap, Reading, without_stand_ins
from stepwell_runtime.data.hugging_face.tree import inputs_of, stages_of


class BookmarkedStream(datasets.IterableDataset, IterableDataset[Any]):  # type: ignore[misc]
    """Gives the examples of the loader's stream, from `start` in its first pass. `deliver` is its `collate_fn`."""

    def __init__(self, loader: DataLoader[Any], start: Place | None) -> None:
        own: Any = self
        vars(own).update(vars(loader.dataset))  # The epoch is a tensor in shared memory, so it stays the same in both.
        self._stages, self._start = own._ex_iterable, start
        self._state_dict: Any = copy.deepcopy(own._state_dict)
        self._starting_state_dict: Any = None
        self._collate, self._batch_size = loader.collate_fn, loader.batch_size
        #: The packed state before the batch that is being read, with its blobs, and the blobs of the last bookmark.
        self._before: tuple[bytes, dict[str, bytes]] | None = None
        self._sent: dict[str, bytes] = {}

    def __iter__(self) -> Iterator[Any]:
        self._begin_pass()
        examples, start, self._start = super().__iter__(), self._start, None
        bookmark = None if start is None else start["bookmarks"][self._worker]
        if start is not None:
            arrived = bookmark is None or self._go_to(Bookmark(*bookmark), examples)
            # The loader asks its workers in turn from the first. Those that had had their turn pass once more.
            turns = 1 + (self._worker <= start["worker"])
            yield from repeat(Delivery(None, self._worker, None, arrived), turns * (self._batch_size or 1))
        if bookmark is None:
            self._note_state(None)
        while True:
            if self._before is None:
                self._note_state(self._state_dict)
            try:
                yield next(examples)
            except StopIteration:
                return

    def deliver(self, examples: Any) -> Delivery:
        first = examples if self._batch_size is None else examples[0]
        if type(first) is Delivery:
            return first
        assert self._before is not None
        (state, blobs), self._before = self._before, None
        batch, checksums = self._collated(examples)
        unsent, self._sent = {key: b"" if key in self._sent else data for key, data in blobs.items()}, blobs
        return Delivery(batch, self._worker, (state, unsent, self._batch_size or 1, *checksums, self._obstacle()))

    def state_dict(self) -> Any:
        """For torchdata, in the form that the stream itself would load."""
        return without_stand_ins(self._state_dict)

    def _prepare_ex_iterable_for_iteration(self, *args: Any, **options: Any) -> Any:
        """A worker's state is also loaded here, into the stages of all shards, where it may not fit and raise."""
        state = self._starting_state_dict
        if get_worker_info() is not None:
            self._starting_state_dict = None
        stages = super()._prepare_ex_iterable_for_iteration(*args, **options)
        self._starting_state_dict = state
        return stages

    def _begin_pass(self) -> None:
        """By now the worker has been seeded, and `worker_init_fn` has run."""
        worker = get_worker_info()
        self._worker, self._before, self._sent = 0 if worker is None else worker.id, None, {}
        maps = [each for each in stages_of(self._stages) if isinstance(each, MappedExamplesIterable)]
        self._variables = Variables(
            [self._collate, *(part for each in maps for part in (each.function, each.fn_kwargs))]
        )
        self._reading = Reading()
        for number, generator in enumerate(self._variables.generators):
            self._reading.generators.add(f"own.{number}", generator)
        self._ex_iterable = _with_stand_ins(self._stages, self._reading, threaded=False)

    def _note_state(self, state: Any) -> None:
        blobs: dict[str, bytes] = {}
        self._before = pack([state, self._reading.generators.read()], blobs), blobs

    def _go_to(self, bookmark: Bookmark, examples: Iterator[Any]) -> bool:
        """Reads the bookmark's batch again, and says whether all went as it did before."""
        self._starting_state_dict, generators = unpack(bookmark.state, bookmark.blobs)
        self._reading.generators.write(generators)
        try:
            found = list(islice(examples, bookmark.size))
        finally:
            self._starting_state_dict = None
        if not found or self._reading.differs:
            return False
        _, checksums = self._collated(found[0] if self._batch_size is None else found)
        return checksums == (bookmark.digest, bookmark.generators)

    def _collated(self, examples: Any) -> tuple[Any, tuple[int, int]]:
        # An example counts too, since a batch may be of a class that `digest` can't look into.
        last = digest(examples if self._batch_size is None else examples[-1])
        batch = self._collate(examples)
        return batch, (digest([last, digest(batch)]), zlib.crc32(pack(self._reading.generators.read())))

    def _obstacle(self) -> str | None:
        if self._reading.obstacle is None and (name := self._variables.changed()):
            self._reading.obstacle = f"one of its functions keeps {name} from call to call, and that changes"
        return self._reading.obstacle


class LiveState:
    """Keeps `state_dict()` of the user's stream up to date while its copy is read, since that method copies this."""

    def __init__(self, stream: BookmarkedStream) -> None:
        self._stream = stream

    def __reduce__(self) -> tuple[Any, ...]:
        return copy.copy, (self._stream.state_dict(),)


def _with_stand_ins(stage: Any, reading: Reading, threaded: bool) -> Any:
    own = copy.copy(stage)
    inputs = [_with_stand_ins(each, reading, threaded or starts_threads(stage)) for each in inputs_of(stage)]
    if hasattr(own, "ex_iterable"):
        [own.ex_iterable] = inputs
    elif inputs:
        own.ex_iterables = inputs
    if type(own) is BufferShuffledExamplesIterable:
        return Shuffle(own, reading, threaded)
    in_batches = isinstance(own, MappedExamplesIterable) and own.batched and not own.iter_arrow
    if in_batches and not (threaded or inspect.iscoroutinefunction(own.function)):
        return BatchedMap.around(own, reading)
    return own
