"""All the training of a `fit`, and the rules for when it stops."""

from __future__ import annotations

import logging
import warnings
from typing import Any

import torch

from stepwell_runtime import limits
from stepwell_runtime.fsm.progress import Progress
from stepwell_runtime.loops.counters import resume_from_counters
from stepwell_runtime.loops.epoch import TrainingEpochLoop
from stepwell_runtime.loops.loop import COUNTERS, Loop
from stepwell_runtime.state import RunningStage
from stepwell_runtime.visibility import internal

log = logging.getLogger("stepwell")


class FitLoop(Loop):
    """One `advance` is one epoch."""

    name = "train"
    _SAVED = ("_stop_waiting",)

    def __init__(self, min_epochs: int | None = None, max_epochs: int | None = None) -> None:
        super().__init__()
        self.min_epochs, self.max_epochs = min_epochs, max_epochs
        self.epoch_progress = Progress()
        self.epoch_loop = TrainingEpochLoop()
        self._stop_waiting = self._stop_allowed = False
        self._ran_dry = False

    @property
    def min_epochs(self) -> int | None:
        return self._min_epochs

    @min_epochs.setter
    def min_epochs(self, value: int | None) -> None:
        self._min_epochs = limits.minimum("min_epochs", value)

    @property
    def max_epochs(self) -> int | None:
        return self._max_epochs

    @max_epochs.setter
    def max_epochs(self, value: int | None) -> None:
        self._max_epochs = limits.maximum("max_epochs", value)

    @property
    def min_steps(self) -> int | None:
        return getattr(self.epoch_loop, "min_steps", None)

    @min_steps.setter
    def min_steps(self, value: int | None) -> None:
        self.epoch_loop.min_steps = limits.minimum("min_steps", value)

    @property
    def max_steps(self) -> int | None:
        return getattr(self.epoch_loop, "max_steps", None)

    @max_steps.setter
    def max_steps(self, value: int | None) -> None:
        self.epoch_loop.max_steps = limits.maximum("max_steps", value)

    @property
    def current_epoch(self) -> int:
        return self.trainer.current_epoch

    @current_epoch.setter
    def current_epoch(self, epoch: int) -> None:
        """Makes the next `fit` begin with this epoch."""
        self.trainer.current_epoch = limits.whole_number("current_epoch", epoch, 0)
        self.epoch_progress.current.set(epoch)
        self.epoch_loop.cut_short = False

    @property
    def global_step(self) -> int:
        return self.trainer.global_step

    @global_step.setter
    def global_step(self, step: int) -> None:
        self.trainer.global_step = limits.whole_number("global_step", step, 0)

    @property
    def batch_idx(self) -> int:
        """The index of the present or the last batch in its epoch, and -1 before the first."""
        return self.epoch_loop.batch_progress.current.ready - 1

    @property
    def total_batch_idx(self) -> int:
        """Like `batch_idx`, but counted across epochs."""
        return self.epoch_loop.batch_progress.total.ready - 1

    def setup_data(self) -> None:
        """Asks for the training loaders now, so that `configure_optimizers` can read `trainer.train_dataloader`."""
        self.trainer.data.load("train")

    @property
    def epochs_done(self) -> int:
        """The epochs whose data was used to its end."""
        return self.epoch_progress.current.completed - self._cut_short

    @property
    def _cut_short(self) -> bool:
        return getattr(self.epoch_loop, "cut_short", False)

    @property
    def done(self) -> bool:
        return self._at_limit or self._ran_dry or self.stop_granted()

    @property
    def _at_limit(self) -> bool:
        steps_reached = limits.reached(self.trainer.global_step, self.max_steps)
        return steps_reached or limits.reached(self.epochs_done, self.max_epochs)

    @property
    def skip(self) -> bool:
        return self._at_limit or self.trainer.num_training_batches == 0

    @internal
    def stop_granted(self) -> bool:
        """Whether to stop now. A request that comes before the minimums are reached is taken, and waits for them."""
        runtime = self._runtime
        if not (runtime.should_stop or self._stop_waiting):
            return False
        self._stop_allowed = self._stop_allowed or self._stop_waiting or runtime.may_leave(suspending=False)
        if not self._stop_allowed:
            return False
        if self.epochs_done >= (self.min_epochs or 0) and runtime.global_step >= (self.min_steps or 0):
            runtime.should_stop, self._stop_waiting = True, False
            return True
        if runtime.should_stop:
            runtime.should_stop, self._stop_waiting = False, True
            log.info("A stop was asked for. It waits for min_epochs=%s, min_steps=%s.", self.min_epochs, self.min_steps)
        return False

    def start_over(self) -> None:
        """Forgets all progress, so that the next `run` trains from epoch 0. Weights and optimizers are left alone."""
        for _, loop in self.walk():
            loop.restarting = False
            for progress in loop._progress(COUNTERS).values():
                progress.load_state_dict(type(progress)().state_dict())
        runtime = self.trainer
        runtime.current_epoch = runtime.global_step = 0
        runtime.should_stop = self._stop_waiting = self.epoch_loop.cut_short = False

    def run(self, *args: Any, **kwargs: Any) -> Any:
        runtime, self._ran_dry, self._stop_allowed = self.trainer, False, False
        if self.restarting and runtime.bus.resume_state.target is None:
            resume_from_counters(self)
        if self.machine.work_was_done and not (self._at_limit or runtime.should_stop):
            # It had ended, but now there is more to train.
            self.machine.await_pass(None)
        if not (self.restarting or self.skip):
            self._check_sanity()
        with runtime.state.during(RunningStage.TRAINING), torch.enable_grad():
            return super().run(*args, **kwargs)

    def reset(self) -> None:
        self.epoch_loop.machine.count_in(self.epoch_progress, self.restarting)
        self.epoch_loop.stop_granted = self.stop_granted

    def on_run_start(self) -> None:
        if not any(each.training for each in self.trainer.module.modules()):
            warnings.warn(
                "The whole module is in evaluation mode, and training leaves modes as they are. "
                "If that isn't meant, call module.train() before fit.",
                stacklevel=1,
            )
        epochs = self.epoch_loop.machine
        repeating = epochs.interrupted_pass is not None and not epochs.work_was_done
        if repeating and limits.reached(self.epochs_done, self.max_epochs):
            self._advancing = False  # The interrupted epoch lies beyond the present limit.

    def advance(self) -> None:
        runtime, epochs = self.trainer, self.epoch_loop.machine
        if epochs.interrupted_pass is None and self._cut_short:
            self._reopen_epoch()
        if not epochs.work_was_done:
            runtime.current_epoch = self.epoch_progress.current.completed
        runtime.data.begin_epoch(runtime.current_epoch)
        self.epoch_loop.run()

    def on_advance_end(self) -> None:
        batches = getattr(self.epoch_loop, "batch_progress", None)
        if batches is not None and batches.is_last_batch and not batches.current.completed:
            self._ran_dry = True
            warnings.warn(
                f"The training loader is empty in epoch {self.current_epoch}, so training ends. If it's a generator, "
                "which can be read only once, give an iterable that starts again each time.",
                stacklevel=1,
            )

    def on_run_end(self) -> None:
        self._stop_waiting = False

    def _check_sanity(self) -> None:
        runtime, val_loop = self.trainer, getattr(self.epoch_loop, "val_loop", None)
        if val_loop is not None and runtime.num_sanity_val_steps and any(runtime.num_val_batches):
            with (
                runtime.bus.resume_state.aside(runtime.root_loop),
                runtime.generators.untouched(but=runtime.generators.found()),
                runtime.state.during(RunningStage.SANITY_CHECKING),
            ):
                runtime.bus.machines["sanity_check"].run(val_loop.run)

    def _reopen_epoch(self) -> None:
        for tally in (self.epoch_progress.total, self.epoch_progress.current):
            tally.load_state_dict({name: count - 1 for name, count in tally.state_dict().items()})
        self.epoch_loop.reopen()
