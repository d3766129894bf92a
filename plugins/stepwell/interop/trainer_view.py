"""The trainer's attributes as a `LightningModule` expects to find them, and those that it can't assign."""

from __future__ import annotations

from typing import TYPE_CHECKING

from stepwell.interop.kinds import is_a
from stepwell.orders import Slot
from stepwell.strategies.precision import full_name
from stepwell_runtime.api import Event, MisconfigurationException, RunningStage, TrainerFn, fixed_name

if TYPE_CHECKING:
    from stepwell.trainer import Trainer

_STAGES = {
    TrainerFn.FITTING: RunningStage.TRAINING,
    TrainerFn.VALIDATING: RunningStage.VALIDATING,
    TrainerFn.TESTING: RunningStage.TESTING,
    TrainerFn.PREDICTING: RunningStage.PREDICTING,
}


def subscribe(trainer: Trainer) -> None:
    trainer.on("setup.ready", _begin_run, order=Slot.BEFORE_PLACE, durable=True)


def _begin_run(event: Event) -> None:
    if not is_a(event.module, "LightningModule"):
        return
    trainer = event.trainer
    loop = event.trainer.training_loop
    for name, unset in (("max_epochs", -1), ("max_steps", -1), ("min_epochs", 0)):
        if getattr(loop, name) is None:
            setattr(loop, name, unset)
    trainer.precision = full_name(trainer.precision)
    trainer.state.stage = _STAGES[trainer.state.fn]
    for signal in ("train_epoch.started", "train_epoch.processed"):
        trainer.on(signal, _refuse_unread_changes, durable=True, this_run=True)
    trainer.on("train_batch.processed", _refuse_unread_changes, once=True, durable=True, this_run=True)


@fixed_name("_refuse_unread_changes")
def _refuse_unread_changes(event: Event) -> None:
    """Well-known ways to steer Lightning's Trainer through its insides, which here would silently do nothing."""
    if any("_on_after_step" in vars(each) for each in event.trainer.optimizers):
        raise MisconfigurationException(
            "An optimizer's _on_after_step was replaced, which Stepwell never calls, so its steps would still count "
            "in global_step. For steps that don't count, take it from self.optimizers(use_pl_optimizer=False)."
        )
    for name in {"optimizers", "lr_scheduler_configs"} & vars(event.trainer.strategy).keys():
        raise MisconfigurationException(
            f"trainer.strategy.{name} was assigned, which Stepwell never reads. Assign trainer.optimizers, or call "
            "trainer.strategy.setup_optimizers(trainer) to have configure_optimizers called again."
        )
