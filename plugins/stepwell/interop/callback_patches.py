"""Corrections to those of Lightning's callbacks that count on Lightning's loops."""

from __future__ import annotations

import logging
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from stepwell.orders import Slot
from stepwell_runtime.api import Event, MisconfigurationException, fixed_name

if TYPE_CHECKING:
    from stepwell.trainer import Trainer

if TYPE_CHECKING:
    _Theirs = Any
else:
    _Theirs = object

log = logging.getLogger("stepwell")

_LEFT_UNFINISHED = ("run.failed", "run.suspended")


class Stopping(_Theirs):  # type: ignore[misc]
    """An `EarlyStopping` that had ended its run ends the resumed one too, unless it has been given more patience."""

    patience: int

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict({**state_dict, "patience": self.patience})

    def subscribe(self, trainer: Trainer) -> None:
        trainer.on("train.started", self._stop_again, durable=True, this_run=True)

    @fixed_name("{cls}._stop_again")
    def _stop_again(self, event: Event) -> None:
        reason = getattr(getattr(self, "stopping_reason", None), "name", "NOT_STOPPED")
        ended = self.wait_count >= max(self.patience, 1) or reason not in ("NOT_STOPPED", "PATIENCE_EXHAUSTED")
        if ended and event.trainer.ckpt_path is not None:
            log.info("This checkpoint's training had been stopped early. Change EarlyStopping to train on.")
            event.trainer.should_stop = True


class Accumulation:
    """A `GradientAccumulationScheduler` refuses to start if it finds the trainer's flag set, even by itself."""

    def subscribe(self, trainer: Trainer) -> None:
        given = trainer.accumulate_grad_batches

        def put_back(event: Event) -> None:
            trainer.accumulate_grad_batches = given

        for signal in ("going_back", *_LEFT_UNFINISHED):
            trainer.on(signal, put_back, durable=True, this_run=True)


class StochasticAveraging(_Theirs):  # type: ignore[misc]
    """`StochasticWeightAveraging` swaps the scheduler, and adds an epoch without gradients for BatchNorm."""

    _configs_as_made: list[Any]
    _average_model: Any

    def subscribe(self, trainer: Trainer) -> None:
        if trainer.world_size > 1 and trainer.strategy.name == "fsdp":
            raise MisconfigurationException(
                "StochasticWeightAveraging needs the whole weights in each process, and strategy='fsdp' shards them. "
                "Leave the callback out, or give strategy='ddp'."
            )
        trainer.fit_loop._skip_backward, trainer.fit_loop.max_batches = False, 0
        self._accumulate_grad_batches = getattr(self, "_accumulate_grad_batches", trainer.accumulate_grad_batches)
        trainer.bus.around("backward", _unless_skipped, this_run=True)
        self._loaded: dict[str, Any] | None = None
        on = partial(trainer.on, durable=True, this_run=True)
        for signal in ("going_back", *_LEFT_UNFINISHED):
            on(signal, self._undo_changes)
        on("restore.ready", self._leave_schedulers_as_made)
        on("restore.completed", self._swap_scheduler_again)
        if "checkpoint_loaded" in trainer.bus.namespace:
            on("checkpoint_loaded", self._note_checkpoint, order=Slot.PREPARE)

    def setup(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        average = self._average_model
        super().setup(trainer, pl_module, stage)
        if self._initialized and trainer.next_position is not None:  # A second `fit` goes on with it.
            self._average_model = average

    def _undo_changes(self, event: Event) -> None:
        """Those that the hooks have made outside the state, so that a rewind or a second `fit` begins as a resume."""
        trainer, loop = event.trainer, event.trainer.fit_loop
        loop._skip_backward = False
        if self.momenta:
            trainer.accumulate_grad_batches = self._accumulate_grad_batches
            self.reset_momenta()
        if self._model_contains_batch_norm and self._max_epochs != -1:
            # It adds its epoch in `on_fit_start`, which a rewind doesn't repeat.
            loop.max_epochs = self._max_epochs + (event.name == "going_back")

    def _note_checkpoint(self, event: Any) -> None:
        if event.resuming:
            self._loaded = event.checkpoint
            self._initialized, self._swa_scheduler, self.n_averaged = False, None, None

    def _leave_schedulers_as_made(self, event: Any) -> None:
        trainer = event.trainer
        if event.point is None:
            self._configs_as_made = list(trainer.lr_scheduler_configs)
        trainer.lr_scheduler_configs[:] = self._configs_as_made
        if self._loaded is not None and self._scheduler_state is not None:
            self._loaded["lr_schedulers"] = [config.scheduler.state_dict() for config in self._configs_as_made]

    def _clear_schedulers(self, trainer: Trainer) -> None:
        """The module's scheduler stays until all is restored, or the resume would seem to have other settings."""

    def _swap_scheduler_again(self, event: Event) -> None:
        """Lightning's would wait for an epoch's start, which a resume may be past."""
        trainer, loaded, self._loaded = event.trainer, self._loaded, None
        if loaded is None or self._scheduler_state is None:
            return
        rates = [(group, group["lr"]) for group in trainer.optimizers[0].param_groups]
        epoch, trainer.current_epoch, self._initialized = trainer.current_epoch, self.swa_start, False
        self._start_epoch(trainer, event.module)
        trainer.current_epoch = epoch
        for group, rate in rates:  # Making a scheduler takes a step.
            group["lr"] = rate

    def _start_epoch(self, trainer: Trainer, pl_module: Any) -> None:
        trainer.fit_loop.max_batches = trainer.num_training_batches
        super().on_train_epoch_start(trainer, pl_module)
        for config in trainer.lr_scheduler_configs:
            vars(config).setdefault("optimizer_idx", 0)

    on_train_epoch_start = _start_epoch

    def on_train_end(self, trainer: Trainer, pl_module: Any) -> None:
        trainer.current_epoch += 1  # Lightning has counted on by now.
        try:
            super().on_train_end(trainer, pl_module)
        finally:
            trainer.current_epoch -= 1


def _unless_skipped(event: Event, work: Callable[[], Any]) -> Any:
    return None if event.trainer.fit_loop._skip_backward else work()


class RateMonitor(_Theirs):  # type: ignore[misc]
    """A `LearningRateMonitor` gives the loggers nothing for the start hooks that a resume calls a second time."""

    def _extract_stats(self, trainer: Trainer, interval: str) -> Any:
        stats = super()._extract_stats(trainer, interval)
        return {} if trainer.resuming else stats


class Pruning:
    def subscribe(self, trainer: Trainer) -> None:
        trainer.on("train.ready", _say_masks_are_lost, durable=True, this_run=True)


@fixed_name("_say_masks_are_lost")
def _say_masks_are_lost(event: Event) -> None:
    reason = "ModelPruning leaves its masks out of checkpoints (prune with torch.nn.utils.prune in the module instead)"
    event.trainer.bus.send("inexact", reason=reason)
