"""One loader, and the way back to any place in it."""

from __future__ import annotations

import copy
import logging
import warnings
from collections import deque
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import chain, takewhile
from time import monotonic
from typing import Any

from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader

from stepwell_runtime.data import hidden_state, lengths, workers
from stepwell_runtime.data.digests import digest, first_digest
from stepwell_runtime.data.indices import IndexRecorder, LazyIndices
from stepwell_runtime.data.initial_state import InitialState
from stepwell_runtime.data.own_generators import own_generators
from stepwell_runtime.data.position import LoaderPosition
from stepwell_runtime.data.structure import is_stateful, length_of
from stepwell_runtime.resume.generators import Generators, GeneratorStates

log = logging.getLogger("stepwell")

#: Stands for the batch after the last.
END: Any = object()

#: A batch, a `Failure` or `END`, and its indices.
Fetched = tuple[Any, LazyIndices]

_REPORT_SECONDS = 5.0


class Failure:
    """Stands for a batch whose loading raised. It keeps its turn in the pass, and its error is raised at that turn."""

    def __init__(self, error: Exception) -> None:
        self.error = error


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
        self._recorder = IndexRecorder(loader)
        self._iterator: Iterator[Any] | None = None
        self._opened_with: GeneratorStates | None = None
        self._taken = self._passes = self._epoch = 0
        self._state: Any = None
        self._resting_state: Any = None
        self._beginning: int | None = None
        self._first_digest: int | None = None
        self._last: tuple[Any, GeneratorStates, int] | None = None
        #: As the pass began: its "length", its number of "samples", and the loader's "state". The generators with
        #: which it "overran" its length, and the numbers of the batches that "failed". Between passes, digests of the
        #: samplers' "attributes". Never edited in place.
        self._notes: dict[str, Any] = {}
        #: Batches that have been read and not yet taken, and those that an iterator may have to give again.
        self._waiting: deque[Fetched] = deque()
        self._recent: deque[Fetched] = deque(maxlen=2)
        self._endless = self._has_died = False
        #: What the loader was like before its first pass, once it has been used.
        self._initial: InitialState | None = None
        #: Whether a rewind has found it where it has to be, so that its iterator and its workers can stay.
        self._stays = False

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

    def take(self) -> Fetched:
        """The next batch. The call after the end of a pass begins another."""
        if self._waiting:
            return self._take_waiting()
        if self._has_died:
            self._warn_of_death()
        if self._iterator is None:
            self._open()
        before = (self._state, self._generators.read()) if self._checks_state and self.watched else None
        fetched = self._next() if self._taken else self._take_first(load=True)
        batch = fetched[0]
        if batch is END:
            self._run_out()
            return fetched
        if type(batch) is Failure:
            self._notes = {**self._notes, "failed": [*self._notes.get("failed", ()), self._taken]}
            self._has_died = workers.dies_of_errors(self._iterator)
        self._taken += 1
        self._last = before and (*before, digest(batch))
        if self.single_pass:
            self._recent.append(fetched)
            if self._taken == self.length and self.may_overrun and self._stage in ("test", "predict"):
                self._read_past_length()
        elif self.length is not None and self._taken >= self.length:
            self._read_past_length()
        return fetched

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
            self._recorder.close()
            self._has_died = False

    def shut_down(self) -> None:
        self._stays = False
        self.drop_pass()
        workers.shut_down(self.loader)

    def prepare_rewind(self, place: LoaderPosition) -> None:
        self._stays = self._is_at(place)
        if not self._stays:
            self.shut_down()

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
        stays, self._stays = self._stays, False
        if stays and within_pass and self._iterator is not None and self._is_at(place):
            self.cycles = place.cycles
            return None
        self.drop_pass()
        self._beginning, notes, name = place.beginning, place.notes or {}, type(self.loader).__name__
        self._passes, self.cycles, self._resting_state = place.passes, place.cycles, place.resting_state
        if self.single_pass and self._stateful and place.state is None and self._taken > place.taken:
            self._iterator, self._opened_with, self._taken = None, None, 0
            self._recent.clear()
        if self.single_pass and self._taken - len(self._recent) > place.taken and place.state is None:
            return f"the {name} can be read only once (give an iterable that starts again each time)"
        if not (self.single_pass and self._taken) and (
            place.opened_with is None or not (within_pass or self.single_pass)
        ):
            self._rest(new_epoch=not (within_pass and place.cycles))
            self._notes = notes if place.opened_with is None else {}
            return None
        samples = self._samples()
        if self._can_load(place):
            same = self._load(place)
            reason = f"the {name}'s state_dict doesn't lead back to its batches (add to it what it lacks, such as a "
            reason += "shuffle buffer)"
        else:
            same = self._replay(place)
            reason = f"the {name} didn't give the batch that it gave before, so its order rests on something unsaved "
            reason += "(give the loader state_dict and load_state_dict)"
            failed = notes.get("failed", [])
            if self._notes.get("failed", []) != failed and (self._draws or not self._recorder.has_indices):
                same, reason = False, f"other batches of the {name} have raised than before (repair its data)"
            self._notes = {**self._notes, "failed": failed}
        if notes.get("samples", samples) != samples:
            return (
                f"this pass over the {self._stage} data began with {notes['samples']} samples, and there are now "
                f"{samples} (change the data in on_train_epoch_end, and keep it in a state_dict)"
            )
        return None if same else reason

    def obstacle(self, place: LoaderPosition) -> str | None:
        """Why the batches from `place` on can't be the same as before, if so."""
        if self._stays or not (place.passes or self._initial):
            return None
        if place.passes and self._reuses_workers and self._draws:
            return (
                "the loader's persistent workers draw random numbers, and their generators can't be saved "
                "(wrap the loader in stepwell.data.SeededLoader, or set persistent_workers=False)"
            )
        inner = workers.unwrapped(self.loader)
        if (
            place.passes
            and inner is not self.loader
            and workers.is_persistent(inner)
            and workers.draws_in_workers(inner, own=True)
        ):
            return (
                "the dataset draws from a generator of its own in persistent workers, where it can't be saved "
                "(draw from the global generators, or set persistent_workers=False)"
            )
        if place.opened_with is None:
            saved = (
                (place.notes or {}).get("attributes") if place.passes else self._initial and self._initial.attributes
            )
            culprit = hidden_state.unrepeatable(self.loader, saved, self._generators)
            if culprit is not None:
                return (
                    f"the order of the {type(culprit).__name__} rests on something unsaved (let it depend only on "
                    "set_epoch, or on a generator that is one of its attributes)"
                )
        return None

    # Reading.

    def _open(self) -> None:
        self._initial = self._initial or InitialState(self.loader)
        if self.cycles:
            self.measure()
        if self._renews_workers:
            workers.shut_down(self.loader)
        workers.forget_loaded_state(self.loader)
        self._opened_with = self._generators.read()
        self._iterator = self._recorder.open(self.loader)
        self._state = self._own_state() if self._checks_state and self.watched else None
        self._notes = {"length": self.length, "samples": self._samples(), "state": self._state}

    def _next(self, source: Any = None) -> Fetched:
        try:
            batch = next(self._iterator if source is None else source, END)  # type: ignore[arg-type]
        except Exception as error:
            if not workers.is_about_the_batch(error):
                raise
            batch = Failure(error)
        return batch, self._recorder.pop() if self._recorder.has_indices else None

    def _take_first(self, load: bool) -> Fetched:
        indices = workers.peek_indices(self._iterator)
        with self._recorder.listening():  # A subclass's `__iter__` may be a generator, which begins only now.
            fetched = self._next(None if load else workers.indices_of(self._iterator))
        self._beginning = digest(fetched[0] if indices is None else indices)
        self._first_digest = None if load else first_digest(fetched[0] if indices is None else indices)
        return fetched

    def _take_waiting(self) -> Fetched:
        fetched = self._waiting.popleft()
        self._taken += 1
        if self.single_pass:
            self._recent.append(fetched)
        if not self._waiting and "overran" in self._notes:
            self._run_out()
        return fetched

    def _warn_of_death(self) -> None:
        self._has_died = False
        warnings.warn(
            f"The {self._stage} data comes from a generator, which can't go on after it has raised, so the rest of "
            "what it had for this pass is lost. Catch the error inside it, or give an iterator with __next__.",
            stacklevel=1,
        )

    def _run_out(self) -> None:
        self.cycles += 1
        self.end_pass()

    def _read_past_length(self) -> None:
        """Ends the pass, unless the loader has some more batches and then ends by itself."""
        generators = self._generators.read()
        workers.hush_length_warning(self._iterator)
        # A `for` loop asks once more, and samplers and generators do their last work then.
        extra = self._next()
        if extra[0] is END or self._endless or not self.may_overrun:
            self._run_out()
            return
        state, after_extra = self._own_state(), self._generators.read()
        most, least = lengths.OVERRUN[self._stage], getattr(self.loader, "num_workers", 0)
        rest = takewhile(lambda fetched: fetched[0] is not END, iter(self._next, None))
        batches, ended = lengths.read_on(chain([extra], rest), most, least)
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
        if self._resting_state is None and not self._passes and self._iterator is None and self._initial is not None:
            if self._initial.restore():
                self.set_epoch(self._epoch)
                self.set_stream_epoch(epoch if isinstance(epoch, int) else self._epoch)
        elif self._resting_state is not None:
            self._initial = self._initial or InitialState(self.loader)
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
            self._pass_over(notes["length"])
            self._generators.write(notes["overran"])
            self._read_past_length()
            while self._waiting and self._taken < place.taken:
                self._take_waiting()
        else:
            self._pass_over(place.taken)
        return place.beginning in (None, self._beginning, self._first_digest)

    def _can_load(self, place: LoaderPosition) -> bool:
        failed = (place.notes or {}).get("failed")
        # torchdata's state leaves out a batch that raised: for good in a stream, and otherwise until the next batch.
        if (
            failed
            and isinstance(self.loader, DataLoader)
            and (not self._recorder.has_indices or place.taken <= failed[-1] + 2)
        ):
            return False
        return place.state is not None and ((place.passes > 0 and self._reuses_workers) or not self._draws)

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
        self._initial = self._initial or InitialState(self.loader)
        workers.end_iterator(self.loader, self._iterator)
        self._generators.write(place.opened_with or {})  # For a sampler that the state doesn't cover.
        self.loader.load_state_dict(copy.deepcopy(state))
        self._iterator, self._opened_with, self._taken = self._recorder.open(self.loader), place.opened_with, taken

    def _repeats(self, last: tuple[Any, GeneratorStates, int]) -> bool:
        self._generators.write(last[1])
        self._taken += 1
        return digest(self._next()[0]) == last[2]

    def _pass_over(self, count: int) -> None:
        report_at, failure = monotonic() + _REPORT_SECONDS, None
        while self._taken < count:
            batch, _ = self._next(workers.indices_of(self._iterator)) if self._taken else self._take_first(load=False)
            if batch is END:
                if failure is not None:  # It has ended a generator that went further before.
                    raise failure.error
                return
            if type(batch) is Failure:
                failure = batch
                self._notes = {**self._notes, "failed": [*self._notes.get("failed", ()), self._taken]}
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

    def _is_at(self, place: LoaderPosition) -> bool:
        here = LoaderPosition(*self.place(with_state=True))._replace(cycles=place.cycles)
        return here.taken == place.taken and _digests(tuple(here)) == _digests(tuple(place))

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
