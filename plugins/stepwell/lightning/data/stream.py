"""A stream without a `state_dict`. The only way back into it is to make the same calls with the same random numbers."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any

from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from stepwell.lightning.data.source import Source
from stepwell_runtime.api import END, Generators, LoaderPosition, digest, is_stateful, same_state

log = logging.getLogger("stepwell")

#: Each takes up to 5 kB of a checkpoint.
_MOST_STATES = 2000
_LEVELS, _ELEMENTS, _OBJECTS = 10, 32, 2000
#: Data may refer to objects of these, such as modules, functions and the trainer, and doesn't own them.
_FOREIGN = ("builtins", "logging", "stepwell", "lightning.", "pytorch_lightning.")

#: The number of calls in a pass, of which `iter` is the first, and the generators to set before some of them.
_Pass = tuple[int, dict[int, Any]]


def source_for(loader: Any, generators: Generators, stage: str) -> Source:
    if isinstance(loader, DataLoader):  # Workers have copies of the stream, and generators of their own.
        is_stream = isinstance(loader.dataset, IterableDataset) and not loader.num_workers
    else:
        is_stream = not isinstance(loader, Sequence)
    return (Stream if is_stream and not is_stateful(loader) else Source)(loader, generators, stage)


class Stream(Source):
    """Notes the state of a generator whenever the stream draws from one that somebody else has moved.

    Its passes may be slices of one endless iterator. Those that are over then have to be read again too.
    """

    def __init__(self, loader: Any, generators: Generators, stage: str) -> None:
        super().__init__(loader, generators, stage)
        #: Whether a pass goes on where the last one ended. Until the second shows it, the iterators that it holds.
        self._runs_on: bool | None = None
        self._iterators: list[Any] = []
        #: Positions share these, so they are never edited in place.
        self._earlier: tuple[_Pass, ...] = ()
        self._calls, self._states = 0, dict[int, Any]()
        #: Past the most states only the last batch's are kept, and its digest tells whether the others were needed.
        self._noted, self._spare, self._digest = 0, -1, 0
        self._left: dict[str, Any] = {}
        self._to_set: dict[int, Any] = {}

    def _call(self, work: Callable[[], Any]) -> Any:
        if self._calls in self._to_set:
            self._generators.write(self._to_set[self._calls])
        before, result, after = self._generators.read(), work(), self._generators.read()
        drawn = [name for name in before if not _same(before[name], after[name])]
        moved = {name: before[name] for name in drawn if not _same(before[name], self._left.get(name))}
        self._left.update({name: after[name] for name in drawn})
        self._noted += len(moved)
        gave_batch = result is not None and result[0] is not END
        if gave_batch and (self._noted > _MOST_STATES or self._calls in self._to_set):
            self._digest = digest(result[0])
        if gave_batch and self._noted > _MOST_STATES:
            self._states = {**self._states, self._calls: before}
            self._states.pop(self._spare, None)
            self._spare = self._calls
        elif moved:
            self._states = {**self._states, self._calls: moved}
        self._calls += 1
        return result

    def _open(self) -> None:
        if self._runs_on is False:
            self._earlier, self._left, self._noted = (), {}, 0
        elif self._calls:
            self._earlier = (*self._earlier, (self._calls, self._states))
        if self._iterators:
            self._iterators = _iterators_in(self.loader)
        self._calls, self._states, self._spare = 0, {}, -1
        self._call(super()._open)

    def _next(self, source: Any = None) -> Any:
        fetched = self._call(partial(super()._next, source))
        if self._runs_on is None and self._calls == 2:
            were, self._iterators = self._iterators, _iterators_in(self.loader)
            if were or not self._iterators:
                self._runs_on, self._iterators = not set(map(id, were)).isdisjoint(map(id, self._iterators)), []
        return fetched

    def position(self, with_state: bool) -> tuple[Any, ...]:
        *fields, notes = super().position(with_state)
        earlier = None if self._runs_on is False else self._earlier
        doubt = self._digest if self._noted > _MOST_STATES else None
        return *fields, {**notes, "calls": (earlier, (self._calls, self._states), doubt)}

    def seek(self, position: LoaderPosition, within_pass: bool) -> str | None:
        earlier, last, doubt = (position.notes or {})["calls"]
        enters_pass, reason = position.opened_with is not None and (within_pass or self.single_pass), None
        over = [] if earlier is None else [*earlier, *([last] if last[0] and not enters_pass else [])]
        name = type(self.loader).__name__
        if self._runs_on and not self._stays and (len(earlier or ()), last[0]) != (len(self._earlier), self._calls):
            return f"the {name} takes its batches from an iterator that can't go back (give it a state_dict)"
        if over and not self._calls:
            log.info("Reading the %s from its start, since each of its passes may follow on from the last.", name)
            for each in over:
                self._read_again(*each)
            if not enters_pass and self._beginning != position.beginning:
                reason = f"the {name} didn't give the batch that it gave before (give it a state_dict)"
        if self._opened_early:
            self._generators.write(self._left)
        self._to_set = last[1]
        try:
            reason = super().seek(position, within_pass) or reason
        finally:
            self._to_set = {}
        if doubt is not None and (over or (enters_pass and position.taken)) and self._digest != doubt:
            return f"the {name} keeps samples that it drew with a generator that training uses too (give it its own)"
        return reason

    def obstacle(self, position: LoaderPosition) -> str | None:
        return super().obstacle(position) if (position.notes or {})["calls"][0] is None else None

    def _read_again(self, calls: int, states: dict[int, Any]) -> None:
        self._to_set = states
        self._open()
        for _ in range(calls - 1):
            self.take()
        self.drop_pass()


def _same(first: Any, second: Any) -> bool:
    return first is second or (second is not None and same_state(first, second))


def _iterators_in(loader: Any) -> list[Any]:
    """Those that attributes lead to. A `DataLoader`'s own starts again with each pass."""
    seen, level = {id(loader): loader}, [loader]
    for _ in range(_LEVELS):
        inner = (each for owner in level for each in _contents(owner) if id(each) not in seen)
        found = {id(each): each for each in islice(inner, _OBJECTS)}
        seen.update(found)
        level = list(found.values())
    return [each for each in seen.values() if isinstance(each, Iterator) and each is not loader]


def _contents(owner: Any) -> list[Any]:
    if isinstance(owner, list | tuple | dict):
        return list(islice(owner.values() if isinstance(owner, dict) else owner, _ELEMENTS))
    if isinstance(owner, DataLoader):
        return [owner.dataset]
    foreign = isinstance(owner, type | nn.Module) or type(owner).__module__.startswith(_FOREIGN)
    return [] if foreign else list(getattr(owner, "__dict__", {}).values())
