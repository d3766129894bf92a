"""Resuming from a checkpoint that has counters and no position, such as one of Lightning's."""

from __future__ import annotations

from typing import TYPE_CHECKING

from stepwell_runtime.fsm.progress import Tally
from stepwell_runtime.loops.optimizer import OptimizerLoop

if TYPE_CHECKING:
    from stepwell_runtime.loops.fit import FitLoop


def resume_from_counters(fit_loop: FitLoop) -> None:
    """Without a position, goes on from what the counters prove: whole epochs, and whole batches of the next."""
    runtime, epochs = fit_loop.trainer, fit_loop.epoch_progress.current
    progress = getattr(fit_loop.epoch_loop, "batch_progress", None)
    for _, loop in fit_loop.epoch_loop.walk():
        loop.restarting = loop._advancing = False
    fit_loop._advancing = fit_loop.epoch_loop.cut_short = False
    unfinished = epochs.ready > max(epochs.processed, epochs.completed)
    runtime.current_epoch = max(epochs.ready - 1, 0)
    if progress is not None and unfinished:
        batches: Tally = progress.current
        done, in_a_batch = batches.processed, batches.ready > batches.processed
        unfinished = in_a_batch or not (progress.is_last_batch or done >= runtime.num_training_batches)
        if unfinished:
            progress.total.completed += done - batches.completed
            batches.set(done)
            fit_loop.epoch_loop.restarting, progress.is_last_batch = True, False
            for _, loop in fit_loop.epoch_loop.walk():
                if isinstance(loop, OptimizerLoop) and in_a_batch:
                    loop.restarting = loop.optim_progress.optimizer_position < len(runtime.optimizers)
    fit_loop.epoch_progress.total.completed += epochs.ready - unfinished - epochs.completed
    epochs.set(epochs.ready - unfinished)
