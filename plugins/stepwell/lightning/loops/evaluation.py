"""Validation, testing and prediction. Unlike in `stepwell.Trainer`, a validation moves the random generators."""

from __future__ import annotations

from operator import attrgetter
from typing import Any

from stepwell.lightning.hooks import Hook, LightningHooks, Step
from stepwell.lightning.loops.calls import Transfer, end_iteration, fixed_children, step_caller, takes_batch_idx
from stepwell.lightning.parts import logging_in_parts
from stepwell_runtime.api import EvaluationEpochLoop, EvaluationLoop, Loop, Order, RunningStage

_STAGES = {"validation": RunningStage.VALIDATING, "test": RunningStage.TESTING, "predict": RunningStage.PREDICTING}
_NO_PREDICTION = "predict returned None, so None is what is kept. If it was on purpose, ignore this warning."


@fixed_children
class Batches(EvaluationEpochLoop):
    """The batches of all of a stage's loaders in one pass, since Lightning reads them through one fetcher."""

    _runtime: Any
    holder: Any

    @property
    def done(self) -> bool:
        return self._ran_out

    def on_run_start(self) -> None:
        runtime, trainer, stage = self._runtime, self._runtime.trainer, self.stage
        self._feed, self._fields, self._metrics = (
            runtime.data.feeds[stage][0],
            runtime.fields,
            trainer._logger_connector,
        )
        self._since_2_1 = trainer._package.version >= (2, 1)
        self._ran_out, self._loader = False, 0
        self._transfer, self._call = Transfer(trainer), step_caller(trainer, f"{stage}_step")
        self._takes_index = not self._since_2_1 or takes_batch_idx(trainer, f"{stage}_step")
        self._several = self._feed.mode == "sequential" and self.holder.num_dataloaders > 1
        self._feed.prepare()
        runtime.require_plugin(LightningHooks).subscribe(
            f"{stage}_batch",
            [
                Step(f"{stage}_batch.ready", self._place_batch, Order.PLACE, durable=True),
                Hook(f"{stage}_batch.ready", f"on_{stage}_batch_start", self._start_arguments),
                Hook(f"{stage}_batch.processed", f"on_{stage}_batch_end", self._end_arguments),
                Step(f"{stage}_batch.processed", self._log_batch, Order.DECIDE - 1, durable=True),
            ],
        )

    def advance(self) -> None:
        try:
            super().advance()
        except StopIteration:  # From a hook or a step, it ends Lightning's pass.
            self._ran_out = True
        end_iteration(self.holder)

    def _end_without_batch(self) -> None:
        self._ran_out = True

    def _place_batch(self) -> None:
        fields, holder = self._fields, self.holder
        _, fields.batch_idx, fields.dataloader_idx = self._feed.last_taken()
        if fields.dataloader_idx != self._loader:
            self._end_loader()
            self._loader = fields.dataloader_idx
        holder.batch_progress.is_last_batch = fields.is_last_batch
        if not (self._feed.hands_out_iterator and self._since_2_1):
            fields.batch = self._transfer(fields.batch, fields.dataloader_idx)
        holder.batch_progress.increment_ready()
        self._begin_batch()

    def _begin_batch(self) -> None:
        batch, batch_idx, *loader = self._start_arguments()
        self._metrics.on_batch_start(batch, *(loader if self._since_2_1 else (batch_idx, *loader)))

    def _end_loader(self) -> None:
        self.holder._store_dataloader_outputs()

    def _start_arguments(self) -> tuple[Any, ...]:
        fields = self._fields
        return (fields.batch, fields.batch_idx, fields.dataloader_idx)[: 2 + self._several]

    def _end_arguments(self) -> tuple[Any, ...]:
        return self._fields.outputs, *self._start_arguments()

    def _work_on(self, batch: Any, batch_idx: int) -> Any:
        fields, forward, progress = self._fields, self._runtime.bus.machines["forward"], self.holder.batch_progress
        fields.optimizer = fields.optimizer_idx = None
        fields.updating, args = False, self._start_arguments()
        if reads_itself := self._feed.hands_out_iterator and self._since_2_1:
            args = (self._feed.fetcher.iterator_wrapper,)
        elif not self._takes_index:
            args = (batch, *args[2:])
        progress.increment_started()
        fields.outputs = forward.begin(self._call_whole_or_parts, *args)
        forward.finish()
        progress.increment_processed()
        if reads_itself:
            fields.batch, fields.batch_idx, fields.dataloader_idx = self._feed.last_taken()
        return fields.outputs

    def _call_whole_or_parts(self, *args: Any) -> Any:
        if (parts := self._runtime.parts) is None:
            return self._call(*args)
        with logging_in_parts(self._runtime.trainer, parts):
            return parts.join(parts.run(self._fields, lambda _: self._call(self._fields.batch, *args[1:])))

    def _log_batch(self) -> None:
        holder, loader = self.holder, self._fields.dataloader_idx
        self._metrics.on_batch_end()
        holder.batch_progress.increment_completed()
        if not self._runtime.trainer.sanity_checking:
            holder._has_run = True
            self._metrics.update_eval_step_metrics(holder._seen_batches_per_dataloader[loader])
            holder._seen_batches_per_dataloader[loader] += 1

    def on_run_end(self) -> None:
        self._end_loader()
        self._feed.end_epoch()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_transfer": None, "_call": None}


