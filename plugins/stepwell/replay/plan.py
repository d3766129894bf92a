"""What a record says about how to arrive at a step."""

from __future__ import annotations

import math
import os
import re
from dataclasses import dataclass

from stepwell import storage
from stepwell.history.format import Batch, HistoryError
from stepwell.history.reader import Attempt, Note, RunRecord

_ABOUT_NAN = re.compile(r"\b(nan|inf|finite)\b", re.IGNORECASE)
_SET_RATE = re.compile(r"set lr ([0-9]+\.?[0-9]*(?:e[-+][0-9]+)?)(?: for optimizer ([0-9]+))?")


@dataclass
class RateChange:
    step: int
    time: float
    value: float
    optimizer: int | None


class Plan:
    """Without a `step`, it is for the one that went wrong."""

    def __init__(self, record: RunRecord, step: int | None) -> None:
        self.record, run, ending = record, record.summary, record.ending
        fits = [each for each in record.attempts if each.fn == "fit"]
        if not fits:
            raise HistoryError(f"Run {run.id} has no fit in its record, and only training can be replayed.")
        if run.world_size > 1:
            raise HistoryError(
                f"Run {run.id} had {run.world_size} ranks, and only a run of one process can be replayed. "
                "`stepwell why` names the rank that failed first and its samples."
            )
        batches, diverged = record.batches, record.first_non_finite()
        broke = ending is not None and run.fn == "fit" and ending.outcome in ("failed", "killed")
        #: The epoch and the index of the batch that went wrong, among the several that a step may have.
        self.batch: tuple[int, int] | None = None
        steps = [batches[-1].step] if batches else []
        if ending is not None and broke and (ending.exception or ending.outcome == "killed"):
            steps.append(ending.step)
        first, last = min(each.step for each in fits), max(steps, default=fits[-1].step)
        if step is None and diverged is not None:
            step, self.batch = diverged[1].step, diverged[1][1:3]
        elif step is None and not broke:
            raise HistoryError(f"No training step of run {run.id} has failed. Give --step, from {first} to {last}.")
        elif step is None:
            step = last
            if ending is not None and ending.step == step and ending.exception and "train_batch" in ending.where:
                self.batch = ending.epoch, ending.batch_idx
        if not first <= step <= last:
            raise HistoryError(f"Run {run.id} has no step {step}. Give --step from {first} to {last}.")
        self.step = step
        #: The attempt that made the step, and the one with which that call of `fit` first began.
        self.attempt = [each for each in fits if each.step <= step][-1]
        self.origin = next(each for each in fits if each.call == self.attempt.call)
        own = self._batches_from(step, step + 1)
        #: The exception that ended the run at this step.
        self.failure = ending.reason if ending is not None and ending.exception and step == ending.step else None
        spoilt = any(map(_is_spoilt, own))
        said = ending is not None and step == last and bool(_ABOUT_NAN.search(ending.reason + ending.exception))
        #: The first step whose operations are watched. A loss is often spoilt by the update before it.
        self.watch_from: int | None = None
        if spoilt or said:
            earlier = self._batches_from(step - 1, step)
            self.watch_from = earlier[0].step if earlier and not any(map(_is_spoilt, earlier)) else step
        elif any(map(_is_spoilt, self._batches_from(step + 1, step + 2))):
            self.watch_from = step
        #: The latest step of a saved state that will do. One from inside an accumulation window is past its beginning.
        self.latest_state = step if self.watch_from is None else self.watch_from
        failed_batch = self.failure is not None and self.batch is not None and self.watch_from is None
        if not failed_batch and any(not each.steps for each in self._batches_from(self.latest_state, step + 1)):
            self.latest_state -= 1
        self._old, self._new = _move(fits[-1].folder, storage.split(run.path)[0])

    def _batches_from(self, step: int, end: int) -> list[Batch]:
        batches = self.record.batches
        return [batches[index] for index in range(batches.find((step,)), batches.find((end,)))]

    def places_of(self, path: str) -> list[str]:
        """Where a path of the run's time may be now: moved along with the record, or where it was."""
        if self._old != self._new and (path + "/").startswith(self._old + "/"):
            return [self._new + path.removeprefix(self._old), path]
        return [path]

    def checkpoint_of(self, attempt: Attempt) -> str | None:
        """The file that `attempt` went on from, if that is still there."""
        path = attempt.checkpoint
        if path and storage.is_local(path):
            path = os.path.join(attempt.working_folder, path)
        return next(filter(storage.exists, self.places_of(path)), None) if path else None

    def was_taken_back(self, step: int, time: float) -> bool:
        """Whether the run later went back to before that moment."""
        returns = (each for each in self.record.notes if each.kind in ("resumed", "rewound"))
        return any(each.time > time and each.step < step for each in returns)

    def skips(self) -> set[tuple[int, int]]:
        """The epoch and the index of each batch that the run passed over, and didn't train on after all."""
        skipped = {each[1:] for each in self.record.skipped}
        return skipped and skipped - {each[1:3] for each in self.record.batches}

    def rate_changes(self) -> list[RateChange]:
        notes = (each for each in self.record.notes if each.kind == "command")
        found = filter(None, map(_rate_change, notes))
        return [each for each in found if not self.was_taken_back(each.step, each.time)]


def _rate_change(note: Note) -> RateChange | None:
    found = _SET_RATE.fullmatch(note.text)
    return found and RateChange(note.step, note.time, float(found[1]), None if found[2] is None else int(found[2]))


def _is_spoilt(batch: Batch) -> bool:
    return batch.loss is not None and not math.isfinite(batch.loss)


def _move(old: str, new: str) -> tuple[str, str]:
    """The folder that was moved, and where to: the two paths without the end that they share."""
    before, after = old.split("/"), new.split("/")
    while len(before) > 1 and len(after) > 1 and before[-1] == after[-1]:
        del before[-1], after[-1]
    return "/".join(before), "/".join(after)
