"""A shuffle that gives the order of `IterableDataset.shuffle`, and can be saved.

That works in rounds: it fills its buffer, permutes it, and gives out half. So half of the buffer is from the last fill,
a quarter from the one before, and so on. The state holds only the oldest examples, as many as fit into `_MOST_BYTES`,
and says where the others are to be read again. It is made once in a round.
"""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from datasets import iterable_dataset as theirs

from stepwell_runtime.data.digests import digest
from stepwell_runtime.data.hugging_face.bookmarks import Blob, pack, unpack
from stepwell_runtime.data.hugging_face.stages import Reading, StandIn
from stepwell_runtime.data.hugging_face.tree import stages_of
from stepwell_runtime.resume.generators import same_state

_MOST_BYTES = 2**22


class _Lists:
    """Examples in lists."""

    @staticmethod
    def pieces(stage: Any) -> Iterator[Any]:
        return ([example] for _, example in stage)

    @staticmethod
    def join(pieces: list[Any]) -> Any:
        return [example for piece in pieces for example in piece]

    @staticmethod
    def take(rows: Any, places: Any) -> Any:
        return [rows[place] for place in places.tolist()]

    @staticmethod
    def ends(rows: Any) -> Any:
        return [rows[0], rows[-1]]

    @staticmethod
    def pack(rows: Any) -> bytes:
        return pack(rows)

    @staticmethod
    def unpack(data: bytes) -> Any:
        return unpack(data)


class _Tables:
    """Examples in Arrow's tables."""

    @staticmethod
    def pieces(stage: Any) -> Iterator[Any]:
        return (table for _, table in stage.iter_arrow())

    @staticmethod
    def join(pieces: list[Any]) -> Any:
        filled = [piece for piece in pieces if len(piece)]
        return pa.concat_tables(filled) if filled else []

    @staticmethod
    def take(rows: Any, places: Any) -> Any:
        # The stages above count their place in chunks, so these mustn't depend on how the rows were come by.
        return rows.take(places).combine_chunks() if len(places) else []

    @staticmethod
    def ends(rows: Any) -> Any:
        return rows.slice(0, 1).to_pylist() + rows.slice(len(rows) - 1).to_pylist()

    @staticmethod
    def pack(rows: Any) -> bytes:
        with pa.ipc.new_stream(sink := pa.BufferOutputStream(), rows.schema) as writer:
            writer.write_table(rows)
        return bytes(sink.getvalue())

    @staticmethod
    def unpack(data: bytes) -> Any:
        return pa.ipc.open_stream(data).read_all()


_Kind = type[_Lists] | type[_Tables]


class _Fill(NamedTuple):
    """Examples that were read in one go. They are numbered as they come, and these are from `start` up to `stop`."""

    start: int
    stop: int
    checksum: int | None
    #: The generators before, if reading drew from them.
    generators: Any
    #: The upstream state before.
    state: Any = None


class _Buffer(NamedTuple):
    """The examples in the order of this round, their numbers, how many are to be given, and the fills to read again."""

    rows: Any
    numbers: Any
    due: int
    fills: list[_Fill]


