"""One epoch of training, with its schedulers and its validation."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from stepwell_runtime import limits
from stepwell_runtime.errors import MisconfigurationException
from stepwell_runtime.generators import GeneratorStates
from stepwell_runtime.loops.batch import TrainingBatchLoop
from stepwell_runtime.loops.evaluation import EvaluationLoop
from stepwell_runtime.loops.loader import LoaderLoop
from stepwell_runtime.loops.optimizer import OptimizerLoop
from stepwell_runtime.optim.schedulers import step_schedulers
from stepwell_runtime.progress import ShortProgress
from stepwell_runtime.visibility import internal


class TrainingEpochLoop(LoaderLoop):
    """Trains on a batch, and validates if that is due, until the epoch's data ends or training has to stop."""

    name = "train_epoch"
    stage = "train"

    def __init__(self, min_steps: int | None = None, max_steps: int | None = None) -> None:
        super().__init__()
        self.min_steps = limits.minimum("min_steps", min_steps)
        self.max_steps = limits.maximum("max_steps", max_steps)
        self.scheduler_progress = ShortProgress()
        self.batch_loop = TrainingBatchLoop()
        self.val_loop = EvaluationLoop()
        #: Whether the last epoch was stopped before its data ended, so that further training finishes it first.
        self.cut_short = False
        #: Says whether a stop has been asked for and may happen. The loop around this one supplies it.
        self.stop_granted: Callable[[], bool] = bool
        self._optimized = self._ended_without_batch = False
        self._stepped_at: dict[int, int] = {}
        self._validate_every: int | None = None
        self._validating = False
        self._reopened_with: GeneratorStates | None = None

    @property
    def done(self) -> bool:
        if self.ended or self.stop_granted():
            return True
        # A manual step may count several times, and `fast_dev_run` promises a number of batches.
        runtime, limit = self._runtime, self.max_steps
        return limit is not None and limits.reached(runtime.global_step, limit) and not runtime.fast_dev_run

    def reset(self) -> None:
        super().reset()
        schedulers = self.machine.bus.machines["scheduler_step"]
        schedulers.count_in(self.scheduler_progress)
        if self.restarting:
            schedulers.forget_attempt(self.scheduler_progress)
        else:
            self.scheduler_progress.restart()
            self._optimized, self._ended_without_batch, self._stepped_at = False, False, {}
            self._runtime.optimization.accumulating.clear()
        for _, loop in self.batch_loop.walk():
            if isinstance(loop, OptimizerLoop):
                loop.begin_epoch(afresh=not self.restarting)

    @internal
    def reopen(self) -> None:
        """Makes the next `run` take up the epoch that was cut short, as if it had been interrupted there."""
        self.cut_short, self.restarting = False, True
        self._reopened_with = self._runtime.generators.read()
        self.machine.seek(None, {"machine": self.machine.name, "reached": "started", "missed": None, "durable": True})

    def on_run_start(self) -> None:
        super().on_run_start()
        runtime = self._runtime
        if self._reopened_with is not None:
            # The start hooks have been heard a second time, which an unbroken run's weren't.
            runtime.generators.write(self._reopened_with)
            self._reopened_with = None
        runtime.optimization.window = limits.accumulation_at(runtime.accumulate_grad_batches, runtime.current_epoch)
        self._validate_every = self.validation_interval()
        every = runtime.check_val_every_n_epoch
        self._validating = (every is None or (runtime.current_epoch + 1) % every == 0) and any(runtime.num_val_batches)

    def _work_on(self, batch: Any, batch_idx: int) -> Any:
        runtime = self._runtime
        fields, optimization, count = runtime.fields, runtime.optimization, batch_idx + 1
        if not self._optimized:
            fields.updating = count % optimization.window == 0 or fields.is_last_batch or count >= self._size
            if not self.batch_loop.restarting:
                optimization.stepped.clear()
            self._outputs = self.batch_loop.run(batch, batch_idx)
            self._optimized = True
        if optimization.schedulers:
            step_schedulers(runtime, "step", count, self._stepped_at)
        self._optimized = False
        return self._outputs

    def _end_without_batch(self) -> None:
        """Makes the update that the last batch would have made, had it been known to be the last."""
        runtime, count = self._runtime, self.batch_progress.current.completed
        fields, loop = runtime.fields, getattr(self.batch_loop, "optimizer_loop", None)
        self._ended_without_batch = True
        if count % runtime.optimization.window == 0 or not isinstance(loop, OptimizerLoop):
            return
        fields.batch_idx, fields.updating = count - 1, True
        if not self._optimized:
            if not loop.restarting:
                runtime.optimization.stepped.clear()
            loop.close_window(count - 1)
            self._optimized = True
        step_schedulers(runtime, "step", count, self._stepped_at)
        self._optimized = False

    def on_advance_end(self) -> None:
        runtime = self._runtime
        runtime.tracker.unit = None  # Even if this advance had no batch to train on.
        if runtime.suspension is not None:
            runtime.honour_suspension()
        if runtime.optimization.schedulers and self.ended and self.batch_progress.current.completed:
            step_schedulers(runtime, "epoch", runtime.current_epoch + 1, self._stepped_at, plateau=False)
        interrupted = self.restarting and self.val_loop.machine.cut is not None
        if interrupted or (self._validating and self._validation_due(self.ended)):
            self.val_loop.run()
        self._batch_over = False

    def on_run_end(self) -> None:
        self.cut_short = not self.ended
        if self.ended:
            self.feed.end_pass()

    def _conclude(self) -> None:
        # These wait for the end hooks, which may log what they watch.
        if not self.cut_short and self.batch_progress.current.completed:
            step_schedulers(self._runtime, "epoch", self._runtime.current_epoch + 1, self._stepped_at, plateau=True)

    def validation_interval(self) -> int | None:
        """The number of batches between validations. `None` if they come when the epoch's data ends."""
        runtime = self._runtime
        interval, size = runtime.val_check_interval, runtime.num_training_batches
        if interval == 1.0 and isinstance(interval, float):
            return None
        if not any(runtime.num_val_batches) or not size:
            return None
        runtime.data.check_not_shared()
        if isinstance(interval, int):
            if interval > size and runtime.check_val_every_n_epoch is not None:
                raise MisconfigurationException(
                    f"val_check_interval={interval} is more than the {size} batches of an epoch. Give at most "
                    f"{size}, or count across epochs with check_val_every_n_epoch=None."
                )
            return interval
        if isinstance(size, float):
            raise MisconfigurationException(
                f"val_check_interval={interval} is a fraction of an epoch, but the training loader has no length. "
                "Give a number of batches, such as val_check_interval=1000."
            )
        return max(1, int(size * interval))

    def _validation_due(self, ended: bool) -> bool:
        progress = self.batch_progress
        if not progress.current.completed:
            return False
        if self._validate_every is None:
            due = ended
        else:
            counted = progress.total if self._runtime.check_val_every_n_epoch is None else progress.current
            due = counted.completed % self._validate_every == 0 and not self._ended_without_batch
        return due or (not ended and self.stop_granted())

    def position(self) -> dict[str, Any]:
        own = {"cut_short": self.cut_short, "optimized": self._optimized, "stepped_at": dict(self._stepped_at)}
        own["ended_without_batch"] = self._ended_without_batch
        return {**super().position(), **own, "reopened_with": self._reopened_with}

    def seek(self, position: dict[str, Any]) -> None:
        super().seek(position)
        self.cut_short, self._optimized = position["cut_short"], position["optimized"]
        self._stepped_at = dict(position["stepped_at"])
        self._reopened_with = position["reopened_with"]
        self._ended_without_batch = position.get("ended_without_batch", False)
