"""One epoch of training, with its schedulers and its validation."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

from stepwell_runtime import intervals, limits
from stepwell_runtime.data.stream import BatchStream
from stepwell_runtime.errors import MisconfigurationException
from stepwell_runtime.fsm.progress import COUNTED, ShortProgress
from stepwell_runtime.loops.batch import TrainingBatchLoop
from stepwell_runtime.loops.evaluation import EvaluationLoop
from stepwell_runtime.loops.loader import LoaderLoop
from stepwell_runtime.loops.optimizer import OptimizerLoop
from stepwell_runtime.optim.schedulers import step_schedulers
from stepwell_runtime.resume.generators import GeneratorStates
from stepwell_runtime.resume.passes import InterruptedPass
from stepwell_runtime.visibility import internal


class TrainingEpochLoop(LoaderLoop):
    """Trains on a batch, and validates if that is due, until the epoch's data ends or training has to stop."""

    name = "train_epoch"
    stage = "train"
    _SAVED = (
        *("cut_short", "_optimized", "_stepped_at", "_reopened_with", "_ended_without_batch"),
        *("_validated_step", "_validated_time"),
    )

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
        self._validating = self._validating_at_end = False
        self._interval: intervals.Steps | intervals.Seconds | None = None
        #: `global_step` at the epoch's last validation, or else at its start.
        self._validated_step: int | None = None
        #: The clock when the last validation ended, if they go by time.
        self._validated_time: float | None = None
        self._reopened_with: GeneratorStates | None = None

    @property
    def done(self) -> bool:
        return self.ended or self.stop_granted() or (self.max_steps is not None and self._at_max_steps())

    def _at_max_steps(self) -> bool:
        # A manual step may count several times, and `fast_dev_run` promises a number of batches.
        runtime, limit = self._runtime, self.max_steps
        return limit is not None and limits.reached(runtime.global_step, limit) and not runtime.fast_dev_run

    def reset(self) -> None:
        super().reset()
        self.machine.bus.machines["scheduler_step"].count_in(self.scheduler_progress, self.restarting)
        if not self.restarting:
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
        self.machine.await_pass(InterruptedPass())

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
        self._validating_at_end = runtime.validate_at_end and any(runtime.num_val_batches)
        if self._validated_step is None or not self.restarting:
            self._validated_step = runtime.global_step
        if isinstance(self._interval, intervals.Seconds):
            now = runtime.clock.seconds()
            self._validated_time = now if self._validated_time is None else min(now, self._validated_time)

    def _renumber(self, before: int, now: int) -> None:
        super()._renumber(before, now)
        runtime = self._runtime
        for index, config in enumerate(runtime.optimization.schedulers):
            if config.interval == "step" and self._stepped_at.pop(index, None) == before:
                self._stepped_at[index] = now
        if moved := sorted(
            at for epoch, at in runtime.skips if epoch == runtime.current_epoch and at >= min(before, now)
        ):
            warnings.warn(
                f"The rest of this epoch is divided into other batches than before, so the skipped batches {moved} "
                "hold other samples than when they were skipped. If that isn't meant, call unskip_batch for them.",
                stacklevel=1,
            )

    def _run_batch(self, feed: BatchStream) -> None:
        runtime = self._runtime
        if not (runtime.skips and (runtime.current_epoch, runtime.fields.batch_idx) in runtime.skips):
            super()._run_batch(feed)
        elif self._batch_machine.interrupted_pass is None or runtime.bus.resume_state.target is None:
            self._skip_batch(feed)
        else:
            self._skip_the_rest(feed)

    def _work_on(self, batch: Any, batch_idx: int) -> Any:
        runtime = self._runtime
        optimization = runtime.optimization
        if not self._optimized:
            runtime.fields.updating = self._ends_window(batch_idx + 1)
            if not self.batch_loop.restarting:
                optimization.stepped.clear()
            else:
                self._take_up_turn()
            self._outputs = self.batch_loop.run(batch, batch_idx)
            self._optimized = True
        if optimization.schedulers:
            step_schedulers(runtime, "step", batch_idx + 1, self._stepped_at)
        self._optimized = False
        return self._outputs

    def _take_up_turn(self) -> None:
        runtime, machines = self._runtime, self._runtime.bus.machines
        # A turn whose work was done ends as it began, even if the windows now end elsewhere.
        step = machines["optimizer_step"]
        if runtime.module.automatic_optimization and (step.work_was_done or machines["closure"].work_was_done):
            runtime.fields.updating = step.interrupted_pass is not None
        if 0 < len(runtime.optimization.stepped) < len(runtime.optimizers) and self.feed.live:
            reason = "an optimizer had changed the model that its batch was made from (save between batches)"
            runtime.bus.signal("inexact").announce((reason,))

    def _ends_window(self, count: int) -> bool:
        runtime = self._runtime
        return count % runtime.optimization.window == 0 or runtime.fields.is_last_batch or count >= self._size

    def _close_window(self, batch_idx: int) -> None:
        """Makes the update of a window that has no last batch to train on."""
        runtime, loop = self._runtime, getattr(self.batch_loop, "optimizer_loop", None)
        optimization = runtime.optimization
        if not (self._optimized or (loop is not None and loop.restarting)):
            optimization.stepped.clear()
            if not (isinstance(loop, OptimizerLoop) and optimization.accumulating):
                return
        if loop is not None and not self._optimized:
            runtime.fields.batch_idx, runtime.fields.updating = batch_idx, True
            with optimization.without_training_step():
                loop.run(None, batch_idx)
            self._optimized = True
        step_schedulers(runtime, "step", batch_idx + 1, self._stepped_at)
        self._optimized = False

    def _end_without_batch(self) -> None:
        """Makes the update that the last batch would have made, had it been known to be the last."""
        self._ended_without_batch = True
        count, optimization = self.batch_progress.current.completed, self._runtime.optimization
        if count % optimization.window or optimization.accumulating:
            self._close_window(count - 1)

    # Skipping.

    def _skip_the_rest(self, feed: BatchStream) -> None:
        """For a batch that was interrupted after some of its work had been committed."""
        runtime = self._runtime
        warnings.warn(
            f"Batch {runtime.fields.batch_idx} of epoch {runtime.current_epoch} can be skipped only in part, since an "
            "optimizer has already learnt from it. To skip all of it, rewind to a point before it.",
            stacklevel=1,
        )
        with runtime.optimization.without_training_step():
            super()._run_batch(feed)

    def _skip_batch(self, feed: BatchStream) -> None:
        if self._batch_machine.interrupted_pass is not None:
            self._runtime.bus.resume_state.forget_interrupted_passes()
            for _, loop in self.batch_loop.walk():
                loop.restarting = False
        if self._fetch(feed.next_or_nothing):
            self._pass_over(feed)
        else:
            self._end_without_batch()

    def _pass_over(self, feed: BatchStream) -> None:
        fields, skip = self._runtime.fields, self._runtime.bus.machines["skip"]
        fields.batch = None
        skip.begin(self._end_window_if_due, fields.batch_idx)
        skip.commit()
        feed.release()
        self.batch_progress.count(*COUNTED)
        self._batch_over = True
        skip.finish()

    def _end_window_if_due(self, batch_idx: int) -> None:
        if self._ends_window(batch_idx + 1):
            self._close_window(batch_idx)
        else:
            self._runtime.optimization.stepped.clear()

    def on_advance_end(self) -> None:
        runtime, bus = self._runtime, self._runtime.bus
        if self.restarting:
            runtime.fields.batch_idx = self.batch_progress.current.completed - 1
            runtime.fields.is_last_batch = self.batch_progress.is_last_batch
            bus.machines["skip"].resume()
        if runtime.suspension is not None or bus.resume_state.rewind is not None:
            runtime.honour_suspension()
        if runtime.optimization.schedulers and self.ended and self.batch_progress.current.completed:
            step_schedulers(runtime, "epoch", runtime.current_epoch + 1, self._stepped_at, plateau=False)
        interrupted = self.restarting and self.val_loop.machine.interrupted_pass is not None
        if (
            interrupted
            or (self._validating and self._validation_due(self.ended))
            or (self._validating_at_end and self._last_validation_due())
        ):
            self.val_loop.run()
            self._validated_step = runtime.global_step
            if isinstance(self._interval, intervals.Seconds):
                # From its end, so that one that outlasts the interval doesn't follow every batch.
                self._validated_time = runtime.clock.seconds()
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
        """The number of batches between validations. `None` if they go by the epoch's end, by steps or by time."""
        runtime = self._runtime
        interval, size = runtime.val_check_interval, runtime.num_training_batches
        self._interval = None
        if interval == 1.0 and isinstance(interval, float):
            return None
        if not any(runtime.num_val_batches) or not size:
            return None
        runtime.data.check_not_shared()
        if not isinstance(interval, int | float):
            self._interval = intervals.parse("val_check_interval", interval)
            if isinstance(self._interval, intervals.Seconds):
                runtime.clock.share(self._interval.length)
            return None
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
        if self._interval is not None:
            due = self._interval_has_passed(self._interval)
        elif self._validate_every is None:
            due = ended
        else:
            counted = progress.total if self._runtime.check_val_every_n_epoch is None else progress.current
            due = counted.completed % self._validate_every == 0 and not self._ended_without_batch
        return due or (not ended and self.stop_granted())

    def _interval_has_passed(self, interval: intervals.Steps | intervals.Seconds) -> bool:
        runtime = self._runtime
        if isinstance(interval, intervals.Steps):  # A manual step may count several times, and pass the multiple.
            return runtime.global_step // interval.count != (self._validated_step or 0) // interval.count
        return runtime.clock.seconds() - (self._validated_time or 0.0) >= interval.length

    def _last_validation_due(self) -> bool:
        runtime = self._runtime
        if self._ended_without_batch and self._validated_step == runtime.global_step:
            return False  # The batch before was the last, and has had its validation.
        return self._at_max_steps() or (self.ended and limits.reached(runtime.current_epoch + 1, runtime.max_epochs))
