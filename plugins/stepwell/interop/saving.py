"""What a `LightningModule`'s checkpoint needs, for Lightning to read it rightly."""

from __future__ import annotations

import inspect
from typing import Any

from stepwell.checkpoints import CheckpointEvent
from stepwell.interop.classes import is_visiting
from stepwell.loggers.plugin import steps_done


def add_for_lightning(event: CheckpointEvent) -> None:
    checkpoint = event.checkpoint
    for owner in filter(is_visiting, (event.module, event.trainer.datamodule)):
        _mark_left_out(owner, checkpoint)
    if is_visiting(event.module) and "loops" in checkpoint:
        loops = checkpoint["loops"]
        checkpoint["loops"] = {**loops, "fit_loop": _with_step_counts(loops["fit_loop"], event)}


def _mark_left_out(owner: Any, checkpoint: dict[str, Any]) -> None:
    """Or Lightning would silently build the object with the default of `__init__`."""
    key = owner.CHECKPOINT_HYPER_PARAMS_KEY
    parameters = inspect.signature(type(owner).__init__).parameters
    for name in checkpoint.get(f"{key}_left_out", ()):
        default = parameters[name].default if name in parameters else None
        if default is not inspect.Parameter.empty and default is not owner.hparams[name]:
            checkpoint[key][name] = f"<{name} wasn't saved: pass it to load_from_checkpoint>"


def _with_step_counts(fit: dict[str, Any], event: CheckpointEvent) -> dict[str, Any]:
    """Lightning takes `global_step` from the counters of loops that have other names here."""
    done = event.checkpoint["global_step"]
    none = {"ready": 0, "completed": 0}
    steps = {"total": {"ready": done, "completed": done}, "current": none}
    cleared = {part: {**none, "started": 0} for part in ("total", "current")}
    logged = {"_batches_that_stepped": steps_done(event.trainer)}
    return {
        **fit,
        "epoch_loop.state_dict": {**fit.get("epoch_loop.state_dict", {}), **logged},
        "epoch_loop.automatic_optimization.optim_progress": {"optimizer": {"step": steps, "zero_grad": cleared}},
        "epoch_loop.manual_optimization.optim_step_progress": steps,
    }
