"""Taking in Lightning's objects when a run begins, and making them themselves again when it ends."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, cast

from torch import nn

from stepwell.interop import classes
from stepwell.interop.kinds import in_use, is_a
from stepwell.orders import Slot
from stepwell_runtime.api import Event, RunEvent, Runtime

if TYPE_CHECKING:
    from stepwell.trainer import Trainer


class Adoption:
    """A trainer's Lightning objects. It subscribes to nothing until it has met one."""

    def __init__(self) -> None:
        self._trainer = cast("Trainer", None)  # Until `attach`.
        self._present: list[Any] = []
        #: What each callback had borrowed when it last left.
        self._kept: list[tuple[Any, dict[str, Any]]] = []
        self._equipped = self._open = self._saving = False

    def attach(self, runtime: Runtime) -> None:
        self._trainer = cast("Trainer", runtime)

    @contextmanager
    def visit(self, *given: Any) -> Iterator[None]:
        """Inside, the trainer's objects and those that are `given` can be used as ours are."""
        if not in_use() or self._open:
            yield
            return
        self._open = True
        try:
            self._admit_all(*given)
            yield
        finally:
            self._dismiss()

    def knows(self, callback: Any) -> bool:
        return is_a(callback, "Callback")

    def admit(self, value: Any) -> None:
        """Does nothing unless `value` is a module, a data module or a callback of Lightning's."""
        if classes.is_visiting(value):
            return
        if self.knows(value):
            from stepwell.interop.callbacks import class_for

            for name in ("log", "log_dict"):  # Lightning's Trainer leaves its module's on each callback.
                if isinstance(getattr(vars(value).get(name), "__self__", None), nn.Module):
                    del vars(value)[name]
        elif is_a(value, "LightningModule") or is_a(value, "LightningDataModule"):
            from stepwell.interop.modules import class_for
        else:
            return
        self._equip()
        kind: Any = type(value)
        classes.arrive(value, class_for(kind), next((kept for each, kept in self._kept if each is value), {}))
        self._present.append(value)

    def equip_trial(self, trial: Any) -> None:
        """Lets a module read a tuner's stand-in for the trainer as it would the trainer."""
        if self._equipped:
            from stepwell.interop import trainer_view

            trainer_view.subscribe(trial)

    def _admit_all(self, *given: Any) -> None:
        from stepwell.interop.loaders import Uncombined

        trainer = self._trainer
        trainer.data.convert = Uncombined(trainer)
        if any(is_a(each, "Logger") for each in trainer.loggers):
            self._equip()
        for value in (*given, trainer.module, trainer.datamodule, *trainer.callbacks):
            for each in value.modules() if isinstance(value, nn.Module) else [value]:
                self.admit(each)

    def _equip(self) -> None:
        if self._equipped:
            return
        from stepwell.interop import saving, trainer_view
        from stepwell.interop.trainer_shims import TrainerShims

        self._equipped, trainer = True, self._trainer
        TrainerShims(trainer)
        trainer_view.subscribe(trainer)
        trainer.on("checkpoint.processed", saving.add_for_lightning, order=Slot.AFTER_PLACE, durable=True)
        # For the submodules that `setup` and `configure_model` have made, before their type is converted.
        trainer.on("setup.completed", self._admit_submodules, order=Slot.PREPARE, durable=True)
        trainer.on("run.ready", self._arrive_in_worker, order=Slot.PREPARE, durable=True)
        trainer.on("checkpoint.ready", self._begin_saving, order=Slot.PREPARE, durable=True)
        for state in ("completed", "failed"):
            trainer.on(f"checkpoint.{state}", self._end_saving, order=Slot.DISARM, durable=True)

    def _admit_submodules(self, event: Event) -> None:
        for each in event.module.modules():
            self.admit(each)

    def _arrive_in_worker(self, event: RunEvent) -> None:
        """A spawned worker gets copies, which are of their own classes."""
        if not self._open:
            self._open = True
            self._admit_all()

    def _begin_saving(self, event: Event) -> None:
        if not self._open:
            self._open = self._saving = True
            self._admit_all()

    def _end_saving(self, event: Event) -> None:
        if self._saving:
            self._dismiss()

    def _dismiss(self) -> None:
        self._kept, self._open, self._saving = self._borrowed(), False, False
        while self._present:
            classes.leave(self._present.pop())

    def _borrowed(self) -> list[tuple[Any, dict[str, Any]]]:
        known = [(each, classes.borrowed_by(each)) for each in self._present] or self._kept
        return [pair for pair in known if any(pair[0] is each for each in self._trainer.callbacks)]

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_present": [], "_kept": self._borrowed(), "_open": False, "_saving": False}
