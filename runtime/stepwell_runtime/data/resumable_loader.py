"""One loader, and the way back to any place in it."""

from __future__ import annotations

import copy
import logging
from collections import deque
from collections.abc import Iterator, Sequence
from functools import cached_property
from time import monotonic
from typing import Any

from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader

from stepwell_runtime.data import hidden_state, lengths, workers
from stepwell_runtime.data.digests import digest, first_digest
from stepwell_runtime.data.own_generators import own_generators
from stepwell_runtime.data.position import LoaderPosition
from stepwell_runtime.data.structure import is_stateful, length_of
from stepwell_runtime.resume.generators import Generators, GeneratorStates

log = logging.getLogger("stepwell")

#: Stands for the batch after the last.
END: Any = object()

_REPORT_SECONDS = 5.0


class ResumableLoader:
    """Iterates the user's own loader object, again and again."""

    def __init__(self, loader: Any, generators: Generators, stage: str) -> None:
        self.loader = loader
        self.length = length_of(loader)
        self.cycles = 0
        #: An iterator has one pass only, which runs on across epochs.
        self.single_pass = isinstance(loader, Iterator)
        #: Whether batches past the length are of any use, and whether places are being noted.
        self.may_overrun = self.watched = False
        self._generators, self._stage = generators, stage
        self._stateful = is_stateful(loader)
        self._checks_state = self._stateful and not getattr(loader, "state_is_complete", False)
        self._stream = workers.stream_with_epochs(loader) if stage == "train" else None
        self._iterator: Iterator[Any] | None = None
        self._opened_with: GeneratorStates | None = None
        self._taken = self._passes = self._epoch = 0
        self._state: Any = None
        self._resting_state: Any = None
        self._beginning: int | None = None
        self._first_digest: int | None = None
        self._last: tuple[Any, GeneratorStates, int] | None = None
        #: As the pass began: its "length", its number of "samples", and the loader's "state". The generators with
        #: which it "overran" its length. Between passes, digests of the samplers' "attributes". Never edited in place.
        self._notes: dict[str, Any] = {}
        #: Batches that have been read and not yet taken, and those that an iterator may have to give again.
        self._waiting: deque[Any] = deque()
        self._recent: deque[Any] = deque(maxlen=2)
        self._endless = False

    def measure(self) -> None:
        """Reads the length again. That of an iterator may count down, and stays as it was."""
        if lengths.is_length_sure(self.loader):
            self.length = length_of(self.loader)
        elif self.length is not None and not self.single_pass:
            with self._generators.untouched():  # A sampler may shuffle in order to count.
                self.length = length_of(self.loader)

    def set_stream_epoch(self, epoch: int) -> None:
        if self._stream is not None:
            self._stream.set_epoch(epoch)

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch
        for each in [self.loader, *workers.samplers_of(self.loader)]:
            if each is not self._stream and callable(getattr(each, "set_epoch", None)):
                each.set_epoch(epoch)

    def is_through(self, pulled: int) -> bool:
        """Whether a loader with a length has nothing more for this epoch, after `pulled` batches of it."""
        if self.cycles or self.length is None or pulled < self.length:
            return self.cycles > 0
        # An iterator's pass, or one that began in mid-epoch, doesn't end with the epoch, so the count has to do.
        return "overran" not in self._notes

    def take(self) -> Any:
        """The next batch, or `END`. The call after the end of a pass begins another."""
        if self._waiting:
            return self._take_waiting()
        iterator = self._open() if self._iterator is None else self._iterator
        before = (self._state, self._generators.read()) if self._checks_state and self.watched else None
        batch = next(iterator, END) if self._taken else self._take_first(iterator, load=True)
        if batch is END:
            self._run_out()
            return END
        self._taken += 1
        self._last = before and (*before, digest(batch))
        if self.single_pass:
            self._recent.append(batch)
            if self._taken == self.length and self.may_overrun and self._stage in ("test", "predict"):
                self._read_past_length(iterator)
        elif self.length is not None and self._taken >= self.length:
            self._read_past_length(iterator)
        return batch

    def end_pass(self) -> None:
        if self._iterator is not None and not self.single_pass:
            self._passes += 1
            self._resting_state = self._own_state()
            self.drop_pass()
            self._notes = {"attributes": hidden_state.attributes_of(self.loader)}

    def drop_pass(self) -> None:
        if not self.single_pass:
            workers.end_iterator(self.loader, self._iterator)
            self._iterator, self._opened_with, self._taken, self._last, self._state = None, None, 0, None, None
            self._waiting.clear()

    def place(self, with_state: bool) -> tuple[Any, ...]:
        """The fields of a `LoaderPosition`. A plain tuple is quicker to make, and can be saved."""
        state = None
        if with_state and self._stateful and self._iterator is not None and not self._waiting:
            state = self._state = self._own_state()
        return (
            self._opened_with,
            self._taken,
            state,
            self._resting_state,
            self._passes,
            self.cycles,
            self._beginning,
            self._last,
            self._notes,
        )

    def seek(self, place: LoaderPosition, within_pass: bool) -> str | None:
        """Goes to `place`, or else to the start of the next pass, by the cheapest exact way. Moves the generators.

        Returns the reason if the loader turns out not to repeat itself.
        """
        self.drop_pass()
        self._beginning, notes, name = place.beginning, place.notes or {}, type(self.loader).__name__
        self._passes, self.cycles, self._resting_state = place.passes, place.cycles, place.resting_state
        if place.opened_with is None or not (within_pass or self.single_pass):
            self._rest(new_epoch=not (within_pass and place.cycles))
            self._notes = notes if place.opened_with is None else {}
            return None
        samples = self._samples()
        if place.state is not None and ((place.passes and self._reuses_workers) or not self._draws):
            same = self._load(place)
            reason = f"the {name}'s state_dict doesn't lead back to its batches (add to it what it lacks, such as a "
            reason += "shuffle buffer)"
        else:
            same = self._replay(place)
            reason = f"the {name} didn't give the batch that it gave before, so its order rests on something unsaved "
            reason += "(give the loader state_dict and load_state_dict)"
        if notes.get("samples", samples) != samples:
            return (
                f"this pass over the {self._stage} data began with {notes['samples']} samples, and there are now "
                f"{samples} (change the data in on_train_epoch_end, and keep it in a state_dict)"
            )
        return None if same else reason

    def obstacle(self, place: LoaderPosition) -> str | None:
        """Why the batches from `place` on can't be the same as before, if so."""
        if not place.passes:
            return None
        if self._reuses_workers and self._draws:
            return (
                "the loader's persistent workers draw random numbers, and their generators can't be saved "
                "(wrap the loader in stepwell.data.SeededLoader, or set persistent_workers=False)"
            )
        inner = workers.unwrapped(self.loader)
        if inner is not self.loader and workers.is_persistent(inner) and workers.draws_in_workers(inner, own=True):
            return (
                "the dataset draws from a generator of its own in persistent workers, where it can't be saved "
                "(draw from the global generators, or set persistent_workers=False)"
            )
        if place.opened_with is None:
            culprit = hidden_state.unrepeatable(self.loader, (place.notes or {}).get("attributes"), self._generators)
            if culprit is not None:
                return (
                    f"the order of the {type(culprit).__name__} rests on something unsaved (let it depend only on "
                    "set_epoch, or on a generator that is one of its attributes)"
                )
        return None

    # Reading.

    def _open(self) -> Iterator[Any]:
        if self.cycles:
            self.measure()
        if self._renews_workers:
            workers.shut_down(self.loader)
        workers.forget_loaded_state(self.loader)
        self._opened_with = self._generators.read()
        iterator: Iterator[Any] = iter(self.loader)
        self._iterator = iterator
        self._state = self._own_state() if self._checks_state and self.watched else None
        self._notes = {"length": self.length, "samples": self._samples(), "state": self._state}
        return iterator

    def _take_first(self, iterator: Iterator[Any], load: bool) -> Any:
        indices = workers.peek_indices(iterator)
        batch = next(iterator if load or indices is None else workers.indices_of(iterator) or iterator, END)
        self._beginning = digest(batch if indices is None else indices)
        self._first_digest = None if load else first_digest(batch if indices is None else indices)
        return batch

    def _take_waiting(self) -> Any:
        batch = self._waiting.popleft()
        self._taken += 1
        if self.single_pass:
            self._recent.append(batch)
        if not self._waiting and "overran" in self._notes:
            self._run_out()
        return batch

    def _run_out(self) -> None:
        self.cycles += 1
        self.end_pass()

    def _read_past_length(self, iterator: Iterator[Any]) -> None:
        """Ends the pass, unless the loader has some more batches and then ends by itself."""
        generators = self._generators.read()
        workers.hush_length_warning(iterator)
        # A `for` loop asks once more, and samplers and generators do their last work then.
        extra = next(iterator, END)
        if extra is END or self._endless or not self.may_overrun:
            self._run_out()
            return
        state, after_extra = self._own_state(), self._generators.read()
        most, least = lengths.OVERRUN[self._stage], getattr(self.loader, "num_workers", 0)
        batches, ended = lengths.read_on(iterator, extra, most, least)
        if ended or self.single_pass:
            self._waiting.extend(batches)
        if ended:
            self._notes = {**self._notes, "overran": generators}
            return
        log.warning(
            "The %s loader has a length of %d, and hasn't ended %d batches later. It is taken to be endless, and its "
            "passes end at that length. If it does end, correct its __len__ or remove it.",
            *(self._stage, self.length, len(batches)),
        )
        self._endless = True
        self._run_out()
        if state is not None and not self.single_pass:
            self._resting_state = state
            self._rest(new_epoch=False)
        self._generators.write(after_extra)

    # Going back.

    def _rest(self, new_epoch: bool) -> None:
        """Leaves the loader as the passes before this one did."""
        epoch = getattr(self._stream, "epoch", None)  # A hook may have chosen another than ours.
        if self._resting_state is not None:
            self.loader.load_state_dict(copy.deepcopy(self._resting_state))
            if hasattr(self.loader, "abandon_pass"):
                self.loader.abandon_pass()
            if new_epoch:
                self.set_epoch(self._epoch)
        # torchdata keeps a loaded state for the next `iter`, and persistent workers draw a seed only on their first.
        holds_state = self._resting_state is not None and isinstance(self.loader, DataLoader)
        if holds_state or (self._passes and self._reuses_workers and self.loader._iterator is None):
            workers.end_iterator(self.loader, iter(self.loader))
        if self._resting_state is not None and new_epoch:
            self.set_stream_epoch(epoch if isinstance(epoch, int) else self._epoch)

    def _replay(self, place: LoaderPosition) -> bool:
        """Reads the pass again up to `place`, and says whether it began as before."""
        notes = place.notes or {}
        self._rest(new_epoch=not place.cycles)
        if self._iterator is None:
            self._generators.write(place.opened_with or {})
            self._open()
            self.length = notes.get("length", self.length)
            self._notes = {**self._notes, "length": self.length}
        while self._taken > place.taken and self._recent:  # An iterator that was read ahead when the last run ended.
            self._waiting.appendleft(self._recent.pop())
            self._taken -= 1
        if "overran" in notes and self._taken < notes["length"]:
            assert self._iterator is not None
            self._pass_over(notes["length"])
            self._generators.write(notes["overran"])
            self._read_past_length(self._iterator)
            while self._waiting and self._taken < place.taken:
                self._take_waiting()
        else:
            self._pass_over(place.taken)
        return place.beginning in (None, self._beginning, self._first_digest)

    def _load(self, place: LoaderPosition) -> bool:
        """Goes to `place` by the loader's own state, which is tried on the last batch, since it may lack something."""
        self._last, self._notes = place.last, place.notes or {}
        self.length = self._notes.get("length", self.length)
        if place.last is None or place.last[0] is None or (place.passes and self._reuses_workers and self._draws):
            self._open_at(place, place.state, place.taken)
            return True
        self._open_at(place, place.last[0], place.taken - 1)
        if self._repeats(place.last):
            return True
        # If the state has moved as it did before, the batch may have been made from the model as it was then.
        innocent = _digests(self._own_state()) == _digests(place.state) and not own_generators(self.loader)
        if self._notes.get("state") is not None and place.taken > 1:
            self._open_at(place, self._notes["state"], 0)
            self._pass_over(1)
            if self._beginning == place.beginning:
                self._pass_over(place.taken - 1)
                if self._repeats(place.last):
                    return True
                innocent = False
        self._open_at(place, place.state, place.taken)
        self._beginning = place.beginning
        return innocent

    def _open_at(self, place: LoaderPosition, state: Any, taken: int) -> None:
        workers.end_iterator(self.loader, self._iterator)
        self._generators.write(place.opened_with or {})  # For a sampler that the state doesn't cover.
        self.loader.load_state_dict(copy.deepcopy(state))
        self._iterator, self._opened_with, self._taken = iter(self.loader), place.opened_with, taken

    def _repeats(self, last: tuple[Any, GeneratorStates, int]) -> bool:
        assert self._iterator is not None
        self._generators.write(last[1])
        self._taken += 1
        return digest(next(self._iterator, END)) == last[2]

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

    # About the loader.

    @property
    def _renews_workers(self) -> bool:
        """Persistent workers have copies of the stream, which would never hear of a new epoch."""
        return self._stream is not None and workers.is_persistent(self.loader) and not workers.is_shared(self._stream)

    @property
    def _reuses_workers(self) -> bool:
        return workers.is_persistent(self.loader) and not self._renews_workers

    @cached_property
    def _draws(self) -> bool:
        return workers.draws_in_workers(self.loader)

    def _samples(self) -> int | None:
        if isinstance(self.loader, Sequence):
            return len(self.loader)
        inner = workers.unwrapped(self.loader)
        return length_of(inner.dataset) if isinstance(inner, DataLoader) else None

    def _own_state(self) -> Any:
        # A loader may well hand out the dict that it goes on changing.
        return copy.deepcopy(self.loader.state_dict()) if self._stateful else None


def _digests(state: Any) -> list[int]:
    return [digest(leaf) for leaf in tree_leaves(state)]
