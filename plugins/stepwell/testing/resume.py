"""Proving, for a user's own model, that a resume is exact."""

from __future__ import annotations

import inspect
import os
import random
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from stepwell.orders import Slot
from stepwell.testing.outcome import fingerprint, first_difference, outcome_of
from stepwell.trainer import Trainer
from stepwell_runtime.api import STEPS, BatchEvent, Event, Generators, MisconfigurationException, Order, whole_number

_STEPS = {word.name for word in STEPS}


class ResumeMismatch(AssertionError):
    """A resumed run didn't end like the unbroken one. The message names the place, and the first state that differs."""


class _Interruption(Exception):
    pass


@dataclass
class _Record:
    """What one run, with its resume, has been through."""

    places: list[tuple[str, str]] = field(default_factory=list)
    batches: dict[str, str] = field(default_factory=dict)
    outcome: dict[str, Any] = field(default_factory=dict)

    def compared(self) -> dict[str, Any]:
        return {"the training data": self.batches, **self.outcome}


def check_resume(
    module: Callable[[], Any],
    data: Callable[[], Any] | None = None,
    trainer: Callable[..., Trainer] | None = None,
    *,
    places: int = 12,
    seed: int = 0,
) -> list[str]:
    """Interrupts a short run at a spread of places, resumes each, and compares every bit with an unbroken run.

    Args:
        module: makes a new module.
        data: makes a new training loader, a `(train, validation)` tuple or a data module. Without it, the module's
            own loaders are used.
        trainer: makes a new `Trainer` with small limits. If it takes an argument, that is a temporary folder to use
            as `default_root_dir`. By default: two epochs of four batches.
        places: how many interruptions to try.
        seed: given to the global generators before each run. They are put back afterwards.

    Returns:
        The places that were tried. Those at which the state is torn, and so isn't promised to resume, are left out.

    Raises:
        ResumeMismatch: at the first place whose resume differs, or if two unbroken runs do.
    """
    places = whole_number("places", places, 1)
    for name, factory in (("module", module), ("data", data), ("trainer", trainer)):
        if isinstance(factory, torch.nn.Module) or not (callable(factory) or (factory is None and name != "module")):
            raise MisconfigurationException(
                f"check_resume was given a {type(factory).__name__} as {name}. Give a function that makes a new one."
            )
    runs = _Runs(module, data, trainer or _small_trainer, seed)
    with Generators().untouched():
        unbroken = runs.record(None)
        assert unbroken is not None
        again = runs.record(None)
        if difference := first_difference(unbroken.compared(), again and again.compared()):
            raise ResumeMismatch(f"Two unbroken runs already differ, so training isn't deterministic: {difference}.")
        tried = []
        for place in _spread([signal for signal, _ in unbroken.places], places):
            if (resumed := runs.record(place)) is None:
                continue
            tried.append(" in ".join(unbroken.places[place]))
            if difference := first_difference(unbroken.compared(), resumed.compared()):
                raise ResumeMismatch(
                    f"After an interruption at {tried[-1]}, the resumed run differs: {difference}. Look for state "
                    "that no state_dict holds, such as a counter or a generator of the module or the dataset."
                )
    if not tried:
        raise MisconfigurationException(
            "The run trained nothing that could be interrupted. Raise the trainer's limits."
        )
    return tried


def _small_trainer(folder: str) -> Trainer:
    quiet: dict[str, Any] = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return Trainer(default_root_dir=folder, max_epochs=2, limit_train_batches=4, limit_val_batches=2, **quiet)


def _spread(signals: list[str], count: int) -> list[int]:
    """`count` places, one in each stretch of the run, each at a signal that has been tried least so far."""
    count = min(count, len(signals))
    chosen: list[int] = []
    for number in range(count):
        stretch = range(number * len(signals) // count, (number + 1) * len(signals) // count)
        tried = [signals[place] for place in chosen]
        machines = [signal.partition(".")[0] for signal in tried]
        shuffled = random.Random(number).sample(stretch, len(stretch))
        chosen.append(
            min(shuffled, key=lambda at: (machines.count(signals[at].partition(".")[0]), tried.count(signals[at])))
        )
    return chosen


@dataclass
class _Runs:
    module: Callable[[], Any]
    data: Callable[[], Any] | None
    trainer: Callable[..., Trainer]
    seed: int

    def record(self, place: int | None) -> _Record | None:
        """A run that is interrupted at its `place`th signal, if any, and resumed. `None` if it was torn there."""
        record = _Record()
        with tempfile.TemporaryDirectory() as folder:
            path = os.path.join(folder, "interrupted.ckpt")
            try:
                self._fit(folder, record, place, path, resume=False)
            except _Interruption:
                if not os.path.exists(path):
                    return None
                self._fit(folder, record, None, path, resume=True)
        return record

    def _fit(self, folder: str, record: _Record, place: int | None, path: str, resume: bool) -> None:
        torch.manual_seed(self.seed)
        random.seed(self.seed)
        if "numpy" in sys.modules:
            sys.modules["numpy"].random.seed(self.seed)
        module = self.module()
        data = self.data() if self.data else None
        trainer = self._make_trainer(folder)

        def note_place(event: Event) -> None:
            if event.machine in _STEPS and event.state != "failed" and not trainer.sanity_checking:
                record.places.append((event.name, f"epoch {trainer.current_epoch}, step {trainer.global_step}"))
                if len(record.places) - 1 == place:
                    raise _Interruption

        def note_batch(event: BatchEvent) -> None:
            record.batches[f"epoch {trainer.current_epoch}, batch {event.batch_idx}"] = fingerprint(event.batch)

        def save(event: Event) -> None:
            if isinstance(event.exception, _Interruption) and not trainer.position()["torn"]:
                trainer.save_checkpoint(path)

        trainer.on("*", note_place, durable=True, order=Slot.AFTER_USER, name="check_resume")
        trainer.on("train_batch.started", note_batch, durable=True)
        trainer.on("teardown.ready", save, order=Order.PLACE)
        training, validation = data if isinstance(data, tuple) else (data, None)
        trainer.fit(module, training, validation, ckpt_path=path if resume else None)
        record.outcome = outcome_of(trainer)

    def _make_trainer(self, folder: str) -> Trainer:
        parameters = inspect.signature(self.trainer).parameters
        if "default_root_dir" in parameters or any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
            return self.trainer(default_root_dir=folder)
        return self.trainer(folder) if parameters else self.trainer()