class Shuffle(StandIn):
    @property
    def _upstream(self) -> Any:
        return self.ex_iterable.ex_iterable

    @property
    def iter_arrow(self) -> Any:
        return self._iter_arrow if self._upstream.iter_arrow else None

    def __iter__(self) -> Iterator[Any]:
        state = self._state_dict
        for buffer in self._rounds(_Lists):
            for place in range(state["given"], buffer.due):
                state["given"] = place + 1
                yield place, buffer.rows[place]

    def _iter_arrow(self) -> Iterator[Any]:
        state = self._state_dict
        for buffer in self._rounds(_Tables):
            if not state["given"]:
                state["given"] = buffer.due
                yield 0, buffer.rows.slice(0, buffer.due)

    def _rounds(self, kind: _Kind) -> Iterator[_Buffer]:
        state, size = self._state_dict, self.ex_iterable.buffer_size
        generator = copy.deepcopy(self.ex_iterable.generator)
        if state["mark"] is None:
            source, buffer = kind.pieces(self._upstream), _Buffer([], np.arange(0), 0, [])
        else:
            mark = unpack(state["mark"].data)
            generator.bit_generator.state = mark["generator"]
            self._upstream.load_state_dict(mark["upstream"])
            state["upstream"], source = self._upstream._state_dict, kind.pieces(self._upstream)
            buffer = self._restore(kind, source, mark)
            yield buffer
        while not buffer.fills or len(buffer.numbers) >= size:
            kept, start = buffer.numbers[buffer.due :], buffer.fills[-1].stop if buffer.fills else 0
            new, fill = self._fill(kind, source, start, size - len(kept))
            numbers = np.concatenate([kept, np.arange(start, fill.stop)])
            if not len(numbers):
                return
            order = generator.permutation(len(numbers))
            rows = kind.take(kind.join([buffer.rows[buffer.due :], new]), order)
            due = len(numbers) - (size // 2 if len(numbers) >= size else 0)
            buffer = _Buffer(rows, numbers[order], due, [*buffer.fills, fill])
            mark = {**_marked(kind, buffer), "generator": generator.bit_generator.state}
            state.update(mark=Blob(pack(mark)), given=0)
            yield buffer

    def _fill(
        self, kind: _Kind, source: Iterator[Any], start: int, wanted: int, state: Any = None
    ) -> tuple[Any, _Fill]:
        reading, state = self._reading, state or self._upstream.state_dict()
        before = {} if self._threaded else reading.generators.read()
        pieces, count = [], 0
        while count < wanted and (piece := next(source, None)) is not None:
            pieces.append(piece)
            count += len(piece)
        after = before and reading.generators.read()
        drew = not all(same_state(before[name], after[name]) for name in before)
        if drew and any(map(starts_threads, stages_of(self._upstream))):
            reading.obstacle = (
                "it draws random numbers before its shuffle, in threads that read ahead (put random transforms after "
                "shuffle)"
            )
        rows = kind.join(pieces)
        return rows, _Fill(start, start + count, digest(kind.ends(rows)) if count else None, drew and before, state)

    def _restore(self, kind: _Kind, source: Iterator[Any], mark: dict[str, Any]) -> _Buffer:
        saved = [_Fill(*each) for each in mark["fills"]]
        numbers = saved[-1].stop - np.frombuffer(mark["ages"], "<u4").astype(np.int64)
        ascending = np.sort(numbers)
        pieces, fills = [kind.unpack(mark["oldest"])] if mark["oldest"] else [], list[_Fill]()
        with self._aside():
            for then in saved:
                self._reading.generators.write(then.generators or {})
                state = None if fills else mark["upstream"]
                rows, now = self._fill(kind, source, then.start, then.stop - then.start, state)
                self._reading.differs |= now[:3] != then[:3]
                pieces.append(
                    kind.take(rows, ascending[(then.start <= ascending) & (ascending < then.stop)] - then.start)
                )
                fills.append(now)
        return _Buffer(kind.take(kind.join(pieces), np.searchsorted(ascending, numbers)), numbers, mark["due"], fills)


def _marked(kind: _Kind, buffer: _Buffer) -> dict[str, Any]:
    """Drops the fills whose examples can be held instead, and returns what leads back to `buffer`."""
    fills, oldest = buffer.fills, None
    while len(fills) > 1 and (packed := _pack_before(kind, buffer, fills[1].start)) is not None:
        if len(packed) > _MOST_BYTES:
            break
        del fills[0]
        oldest = packed
    if oldest is None:
        oldest = _pack_before(kind, buffer, fills[0].start)
    return {
        "upstream": fills[0].state,
        "fills": [tuple(fill[:4]) for fill in fills],
        "oldest": oldest or None,
        "ages": (fills[-1].stop - buffer.numbers).astype("<u4").tobytes(),
        "due": buffer.due,
    }


def _pack_before(kind: _Kind, buffer: _Buffer, number: int) -> bytes | None:
    """The examples with lower numbers, in ascending order. `None` if they aren't plain data."""
    places = np.flatnonzero(buffer.numbers < number)
    try:
        return kind.pack(kind.take(buffer.rows, places[np.argsort(buffer.numbers[places])])) if len(places) else b""
    except (TypeError, ValueError, OverflowError):
        return None


def starts_threads(stage: Any) -> bool:
    return isinstance(stage, theirs.CyclingMultiSourcesExamplesIterable | theirs.InterleavedShardsExamplesIterable)


def shuffles_alike() -> bool:
    """Whether the installed `datasets` gives this order. Other versions of it shuffle in other ways."""

    def tables() -> Iterator[Any]:
        return ((start, pa.table({"id": range(start, start + 4)})) for start in range(0, 44, 4))

    def orders(stage: Any) -> list[Any]:
        stage._init_state_dict()
        examples = [example for _, example in stage]
        stage._init_state_dict()
        return [examples, [table.to_pylist() for _, table in stage.iter_arrow()]]

    source = theirs.ArrowExamplesIterable(tables, {})
    stage = theirs.BufferShuffledExamplesIterable(source, 11, np.random.default_rng(0))
    return not starts_threads(stage) and orders(stage) == orders(Shuffle(stage, Reading()))
