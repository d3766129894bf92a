"""The warning for a `fit` that looks for a checkpoint to continue from, and will never write one."""

from __future__ import annotations

import warnings
from typing import Any

from stepwell.checkpoints import Checkpoints, SearchEvent
from stepwell.hooks.adapter import callbacks_of
from stepwell.recovery.auto_save import AutoSave
from stepwell_runtime.api import TrainerFn


def warn_if_nothing_saves(event: SearchEvent) -> None:
    trainer = event.trainer
    if event.wanted != "auto" or trainer.state.fn is not TrainerFn.FITTING or trainer.fast_dev_run:
        return
    savers: list[Any] = [each for each in callbacks_of(trainer) if hasattr(each, "save_top_k")]  # Ours, or Lightning's.
    periodic = any((each.save_top_k or each.save_last) and not each.save_weights_only for each in savers)
    # Without a ModelCheckpoint, whoever has offered files, or written cluster checkpoints, is the user's own saver.
    saves = periodic or trainer.find_plugin(AutoSave) or (event.paths and not savers)
    if not (saves or trainer.require_plugin(Checkpoints).hpc_resume_path):
        warnings.warn(
            "ckpt_path='auto' continues from checkpoints, but this trainer saves none to continue from, not even on "
            "SIGTERM or a failure. Give auto_save=True or enable_checkpointing=True, or leave out ckpt_path.",
            stacklevel=1,
        )
