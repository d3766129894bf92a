"""One epoch of training, with its schedulers and its validation."""

from __future__ import annotations

from typing import Any

from stepwell.lightning.hooks import Hook, LightningHooks, Step
from stepwell.lightning.loops.calls import Transfer, end_iteration, fixed_children, takes_batch_idx
from stepwell.lightning.loops.evaluation import Evaluation
from stepwell.lightning.loops.manual import Manual
from stepwell.lightning.loops.optimizer import Automatic
from stepwell.lightning.package import is_profiled
from stepwell_runtime.api import Order, TrainingEpochLoop

_NO_BATCH = "train_dataloader yielded None, so that batch is skipped. If this was on purpose, ignore this warning."


@fixed_children
class Epoch(TrainingEpochLoop):
    """The holder says which batches accumulate, when to validate, and when the epoch is done."""

    _SAVED = ("_passed", "_broken_off", "_first_iteration")  # type: ignore[assignment]
    _runtime: Any

    def __init__(self) -> None:
        super().__init__()
        self.batch_loop.optimizer_loop, self.batch_loop.manual_loop = Automatic(), Manual()
        self.val_loop = Evaluation("fit_loop.epoch_loop.val_loop")
        #: The parts of this advance that are behind it, and that a resume must not repeat.
        self._passed: list[str] = []
        #: Whether the data has run out, or a hook has ended the epoch.
        self._broken_off = False
        self._first_iteration: bool | None = None
        self._declined = False
        self._callbacks: list[Any] = []

    @property
    def done(self) -> bool:
        return self._broken_off or self.holder.done

    def run(self, *args: Any, **kwargs: Any) -> Any:
        with self._runtime.trainer.profiler.profile("run_training_epoch"):
            return super().run()

    def reset(self) -> None:
        runtime, trainer = self._runtime, self._runtime.trainer
        self.holder, self._metrics = trainer.fit_loop.epoch_loop, trainer._logger_connector
        self._feed, self._fields = runtime.data.feeds["train"][0], runtime.fields
        self._since_2_1 = trainer._package.version >= (2, 1)
        super().reset()
        if not self.restarting:
            self._passed, self._broken_off = [], False

    def on_run_start(self) -> None:
        runtime, trainer, feed = self._runtime, self._runtime.trainer, self._feed
        if feed.mode == "sequential":
            raise ValueError(
                f'`{type(trainer.fit_loop).__name__}` does not support the `CombinedLoader(mode="sequential")` mode. '
                "Give 'min_size', 'max_size_cycle' or 'max_size'."
            )
        if not feed.in_epoch:
            self.holder.reset()
            self.batch_progress.current.set(self.holder.batch_progress.current.ready)
            feed.begin_epoch(self.holder.on_run_start)
        feed.prepare()
        runtime.optimization.window = trainer.accumulate_grad_batches
        self._subscribe()

    def _subscribe(self) -> None:
        """Also works out the shortest way for each call, from what is overridden now."""
        trainer = self._runtime.trainer
        self._callbacks, self._transfer = list(trainer.callbacks), Transfer(trainer)
        self._takes_index, self._profiled = takes_batch_idx(trainer, "training_step"), is_profiled(trainer)
        self.batch_loop.manual_loop.prepare()  # type: ignore[attr-defined]
        start, owners = "on_train_batch_start", ("callbacks", "module", "strategy")
        self._runtime.require_plugin(LightningHooks).subscribe(
            "train_batch",
            [
                Step("train_batch.ready", self._place_batch, Order.PLACE, durable=True),
                Hook("train_batch.ready", start, self._start_arguments, owners, self._take_answer),
                *self.batch_loop.optimizer_loop.prepare(),  # type: ignore[attr-defined]
                Hook("train_batch.processed", "on_train_batch_end", self._end_arguments),
                Step("train_batch.processed", self._log_batch, Order.DECIDE - 1, durable=True),
            ],
        )

    # A batch.

    def advance(self) -> None:
        holder = self.holder
        if self._runtime.trainer.callbacks != self._callbacks:
            self._subscribe()
        if holder.restarting and not (self._batch_over or self._feed.in_hand) and self._validates_first():
            self.machine.commit()
            self._batch_over = True
            return
        holder.val_loop._restarting = False
        try:
            super().advance()
        except StopIteration:  # From a hook or a step, it ends Lightning's epoch.
            self.machine.commit()
            self._feed.release()
            self._broken_off = True

    def _validates_first(self) -> bool:
        """After one of Lightning's own checkpoints: whether the validation that follows its batch is still due."""
        holder = self.holder
        if not self._validation_is_due():
            return False
        if not hasattr(holder, "restarted_on_last") or holder.val_loop.restarted_mid_evaluation:
            return True
        if holder.restarted_on_last:
            holder._skip_next_val = True
            return True
        holder.val_loop.increment_progress_to_evaluation_end()
        return False

    def _run_batch(self, feed: Any) -> None:
        self._fields.batch_idx = feed.batch_idx
        super()._run_batch(feed)

    def _end_without_batch(self) -> None:
        self._broken_off = True

    def _place_batch(self) -> None:
        fields, feed, progress = self._fields, self._feed, self.holder.batch_progress
        if not feed.hands_out_iterator:
            fields.batch = self._transfer(fields.batch, 0)
        if not feed.repeating:
            progress.is_last_batch = fields.is_last_batch
            progress.increment_ready()
        self._declined = False
        self._metrics.on_batch_start(*(fields.batch, fields.batch_idx)[: 1 if self._since_2_1 else 2])

    def _start_arguments(self) -> tuple[Any, ...] | None:
        fields = self._fields
        return None if fields.batch is None and not self._feed.hands_out_iterator else (fields.batch, fields.batch_idx)

    def _take_answer(self, answer: Any) -> None:
        self._declined = bool(answer == -1)

    def _work_on(self, batch: Any, batch_idx: int) -> Any:
        holder, fields, feed = self.holder, self._fields, self._feed
        if not self._passed:
            outputs = None
            if batch is None and not feed.hands_out_iterator:
                holder._warning_cache.warn(_NO_BATCH)
            elif not self._declined:
                outputs = self._train_on(batch, batch_idx)
            self.machine.commit()
            self._outputs, self._broken_off = outputs, self._declined
            self._passed.append("trained")
            holder.batch_progress.increment_processed()
            if self._declined:
                if self._runtime.trainer._package.version < (2, 6):
                    return None
                holder.batch_progress.is_last_batch = True
        if self._runtime.optimization.schedulers:
            self._step_schedulers("step", plateau=False)
            if holder._num_ready_batches_reached():
                self._step_schedulers("epoch", plateau=False)
        if feed.hands_out_iterator and self._since_2_1:
            fields.batch, fields.batch_idx, _ = feed.last_taken()
            holder.batch_progress.is_last_batch = feed.fetcher.done
        return self._outputs

    def _train_on(self, batch: Any, batch_idx: int) -> Any:
        holder, feed = self.holder, self._feed
        if not feed.repeating:
            holder.batch_progress.increment_started()
        if feed.hands_out_iterator and self._since_2_1:
            self.step_arguments: tuple[Any, ...] = (feed.fetcher.iterator_wrapper,)
        else:
            self.step_arguments = (batch, batch_idx) if self._takes_index else (batch,)
        self._fields.updating = not holder._should_accumulate()
        try:
            if not self._profiled:
                return self.batch_loop.run(batch, batch_idx)
            with self._runtime.trainer.profiler.profile("run_training_batch"):
                return self.batch_loop.run(batch, batch_idx)
        finally:
            self.step_arguments = ()

    def _end_arguments(self) -> tuple[Any, ...] | None:
        fields = self._fields
        return None if self._broken_off else (fields.outputs, fields.batch, fields.batch_idx)

    def _log_batch(self) -> None:
        if not self._broken_off:
            self._metrics.on_batch_end()
            self.holder.batch_progress.increment_completed()
            self._metrics.update_train_step_metrics()

    def _end_window_if_due(self, batch_idx: int) -> None:
        """For a batch that is skipped, which counts all the same."""
        progress, loop = self.holder.batch_progress, self.batch_loop.optimizer_loop
        optimization, fields = self._runtime.optimization, self._fields
        if not self._feed.repeating:
            progress.is_last_batch = fields.is_last_batch
            for state in ("ready", "started", "processed", "completed"):
                getattr(progress, f"increment_{state}")()
        if not self.holder._should_accumulate() and (optimization.accumulating or loop.restarting):
            fields.updating = True
            with optimization.without_training_step():
                loop.run(None, batch_idx)
            self._passed.append("closed")
        if "closed" in self._passed:
            self._step_schedulers("step", plateau=False)
        if self.holder._num_ready_batches_reached():
            self._step_schedulers("epoch", plateau=False)

    def _step_schedulers(self, interval: str, plateau: bool) -> None:
        runtime, part = self._runtime, f"{interval} {plateau}"
        machine = runtime.bus.machines["scheduler_step"]
        if part in self._passed:
            if self._passed[-1] == part:
                machine.resume()
            return
        for each in runtime.optimization.schedulers if runtime.module.automatic_optimization else ():
            if each.interval == interval and each.reduce_on_plateau == plateau:
                if interval == "step" and self.holder._should_accumulate():
                    return
                machine.fields.scheduler, machine.fields.monitor = each.scheduler, each.monitor
                runtime.bus.resume_state.begin_unit("scheduler_step")
                machine.begin(self.holder.update_lr_schedulers, interval, plateau)
                machine.commit()
                self._passed.append(part)
                machine.finish()
                return

    # After a batch.

    def on_advance_end(self) -> None:
        runtime, holder = self._runtime, self.holder
        if self.restarting:
            runtime.bus.machines["skip"].resume()
        if not self._broken_off:
            if runtime.suspension is not None or runtime.bus.resume_state.rewind is not None:
                runtime.honour_suspension()
            self._validate_if_due()
            if runtime.optimization.schedulers:
                self._step_schedulers("step", plateau=True)
            if not holder._should_accumulate():
                holder._batches_that_stepped += 1
            holder._save_loggers_on_train_batch_end()
        end_iteration(holder)
        self._batch_over, self._passed = False, []

    def _validation_is_due(self) -> bool:
        due = self.holder._should_check_val_fx
        return bool(due(self._feed.fetcher) if self._since_2_1 else due())

    def _validate_if_due(self) -> None:
        holder, trainer = self.holder, self._runtime.trainer
        if "validated" in self._passed:
            return
        if "validating" not in self._passed:
            due = self._validation_is_due()
            if getattr(holder, "_skip_next_val", False):
                due = holder._skip_next_val = False
            if not due:
                return
            self._passed.append("validating")
            self._first_iteration = self._metrics._first_loop_iter if self._since_2_1 else None
        trainer.validating = True
        if hasattr(trainer.lightning_module, "on_validation_model_zero_grad") and not holder._should_accumulate():
            trainer._package.call._call_lightning_module_hook(trainer, "on_validation_model_zero_grad")
        if "run" in vars(holder.val_loop) and self._runtime is trainer.runtime:
            trainer._stepwell_run.run_through(holder.val_loop)
        else:
            self.val_loop.run()
        trainer.training = True
        self._passed.append("validated")
        if self._since_2_1:
            self._metrics._first_loop_iter = self._first_iteration

    # The end.

    def on_run_end(self) -> None:
        self._feed.end_epoch()
        if not hasattr(self.holder, "on_iteration_done"):
            self.holder._restarting = False

    def _conclude(self) -> None:
        """After the end hooks, which may log what a plateau scheduler watches."""
        holder, fit = self.holder, self._runtime.trainer.fit_loop
        if not self._passed:
            self._metrics.on_epoch_end()
        if holder._num_ready_batches_reached() and not (fit.restarting and hasattr(fit, "update_restart_stage")):
            self._step_schedulers("epoch", plateau=not fit.restarting)
        # The epoch's values are logged at the step of its last batch.
        holder._batches_that_stepped -= 1
        try:
            self._metrics.update_train_epoch_metrics()
        finally:
            holder._batches_that_stepped += 1
        fit.epoch_progress.increment_completed()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_transfer": None}
