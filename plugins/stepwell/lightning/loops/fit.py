"""All the training of a `fit`."""

from __future__ import annotations

from typing import Any

import torch

from stepwell.lightning.hooks import Hook, LightningHooks, Step
from stepwell.lightning.loops.calls import end_iteration, fixed_children
from stepwell.lightning.loops.epoch import Epoch
from stepwell_runtime.api import FitLoop, Loop, Order, RunningStage


@fixed_children
class Fit(FitLoop):
    """The holder says when training is done."""

    _runtime: Any

    def __init__(self) -> None:
        super().__init__()
        self.epoch_loop = Epoch()

    @property
    def holder(self) -> Any:
        return self._runtime.trainer.fit_loop

    @property
    def done(self) -> bool:
        return bool(self.holder.done)

    @property
    def skip(self) -> bool:
        return bool(self.holder.skip)

    def run(self, *args: Any, **kwargs: Any) -> Any:
        runtime = self._runtime
        runtime.trainer.training = True  # A rewind may have come from inside a validation.
        if not (runtime.resuming and self.holder._combined_loader is not None):
            self.holder.setup_data()
        self._subscribe()
        with runtime.state.during(RunningStage.TRAINING):
            return Loop.run(self)

    def _subscribe(self) -> None:
        self._runtime.require_plugin(LightningHooks).subscribe(
            "train",
            [
                Step("train.ready", self._start_training),
                Step("train_epoch.ready", self._start_epoch),
                Step("train_epoch.processed", self._count_epoch, Order.PLACE, durable=True),
                Hook("train_epoch.processed", "on_train_epoch_end", tuple, ("others", "module", "monitors")),
                Step("train.processed", self._end_training),
            ],
        )

    def reset(self) -> None:
        super().reset()
        if self._runtime.resuming:
            torch.set_grad_enabled(True)
        else:
            self.holder.reset()

    def on_run_start(self) -> None:
        pass

    def advance(self) -> None:
        self._subscribe()
        try:
            self.epoch_loop.run()
        except StopIteration:  # From a hook, it ends Lightning's training.
            self._runtime.should_stop = True

    def on_advance_end(self) -> None:
        end_iteration(self.holder)

    def on_run_end(self) -> None:
        self.holder._restarting = False

    def _start_training(self) -> None:
        self.holder.on_run_start()

    def _start_epoch(self) -> None:
        self.holder.on_advance_start()

    def _count_epoch(self) -> None:
        self._runtime.trainer._logger_connector.epoch_end_reached()
        self.holder.epoch_progress.increment_processed()

    def _end_training(self) -> None:
        self.holder.on_run_end()
