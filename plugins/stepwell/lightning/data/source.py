"""One loader as Lightning's fetcher sees it, with the way back to any place in it."""

from __future__ import annotations

from collections.abc import Iterator
from types import FunctionType
from typing import Any

from stepwell.lightning.data.samplers import SamplerAttributes
from stepwell_runtime.api import END, Failure, Generators, LoaderPosition, ResumableLoader


class Source(ResumableLoader):
    """Asks of the loader just what Lightning would, and when it would: nothing past its length, and no `set_epoch`."""

    _tracks_streams = False

    def __init__(self, loader: Any, generators: Generators, stage: str) -> None:
        with generators.untouched():
            super().__init__(loader, generators, stage)
        # Many a loader is its own iterator, and starts again in `__iter__`.
        start = getattr(type(loader), "__iter__", None)
        self.single_pass &= not isinstance(start, FunctionType) or start is Iterator.__iter__
        self._stream = None
        self.repeatable = stage == "train"
        #: While a position waits to be sought, Lightning's calls don't reach the loader.
        self.dormant = False
        #: Those of the last batch that was taken.
        self.indices: Any = None
        #: During a fetch: gives the batch for one that has raised, or raises.
        self.instead_of: Any = None
        self._seeking: LoaderPosition | None = None
        self._opened_early = False
        self._samplers = SamplerAttributes(loader if stage == "train" and not self._stateful else None)
        self._samplers_at_opening: list[dict[str, Any]] = []

    def __iter__(self) -> Source:
        if not self.dormant:
            self.end_pass()
            if self._iterator is None:
                self._open()
        return self

    def __next__(self) -> Any:
        if self.dormant:
            return None
        batch, self.indices = self.take()
        if type(batch) is Failure:
            if self.instead_of is None:
                raise batch.error
            return self.instead_of(batch)
        if batch is END:
            raise StopIteration
        return batch

    def __len__(self) -> int:
        return len(self.loader)

    @property
    def sampler(self) -> Any:
        return self.loader.sampler

    @property
    def batch_sampler(self) -> Any:
        return self.loader.batch_sampler

    def set_epoch(self, epoch: int) -> None:
        pass

    def position(self, with_state: bool) -> tuple[Any, ...]:
        *fields, notes = super().position(with_state)
        samplers = self._samplers.changed() if self._iterator is None else self._samplers_at_opening
        return *fields, {**notes, "samplers": samplers}

    def restore_samplers(self, place: LoaderPosition) -> None:
        if not self._opened_early:
            self._samplers.put_back((place.notes or {})["samplers"])

    def seek(self, place: LoaderPosition, within_pass: bool) -> str | None:
        self._seeking = place
        try:
            return super().seek(place, within_pass)
        finally:
            self._seeking, self._opened_early = None, False

    def open_early(self, place: LoaderPosition) -> None:
        """Ahead of `seek`. Lightning opens the first pass before the start hooks, which may then change the data."""
        if place.passes or place.opened_with is None or self._stateful or self._iterator is not None:
            return
        self._seeking = place
        try:
            with self._generators.untouched():
                self._generators.write(place.opened_with)
                self._open()
                self._pass_over(min(place.taken, self.length is None))
        finally:
            self._seeking, self._opened_early = None, True

    def drop_pass(self) -> None:
        if not (self._opened_early and self._seeking is not None):
            super().drop_pass()

    def _open(self) -> None:
        self._samplers_at_opening = self._samplers.changed()
        if self._seeking is not None:
            super()._open()
            return
        # A state that Lightning has loaded from a checkpoint of its own stays in force.
        self._opened_with = self._generators.read()
        self._iterator, self._state = self._recorder.open(self.loader), None
        self._notes = {"samples": self._samples()}

    def _take_first(self, load: bool) -> Any:
        """A sampler shuffles only now, and hooks may have drawn since the loader was opened."""
        if self._seeking is not None:
            self._generators.write((self._seeking.notes or {}).get("first_with", {}))
        self._notes = {**self._notes, "first_with": self._generators.read()}
        return super()._take_first(load)

    def _read_past_length(self) -> None:
        pass
