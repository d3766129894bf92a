"""Reading one loader, pass after pass."""

from __future__ import annotations

import copy
import logging
import warnings
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import chain, takewhile
from typing import Any

from torch.utils.data import DataLoader

from stepwell_runtime.data import hidden_state, lengths, workers
from stepwell_runtime.data.digests import digest, digest_of_indices, first_digest
from stepwell_runtime.data.hugging_face.tracker import tracker_for
from stepwell_runtime.data.indices import IndexRecorder, LazyIndices
from stepwell_runtime.data.initial_state import InitialState
from stepwell_runtime.data.structure import is_stateful, length_of
from stepwell_runtime.resume.generators import Generators, GeneratorStates

log = logging.getLogger("stepwell")

#: Stands for the batch after the last.
END: Any = object()

#: A batch, a `Failure` or `END`, and its indices.
Fetched = tuple[Any, LazyIndices]


class Failure:
    """Stands for a batch whose loading raised. It keeps its turn in the pass, and its error is raised at that turn."""

    def __init__(self, error: Exception, loader: Any, indices: LazyIndices, ends_loader: bool) -> None:
        self.error, self.loader, self.indices, self.ends_loader = error, loader, indices, ends_loader
        self.was_raised = False


class LoaderReader:
    """Iterates the user's own loader object, again and again."""

    #: False in a subclass that opens the loader in a way of its own.
    _tracks_streams = True

    def __init__(self, loader: Any, generators: Generators, stage: str) -> None:
        self.loader = loader
        self.length = length_of(loader)
        self.cycles = 0
        #: An iterator has one pass only, which runs on across epochs.
        self.single_pass = isinstance(loader, Iterator)
        #: Whether batches past the length are of any use, and whether each batch must be one that can be fetched again.
        self.may_overrun = self.repeatable = False
        self._generators, self._stage = generators, stage
        #: Keeps the place in a Hugging Face stream, for which the loader's own state is then of no use.
        self._tracker = tracker_for(loader) if self._tracks_streams else None
        self._stateful = is_stateful(loader) and self._tracker is None
        #: Whether the batches depend on the model. An earlier one then can't be made again to check a state.
        self.live = workers.is_live(loader)
        self._checks_state = self._stateful and not (self.live or getattr(loader, "state_is_complete", False))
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
        #: samplers' "attributes". The "head" is the number and a digest of the first batch's indices. Never edited.
        self._notes: dict[str, Any] = {}
        #: Batches that have been read and not yet taken, and those that an iterator may have to give again.
        self._waiting: deque[Fetched] = deque()
        self._recent: deque[Fetched] = deque(maxlen=2)
        #: The generators just after each of the recent batches was read, by its number.
        self._after_read: dict[int, GeneratorStates] = {}
        #: Whether giving such a batch again moves the generators as reading it did, which a resume needs.
        self.repeats_draws = False
        self._endless = self._has_died = False
        #: What the loader was like before its first pass, once it has been used.
        self._initial: InitialState | None = None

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
        before = (self._state, self._generators.read()) if self._checks_state and self.repeatable else None
        fetched = self._next() if self._taken else self._take_first(load=True)
        batch = fetched[0]
        if batch is END:
            self._run_out()
            return fetched
        if type(batch) is Failure:
            self._note_failure()
            self._has_died = batch.ends_loader
        self._taken += 1
        self._last = before and (*before, digest(batch))
        if self.single_pass:
            self._recent.append(fetched)
            if self.repeatable:
                self._after_read.pop(self._taken - 2, None)
                self._after_read[self._taken] = self._generators.read()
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
            self._forget_iterator()

    def _forget_iterator(self) -> None:
        workers.end_iterator(self.loader, self._iterator)
        self._iterator, self._opened_with, self._taken, self._last, self._state = None, None, 0, None, None
        self._has_died = False
        self._waiting.clear()
        self._recent.clear()
        self._after_read.clear()
        self._recorder.close()

    def _open(self) -> None:
        self._initial = self._initial or InitialState(self.loader)
        if self.cycles:
            self.measure()
        if self._renews_workers:
            workers.shut_down(self.loader)
        workers.forget_loaded_state(self.loader)
        self._opened_with = self._generators.read()
        self._iterator = self._recorder.open(self.loader) if self._tracker is None else self._tracker.open()
        self._state = self._own_state() if self._checks_state and self.repeatable else None
        self._notes = {"length": self.length, "samples": self._samples(), "state": self._state}

    def _next(self, source: Any = None) -> Fetched:
        try:
            batch = next(self._iterator if source is None else source, END)  # type: ignore[arg-type]
        except Exception as error:
            if not workers.is_about_the_batch(error):
                raise
            indices = self._recorder.pop() if self._recorder.has_indices else None
            return Failure(error, self.loader, indices, workers.dies_of_errors(self._iterator)), indices
        return batch, self._recorder.pop() if self._recorder.has_indices else None

    def _take_first(self, load: bool) -> Fetched:
        indices = workers.peek_indices(self._iterator)
        with self._recorder.listening():  # A subclass's `__iter__` may be a generator, which begins only now.
            fetched = self._next(None if load else workers.indices_of(self._iterator))
        self._beginning = digest(fetched[0] if indices is None else indices)
        self._first_digest = None if load else first_digest(fetched[0] if indices is None else indices)
        if fetched[1] is not None and self._stage in ("train", "validation"):
            self._notes = {**self._notes, "head": (len(head := fetched[1]()), digest_of_indices(head))}
        return fetched

    def _take_waiting(self) -> Fetched:
        fetched = self._waiting.popleft()
        self._taken += 1
        if self.single_pass:
            self._recent.append(fetched)
            if self.repeats_draws:
                self._generators.write(self._after_read.get(self._taken, {}))
        if not self._waiting and "overran" in self._notes:
            self._run_out()
        return fetched

    def _note_failure(self) -> None:
        self._notes = {**self._notes, "failed": [*self._notes.get("failed", ()), self._taken]}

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
            self._restore_between_passes(new_epoch=False)
        self._generators.write(after_extra)

    def _restore_between_passes(self, new_epoch: bool) -> None:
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
            workers.end_iterator(self.loader, iter(self.loader) if self._tracker is None else self._tracker.open())
        if self._resting_state is not None and new_epoch:
            self.set_stream_epoch(epoch if isinstance(epoch, int) else self._epoch)

    @property
    def _renews_workers(self) -> bool:
        """Persistent workers have copies of the stream, which would never hear of a new epoch."""
        return self._stream is not None and workers.is_persistent(self.loader) and not workers.is_shared(self._stream)

    @property
    def _reuses_workers(self) -> bool:
        return workers.is_persistent(self.loader) and not self._renews_workers

    def _samples(self) -> int | None:
        if isinstance(self.loader, Sequence):
            return len(self.loader)
        inner = workers.unwrapped(self.loader)
        return length_of(inner.dataset) if isinstance(inner, DataLoader) else None

    def _own_state(self) -> Any:
        # A loader may well hand out the dict that it goes on changing.
        return copy.deepcopy(self.loader.state_dict()) if self._stateful else None
