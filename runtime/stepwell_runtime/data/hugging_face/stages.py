"""Stand-ins for the stages of a stream that lose something when their state is loaded.

A stream is a tree of stages, each of which keeps its place in a dict inside that of the stage above. `datasets` builds
the tree anew for each epoch and worker, and a stand-in then wraps the new stage.
"""

from __future__ import annotations

import copy
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

from datasets.iterable_dataset import _BaseExamplesIterable

from stepwell_runtime.data.hugging_face.bookmarks import Blob, pack, unpack
from stepwell_runtime.resume.generators import Generators


@dataclass
class Reading:
    """What the stages of one stream share, in one process and pass."""

    generators: Generators = field(default_factory=Generators)
    #: Why the stream's state won't lead back to its examples, if that has shown.
    obstacle: str | None = None
    #: Whether examples that were read again were not those of before.
    differs: bool = False


def without_stand_ins(state: Any) -> Any:
    """The state that the stream would have without the stand-ins."""
    if type(state) is dict:
        if state.keys() == {"upstream", "mark", "given"}:
            return without_stand_ins(state["upstream"])
        return {key: without_stand_ins(value) for key, value in state.items()}
    return [without_stand_ins(value) for value in state] if type(state) is list else state


class StandIn(_BaseExamplesIterable):  # type: ignore[misc]
    """Its state is that of what is upstream, a mark to go back to, and the number of examples given since.

    A stage that is `threaded` is run by a thread that reads ahead, and must leave the generators alone.
    """

    def __init__(self, stage: Any, reading: Reading, threaded: bool = False) -> None:
        super().__init__()
        self.ex_iterable, self._reading, self._threaded = stage, reading, threaded

    @property
    def _upstream(self) -> Any:
        return self.ex_iterable

    @property
    def is_typed(self) -> Any:
        return self.ex_iterable.is_typed

    @property
    def features(self) -> Any:
        return self.ex_iterable.features

    @property
    def num_shards(self) -> Any:
        return self.ex_iterable.num_shards

    def shuffle_data_sources(self, generator: Any) -> StandIn:
        return type(self)(self.ex_iterable.shuffle_data_sources(generator), self._reading, self._threaded)

    def shard_data_sources(self, *args: Any, **options: Any) -> StandIn:
        return type(self)(self.ex_iterable.shard_data_sources(*args, **options), self._reading, self._threaded)

    def _init_state_dict(self) -> dict[str, Any]:
        self._state_dict: dict[str, Any] = {"upstream": self._upstream._init_state_dict(), "mark": None, "given": 0}
        return self._state_dict

    def _aside(self) -> AbstractContextManager[None]:
        """For work that is done a second time."""
        return nullcontext() if self._threaded else self._reading.generators.untouched()


class _Input(StandIn):
    """What a batched `map` reads. The map takes its state before each batch, and so gets the generators too."""

    def __iter__(self) -> Iterator[Any]:
        yield from self.ex_iterable

    def state_dict(self) -> Any:
        self._state_dict["mark"] = Blob(pack(self._reading.generators.read()))
        return super().state_dict()


class BatchedMap(StandIn):
    """`datasets` makes the unfinished batch of a `map` or `filter` again, which takes the random numbers of then."""

    @classmethod
    def around(cls, stage: Any, reading: Reading) -> BatchedMap:
        stage = copy.copy(stage)
        stage.ex_iterable = _Input(stage.ex_iterable, reading)
        return cls(stage, reading)

    def __iter__(self) -> Iterator[Any]:
        state, theirs = self._state_dict, self.ex_iterable._state_dict
        examples = iter(self.ex_iterable)
        if state["given"]:
            theirs["num_examples_since_previous_state"] = 0
            with self._aside():
                self._reading.generators.write(unpack(theirs["previous_state"]["mark"].data))
                for _ in range(state["given"]):
                    self._reading.differs |= next(examples, None) is None
        before_batch = theirs["previous_state"]
        for example in examples:
            state["given"] = state["given"] + 1 if theirs["previous_state"] is before_batch else 1
            before_batch = theirs["previous_state"]
            yield example
        state["given"] = theirs["num_examples_since_previous_state"] = 0
