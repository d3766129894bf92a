"""Where in the run a call of `self.log` stands, which decides its defaults and the pass that it belongs to."""

from __future__ import annotations

from typing import Any

from stepwell_runtime.api import MisconfigurationException, Runtime, TrainerFn

TRAINING_BATCH = ("train_epoch", "batch", None, False)


def site_of(trainer: Runtime, key: str, several_loaders: bool) -> tuple[Any, ...]:
    """The fields of a `LogSite`. A plain tuple is quicker to build, and this runs for each logged value."""
    machines = trainer.bus.machines
    if machines["validation_batch"].state == "started":
        return "validation", "batch", trainer.fields.dataloader_idx, several_loaders
    if machines["train_batch"].is_open or machines["skip"].is_open:
        return TRAINING_BATCH
    for scope, batch, loader in (
        ("validation", "validation_batch", "validation_loader"),
        ("test", "test_batch", "test_loader"),
    ):
        if machines[batch].is_open:
            return scope, "batch", trainer.fields.dataloader_idx, several_loaders
        if machines[loader].is_open:
            return scope, "loader", machines[loader].fields.dataloader_idx, several_loaders
        if machines[scope].is_open:
            return scope, machines[scope].state, None, False
    if machines["train_epoch"].is_open:
        return "train_epoch", machines["train_epoch"].state, None, False
    active = trainer.active_machines()
    if trainer.state.fn is not TrainerFn.PREDICTING and any(
        machine.resumable or machine.name == "sanity_check" for machine in active
    ):
        return "", "", None, False
    where = "predict" if trainer.state.fn is TrainerFn.PREDICTING else active[-1].name if active else "a run's end"
    raise MisconfigurationException(
        f"self.log({key!r}) was called during {where}, and works only while training, validation or testing is "
        "under way. Log from a step or an epoch's hook, or call self.logger.log_metrics."
    )
