"""Stepping the schedulers that are due, each exactly once, however often the run is interrupted."""

from __future__ import annotations

import warnings
from typing import TYPE_CHECKING

from stepwell_runtime.errors import MisconfigurationException
from stepwell_runtime.optim.config import SchedulerConfig

if TYPE_CHECKING:
    from stepwell_runtime.runtime import Runtime


def step_schedulers(
    runtime: Runtime, interval: str, count: int, stepped_at: dict[int, int], plateau: bool | None = None
) -> None:
    """Steps the schedulers of `interval` for the `count`th batch or epoch, and notes that in `stepped_at`.

    `plateau` limits this to the plateau schedulers, or to the others.
    """
    if not runtime.module.automatic_optimization:
        return
    optimization = runtime.optimization
    machine = runtime.bus.machines["scheduler_step"]
    for index, config in enumerate(optimization.schedulers):
        if config.interval != interval or count % config.frequency or plateau not in (None, config.reduce_on_plateau):
            continue
        if interval == "step" and config.optimizer_idx not in optimization.stepped:
            continue
        fields = machine.fields
        fields.scheduler, fields.monitor, fields.metric = config.scheduler, config.monitor, None
        fields.skip_step = False
        if stepped_at.get(index) == count:
            if stepped_at.get(-1) == index:
                machine.resume()
            continue
        runtime.bus.resume_state.begin_unit("scheduler_step")
        machine.begin(_step, runtime, config)
        machine.commit()
        # The key -1 names the one that stepped last, which is the one that an interrupted signal was about.
        stepped_at[index], stepped_at[-1] = count, index
        machine.finish()


def _step(runtime: Runtime, config: SchedulerConfig) -> None:
    fields = runtime.bus.machines["scheduler_step"].fields
    if fields.skip_step:
        return
    metric = fields.metric
    if config.reduce_on_plateau and metric is None:
        problem = f"{type(config.scheduler).__name__} watches {config.monitor!r}, which has not been logged."
        if config.strict and not _first_validation_is_ahead(runtime):
            raise MisconfigurationException(f"{problem} Log it with self.log, or set 'strict': False to skip the step.")
        warnings.warn(f"{problem} Its step is skipped.", RuntimeWarning, stacklevel=1)
        return
    runtime.optimization.calls.scheduler_step(
        config.scheduler, config.optimizer_idx, metric if config.reduce_on_plateau else None
    )


def _first_validation_is_ahead(runtime: Runtime) -> bool:
    """Whether a monitor that is missing may only be waiting for the validation that logs it."""
    val_loop = getattr(getattr(runtime.training_loop, "epoch_loop", None), "val_loop", None)
    return val_loop is not None and any(runtime.num_val_batches) and not val_loop.dataloader_progress.total.completed
