"""One loader, and the way back to any place in it."""

from __future__ import annotations

import copy
import logging
from collections.abc import Iterator
from time import monotonic
from typing import Any, NamedTuple

from torch.utils.data import DataLoader

from stepwell_runtime.data import workers
from stepwell_runtime.data.structure import digest, length_of
from stepwell_runtime.generators import Generators, GeneratorStates

log = logging.getLogger("stepwell")

#: Stands for the batch after the last.
END: Any = object()

_REPORT_SECONDS = 5.0


class Place(NamedTuple):
    """A place in a loader."""

    #: The generators just before `iter(loader)`, which decide the order. `None` between passes.
    opened_with: GeneratorStates | None = None
    #: The batches taken since then.
    taken: int = 0
    #: The loader's own state, if it keeps one: now, and as the last pass left it.
    state: Any = None
    resting_state: Any = None
    #: The passes that are over, in all and within the current epoch.
    passes: int = 0
    cycles: int = 0
    #: A digest of how the pass began, by which a replay can tell that it's the same pass.
    beginning: int | None = None


class Source:
    """Iterates the user's own loader object, again and again."""

    def __init__(self, loader: Any, generators: Generators) -> None:
        self.loader = loader
        self.length = length_of(loader)
        self.cycles = 0
        self._generators = generators
        self._stateful = hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")
        #: An iterator has one pass only, which runs on across epochs.
        self._single_pass = isinstance(loader, Iterator)
        self._iterator: Iterator[Any] | None = None
        self._opened_with: GeneratorStates | None = None
        self._taken = 0
        self._resting_state: Any = None
        self._passes = 0
        self._epoch = 0
        self._beginning: int | None = None

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch
        for each in [self.loader, *workers.samplers_of(self.loader)]:
            if callable(getattr(each, "set_epoch", None)):
                each.set_epoch(epoch)

    def take(self) -> Any:
        """The next batch, or `END`. The call after the end of a pass begins another."""
        iterator = self._open() if self._iterator is None else self._iterator
        batch = next(iterator, END) if self._taken else self._take_first(iterator, load=True)
        if batch is END:
            self.cycles += 1
            self.end_pass()
            return END
        self._taken += 1
        if self._taken == self.length and not self._single_pass:
            # A `for` loop asks once more, and samplers and generators do their last work then.
            next(iterator, None)
            self.cycles += 1
            self.end_pass()
        return batch

    def end_pass(self) -> None:
        if self._iterator is not None and not self._single_pass:
            self._passes += 1
            self._resting_state = self._own_state()
            self.drop_pass()

    def drop_pass(self) -> None:
        if not self._single_pass:
            workers.end_iterator(self.loader, self._iterator)
            self._iterator, self._opened_with, self._taken = None, None, 0

    def place(self, with_state: bool) -> tuple[Any, ...]:
        """The fields of a `Place`. A plain tuple is quicker to make, and can be saved."""
        state = self._own_state() if with_state and self._stateful and self._iterator is not None else None
        return self._opened_with, self._taken, state, self._resting_state, self._passes, self.cycles, self._beginning

    def seek(self, place: Place, within_pass: bool) -> bool:
        """Goes to `place`, or else to the start of the next pass, by the cheapest exact way. Moves the generators.

        Returns false if the loader turns out not to repeat itself.
        """
        self._beginning = place.beginning
        self.drop_pass()
        self._passes, self.cycles, self._resting_state = place.passes, place.cycles, place.resting_state
        if place.opened_with is None or not (within_pass or self._single_pass):
            self._rest()
        elif place.state is not None and ((place.passes and self._reuses_workers) or not self._random_in_workers()):
            self.loader.load_state_dict(copy.deepcopy(place.state))
            self._iterator, self._opened_with, self._taken = iter(self.loader), place.opened_with, place.taken
        else:
            self._rest()
            if self._iterator is None:
                self._generators.write(place.opened_with)
                self._open()
            self._pass_over(place.taken)
        return place.beginning in (None, self._beginning)

    def obstacle(self, place: Place) -> str | None:
        """Why the batches from `place` on can't be the same as before, if so."""
        if self._reuses_workers and place.passes and self._random_in_workers():
            return (
                "the loader's persistent workers draw random numbers, and their generators can't be saved "
                "(wrap the loader in stepwell.data.SeededLoader, or set persistent_workers=False)"
            )
        return None

    @property
    def _reuses_workers(self) -> bool:
        return workers.is_persistent(self.loader)

    def _random_in_workers(self) -> bool:
        return workers.draws_in_workers(self.loader)

    def _own_state(self) -> Any:
        # A loader may well hand out the dict that it goes on changing.
        return copy.deepcopy(self.loader.state_dict()) if self._stateful else None

    def _rest(self) -> None:
        """Leaves the loader as the passes before this one did."""
        if self._resting_state is not None:
            self.loader.load_state_dict(copy.deepcopy(self._resting_state))
            self.set_epoch(self._epoch)
        # torchdata keeps a loaded state for the next `iter`, and persistent workers draw a seed only on their first.
        holds_state = self._resting_state is not None and isinstance(self.loader, DataLoader)
        if holds_state or (self._passes and self._reuses_workers and self.loader._iterator is None):
            workers.end_iterator(self.loader, iter(self.loader))

    def _open(self) -> Iterator[Any]:
        self._opened_with = self._generators.read()
        iterator: Iterator[Any] = iter(self.loader)
        self._iterator = iterator
        return iterator

    def _take_first(self, iterator: Iterator[Any], load: bool) -> Any:
        indices = workers.peek_indices(iterator)
        batch = next(iterator if load or indices is None else workers.indices_of(iterator) or iterator, END)
        self._beginning = digest(batch if indices is None else indices)
        return batch

    def _pass_over(self, count: int) -> None:
        assert self._iterator is not None
        if count and not self._taken:
            self._taken += self._take_first(self._iterator, load=False) is not END
        indices = workers.indices_of(self._iterator)
        skipped: Any = self._iterator if indices is None else indices
        report_at = monotonic() + _REPORT_SECONDS
        while self._taken < count and next(skipped, END) is not END:
            self._taken += 1
            if monotonic() > report_at:
                report_at = monotonic() + _REPORT_SECONDS
                log.info(
                    "Replaying the loader to its saved place: batch %d of %d. stepwell.data.SeededLoader avoids this.",
                    self._taken,
                    count,
                )