@fixed_children
class PredictionBatches(Batches):
    stage = "predict"

    def _begin_batch(self) -> None:
        fields, holder = self._fields, self.holder
        self._keeps = holder._return_predictions
        if not (self._feed.hands_out_iterator and self._since_2_1):
            self._keeps |= holder._store_data_for_prediction_writer(fields.batch_idx, fields.dataloader_idx)

    def _end_loader(self) -> None:
        pass

    def _work_on(self, batch: Any, batch_idx: int) -> Any:
        if (prediction := super()._work_on(batch, batch_idx)) is None:
            self.holder._warning_cache.warn(_NO_PREDICTION)
        return prediction

    def _log_batch(self) -> None:
        self.holder.batch_progress.increment_completed()
        if self._keeps:
            move = self._runtime.trainer._package.module("utilities").move_data_to_device
            self.holder._predictions[self._fields.dataloader_idx].append(move(self._fields.outputs, "cpu"))


@fixed_children
class Evaluation(EvaluationLoop):
    """`path` leads from the trainer to the holder."""

    _runtime: Any

    def __init__(self, path: str) -> None:
        super().__init__()
        self.epoch_loop: Batches = Batches()
        self._path = path
        self._results: Any = None

    @property
    def holder(self) -> Any:
        return attrgetter(self._path)(self._runtime.trainer)

    @property
    def done(self) -> bool:
        return self.dataloader_progress.current.completed > 0

    @property
    def skip(self) -> bool:
        return False

    def run(self, *args: Any, **kwargs: Any) -> Any:
        without_gradients = self._runtime.trainer._package.loop_utilities._no_grad_context
        return without_gradients(self._run_for)(self.holder)

    def _run_for(self, holder: Any) -> Any:
        runtime, self.epoch_loop.holder = self._runtime, holder
        if self.machine.interrupted_pass is None:
            holder.setup_data()
            if holder.skip:
                return self.on_skip()
            for _, loop in self.walk():
                loop.restarting = False
        steps: list[Hook | Step] = [Step(f"{self.name}.ready", self._start), Step(f"{self.name}.processed", self._end)]
        runtime.require_plugin(LightningHooks).subscribe(self.name, steps)
        with runtime.state.during(RunningStage.SANITY_CHECKING if runtime.sanity_checking else _STAGES[self.stage]):
            Loop.run(self)
        results, self._results = self._results, None
        return results

    def on_skip(self) -> Any:
        return []

    def reset(self) -> None:
        self.epoch_loop.machine.count_in(self.dataloader_progress, self.restarting)
        if not self.machine.work_was_done:
            self.dataloader_progress.restart()
            self.holder.reset()

    def advance(self) -> None:
        self.epoch_loop.run()

    def _start(self) -> None:
        self.holder.on_run_start()

    def _end(self) -> None:
        self._results = self.holder.on_run_end()


@fixed_children
class Prediction(Evaluation):
    stage = "predict"

    def __init__(self, path: str) -> None:
        super().__init__(path)
        self.epoch_loop = PredictionBatches()

    def on_skip(self) -> Any:
        return None
