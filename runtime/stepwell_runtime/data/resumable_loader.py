"""The way back to any position in one loader."""

from __future__ import annotations

import copy
import logging
from functools import cached_property
from time import monotonic
from typing import Any

from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader, IterableDataset

from stepwell_runtime.data import hidden_state, workers
from stepwell_runtime.data.digests import digest
from stepwell_runtime.data.hugging_face.tracker import NOT_REPEATED, Tracker
from stepwell_runtime.data.initial_state import InitialState
from stepwell_runtime.data.own_generators import own_generators
from stepwell_runtime.data.position import LoaderPosition
from stepwell_runtime.data.reader import END, Failure, LoaderReader
from stepwell_runtime.resume.generators import GeneratorStates

log = logging.getLogger("stepwell")

_REPORT_SECONDS = 5.0


class ResumableLoader(LoaderReader):
    """Goes to a position by the loader's own state if that will do, and otherwise by reading the pass again."""

    #: Whether a rewind has found it where it has to be, so that its iterator and its workers can stay.
    _stays = False

    def shut_down(self) -> None:
        self._stays = False
        self.drop_pass()
        workers.shut_down(self.loader)

    def prepare_rewind(self, position: LoaderPosition) -> None:
        self._stays = self._is_at(position)
        if not self._stays:
            self.shut_down()

    def position(self, with_state: bool) -> tuple[Any, ...]:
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
            self._notes if self._tracker is None else self._tracker.add_to(self._notes, self._iterator is not None),
        )

    def seek(self, position: LoaderPosition, within_pass: bool) -> str | None:
        """Goes to `position`, or else to the start of the next pass, by the cheapest exact way. Moves the generators.

        Returns the reason if the loader turns out not to repeat itself.
        """
        stays, self._stays = self._stays, False
        if stays and within_pass and self._iterator is not None and self._is_at(position):
            self.cycles = position.cycles
            return None
        self.drop_pass()
        if self._tracker is not None:
            position = self._tracker.adopt(position)
        self._beginning, notes, name = position.beginning, position.notes or {}, type(self.loader).__name__
        self._passes, self.cycles, self._resting_state = position.passes, position.cycles, position.resting_state
        if self.single_pass and position.state is None and self._taken - len(self._recent) > position.taken:
            if not self._stateful:
                return f"the {name} can be read only once (give an iterable that starts again each time)"
            self._forget_iterator()
        if (position.opened_with is None and not self._taken) or not (within_pass or self.single_pass):
            self._restore_between_passes(new_epoch=not (within_pass and position.cycles))
            self._notes = notes if position.opened_with is None else {}
            return None
        samples = self._samples()
        if self._tracker is not None and self._go_to_bookmarks(self._tracker, position):
            return None
        if self._can_load(position) and self._workers_take_state(position):
            same = self._load(position)
            reason = f"the {name}'s state_dict doesn't lead back to its batches (add to it what it lacks, such as a "
            reason += "shuffle buffer)"
        else:
            same = self._replay(position)
            reason = f"the {name} didn't give the batch that it gave before, so its order rests on something unsaved "
            reason += "(give the loader state_dict and load_state_dict)"
            if self._tracker is not None:
                same, reason = self._tracker.has_arrived() and same, NOT_REPEATED
            failed = notes.get("failed", [])
            if [each for each in self._notes.get("failed", []) if each < position.taken] != failed:
                self._notes = {**self._notes, "failed": failed}
                if self._draws or not self._recorder.has_indices:
                    same, reason = False, f"other batches of the {name} have raised than before (repair its data)"
        if notes.get("samples", samples) != samples:
            return (
                f"this pass over the {self._stage} data began with {notes['samples']} samples, and there are now "
                f"{samples} (change the data in on_train_epoch_end, and keep it in a state_dict)"
            )
        return None if same else reason

    def obstacle(self, position: LoaderPosition) -> str | None:
        """Why the batches from `position` on can't be the same as before, if so."""
        if self._stays:
            return None
        reason = None if self._tracker is None else self._tracker.obstacle(position)
        if reason or (self._tracker is not None and self._tracker.has_every_worker(position)):
            return reason
        if not position.passes:
            return None if self._initial is None else self._unsaved_order(position, self._initial.attributes)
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
        return self._unsaved_order(position, (position.notes or {}).get("attributes"))

    def _unsaved_order(self, position: LoaderPosition, attributes: list[int] | None) -> str | None:
        if position.opened_with is not None:  # The replay will show it.
            return None
        culprit = hidden_state.unrepeatable(self.loader, attributes, self._generators)
        return (
            None
            if culprit is None
            else (
                f"the order of the {type(culprit).__name__} rests on something unsaved (let it depend only on "
                "set_epoch, or on a generator that is one of its attributes)"
            )
        )

    def _replay(self, position: LoaderPosition) -> bool:
        """Reads the pass again up to `position`, and says whether it began as before."""
        notes = position.notes or {}
        self._restore_between_passes(new_epoch=not position.cycles)
        if self._iterator is None:
            self._generators.write(position.opened_with or {})
            self._open()
            self.length = notes.get("length", self.length)
            self._notes = {**self._notes, "length": self.length}
        while self._taken > position.taken and self._recent:  # An iterator that was read ahead when the last run ended.
            self._waiting.appendleft(self._recent.pop())
            self._taken -= 1
        if "overran" in notes and self._taken < notes["length"]:
            self._pass_over(notes["length"])
            self._generators.write(notes["overran"])
            self._read_past_length()
            while self._waiting and self._taken < position.taken:
                self._take_waiting()
        else:
            self._pass_over(position.taken)
        return position.beginning in (None, self._beginning, self._first_digest)

    def _go_to_bookmarks(self, tracker: Tracker, position: LoaderPosition) -> bool:
        self._generators.write(position.opened_with or {})
        self._iterator = tracker.go_to(position)
        if self._iterator is not None:
            self._initial = self._initial or InitialState(self.loader)
            self._opened_with, self._taken, self._notes = position.opened_with, position.taken, position.notes or {}
        return self._iterator is not None

    def _can_load(self, position: LoaderPosition) -> bool:
        failed = (position.notes or {}).get("failed") if isinstance(self.loader, DataLoader) else None
        # torchdata's state leaves out a batch that raised: for good in a stream, and otherwise until the next batch.
        if failed and (not self._recorder.has_indices or position.taken <= failed[-1] + 2):
            return False
        return position.state is not None and ((position.passes > 0 and self._reuses_workers) or not self._draws)

    def _workers_take_state(self, position: LoaderPosition) -> bool:
        """A stream loads its state in each worker's first batch, where a shuffled Hugging Face stream may raise."""
        count = getattr(self.loader, "num_workers", 0) if isinstance(self.loader, DataLoader) else 0
        if count < 2 or not isinstance(self.loader.dataset, IterableDataset):
            return True
        self._open_at(position, (position.last and position.last[0]) or position.state, 0)
        taken = not any(type(self._next()[0]) is Failure for _ in range(count))
        self.shut_down()
        return taken

    def _load(self, position: LoaderPosition) -> bool:
        """Goes to `position` by the loader's own state. That may lack something, so it is tried on the last batch."""
        self._last, self._notes = position.last, position.notes or {}
        self.length = self._notes.get("length", self.length)
        if (
            position.last is None
            or position.last[0] is None
            or (position.passes and self._reuses_workers and self._draws)
        ):
            self._open_at(position, position.state, position.taken)
            return True
        self._open_at(position, position.last[0], position.taken - 1)
        if self._repeats(position.last):
            return True
        # If the state has moved as it did before, the batch may have been made from the model as it was then.
        innocent = _digests(self._own_state()) == _digests(position.state) and not own_generators(self.loader)
        if self._notes.get("state") is not None and position.taken > 1:
            self._open_at(position, self._notes["state"], 0)
            self._pass_over(1)
            if self._beginning == position.beginning:
                self._pass_over(position.taken - 1)
                if self._repeats(position.last):
                    return True
                innocent = False
        self._open_at(position, position.state, position.taken)
        self._beginning = position.beginning
        return innocent

    def _open_at(self, position: LoaderPosition, state: Any, taken: int) -> None:
        self._initial = self._initial or InitialState(self.loader)
        self._waiting.clear()
        self._recent.clear()
        workers.end_iterator(self.loader, self._iterator)
        self._generators.write(position.opened_with or {})  # For a sampler that the state doesn't cover.
        self.loader.load_state_dict(copy.deepcopy(state))
        self._iterator, self._opened_with, self._taken = self._recorder.open(self.loader), position.opened_with, taken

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
                self._note_failure()
            self._taken += 1
            if monotonic() > report_at:
                report_at = monotonic() + _REPORT_SECONDS
                log.info(
                    "Replaying the loader to where it was: batch %d of %d. stepwell.data.SeededLoader avoids this.",
                    self._taken,
                    count,
                )

    @cached_property
    def _draws(self) -> bool:
        return workers.draws_in_workers(self.loader)

    def _is_at(self, position: LoaderPosition) -> bool:
        here = LoaderPosition(*self.position(with_state=True))._replace(cycles=position.cycles)
        return here.taken == position.taken and _digests(tuple(here)) == _digests(tuple(position))


def _digests(state: Any) -> list[int]:
    return [digest(leaf) for leaf in tree_leaves(state)]
