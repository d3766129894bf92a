"""Deciding when to save a checkpoint as training goes."""

from __future__ import annotations

import math
import os
import warnings
from datetime import timedelta
from functools import partial
from time import monotonic
from typing import Any

from stepwell.checkpoints.attempts import attempt
from stepwell.checkpoints.model_checkpoint import intervals, scored_weights
from stepwell.checkpoints.model_checkpoint.rewinding import CheckpointRewinding
from stepwell.checkpoints.model_checkpoint.save_timer import SaveTimer
from stepwell.hooks.hook_override import deciding_hook
from stepwell.metrics import Metrics, moments, scores
from stepwell.orders import Slot
from stepwell_runtime.api import STEP_ENDS, Event, Order, Runtime, fixed_name


class ModelCheckpoint(CheckpointRewinding):
    """Saves after each validation or epoch, and keeps the latest file or the `save_top_k` best by `monitor`.

    docs/checkpoints.md and docs/reference/checkpoints.md describe the arguments.
    """

    #: One that keeps only the latest file, and was given no interval, never goes longer than this without saving.
    LONGEST_GAP = timedelta(minutes=30)

    def __init__(
        self,
        dirpath: str | os.PathLike[str] | None = None,
        filename: str | None = None,
        monitor: str | None = None,
        verbose: bool = False,
        save_last: bool | str | None = None,
        save_top_k: int = 1,
        save_weights_only: bool = False,
        mode: str = "min",
        auto_insert_metric_name: bool = True,
        every_n_train_steps: int | None = None,
        train_time_interval: timedelta | None = None,
        every_n_epochs: int | None = None,
        save_on_train_epoch_end: bool | None = None,
        enable_version_counter: bool = True,
        **unsupported: Any,
    ) -> None:
        intervals.refuse_others(unsupported)
        super().__init__(
            dirpath=dirpath,
            filename=filename,
            monitor=monitor,
            verbose=verbose,
            save_last=save_last,
            save_top_k=save_top_k,
            save_weights_only=save_weights_only,
            mode=mode,
            auto_insert_metric_name=auto_insert_metric_name,
            enable_version_counter=enable_version_counter,
        )
        scores.check_choice("save_on_train_epoch_end", save_on_train_epoch_end, True, False, None)
        intervals.check_intervals(every_n_train_steps, every_n_epochs, train_time_interval)
        self._no_interval = every_n_train_steps is None and every_n_epochs is None and train_time_interval is None
        self.every_n_train_steps = int(every_n_train_steps or 0)
        self.every_n_epochs = 1 if self._no_interval else int(every_n_epochs or 0)
        self.train_time_interval = train_time_interval
        self.save_on_train_epoch_end = save_on_train_epoch_end
        self._save_timer = SaveTimer()

    @property
    def state_key(self) -> str:
        names = ("monitor", "mode", "every_n_train_steps", "every_n_epochs", "train_time_interval")
        return self._generate_state_key(**{name: getattr(self, name) for name in names})

    def subscribe(self, trainer: Runtime) -> None:
        super().subscribe(trainer)
        if moments.fitting(trainer) and not trainer.fast_dev_run:
            handlers = {
                "validation.completed": self._after_validation,
                "train_epoch.completed": self._after_epoch,
                "train.completed": self._after_training,
            }
            moments.listen(trainer, Order.PERSIST, handlers)
            after_batch = dict.fromkeys(STEP_ENDS, partial(self._after_batch, trainer))
            moments.listen(trainer, Order.PERSIST, after_batch, name_only=True)
            self._save_timer.subscribe(trainer, self.state_key)
            if self.monitor is not None and self.save_top_k != 0:
                trainer.require_plugin(Metrics, self)
                moments.listen(trainer, Slot.BEFORE_USER, {"validation.processed": self._copy_scored})
                # Before WeightAveraging takes its average out, which it puts into the files by itself.
                moments.listen(trainer, Slot.BEFORE_PLACE, {"validation.completed": self._narrow_scored})

    def _begin(self, event: Event) -> None:
        super()._begin(event)
        self._unconfirmed = {}
        self._wind_clock()

    def _save(self, trainer: Runtime, judge: bool = True) -> bool:
        save, due = super()._save, list[bool]()
        if not attempt(trainer, "checkpoint", self.dirpath, lambda: due.append(save(trainer, judge)), errors=OSError):
            self._connector(trainer).failed_saves += 1
        if all(due):
            self._wind_clock()
        return all(due)

    def _save_if_scored(self, trainer: Runtime) -> None:
        """Makes up for a save that had to wait for a score."""
        if self._top_k.awaits_score and self._is_scored(trainer, self._score_source(trainer)):
            self._top_k.judged_at = self._top_k.last_at = None
            self._save(trainer)

    @fixed_name("{cls}._copy_scored")
    def _copy_scored(self, event: Event) -> None:
        """The end hooks are yet to be heard, and may take out the weights that the start hooks put in."""
        trainer = event.trainer
        if not trainer.sanity_checking:
            wanted = self._top_k.awaits_score or self.every_n_epochs > 0
            self._scored = (
                scored_weights.copy_of_weights(trainer) if wanted and scored_weights.may_be_swapped(trainer) else {}
            )

    @fixed_name("{cls}._narrow_scored")
    def _narrow_scored(self, event: Event) -> None:
        if not event.trainer.sanity_checking:
            self._scored = scored_weights.since_replaced(event.trainer, self._scored)

    def _wind_clock(self) -> None:
        rolling = self._no_interval and self.monitor is None and self.save_top_k == 1
        interval = self.LONGEST_GAP if rolling else self.train_time_interval
        self._save_timer.set(math.inf if interval is None else monotonic() + interval.total_seconds())

    @fixed_name("{cls}._after_batch")
    def _after_batch(self, trainer: Runtime, event: Event) -> None:
        if self._scored:
            self._scored = {}
        if self.every_n_train_steps:
            step = trainer.global_step
            if step and step % self.every_n_train_steps == 0 and self._may_act(trainer, "on_train_batch_end"):
                self._save(trainer)
        elif self._save_timer.is_due(trainer, monotonic()) and self._may_act(trainer, "on_train_batch_end"):
            self._save(trainer)
            if self._no_interval:
                # The save at the epoch's end is still wanted, even if it comes at this very step.
                self._top_k.judged_at = self._top_k.last_at = None

    @fixed_name("{cls}._after_validation")
    def _after_validation(self, event: Event) -> None:
        trainer = event.trainer
        if trainer.sanity_checking:
            return
        self._top_k.validated_at = moments.batches_done(trainer)
        # One that ends the epoch waits for the schedulers and the epoch's own metrics.
        if moments.epoch_data_ended(trainer):
            return
        self._save_if_scored(trainer)
        if self._epoch_counts(trainer) and not self.save_on_train_epoch_end:
            self._save(trainer)

    @fixed_name("{cls}._after_epoch")
    def _after_epoch(self, event: Event) -> None:
        trainer = event.trainer
        self._save_if_scored(trainer)
        if not self._epoch_counts(trainer):
            return
        validated = self._top_k.validated_at == moments.batches_done(trainer)
        if self.save_on_train_epoch_end or validated:
            self._save(trainer)
        elif self.save_on_train_epoch_end is None:
            if not any(trainer.num_val_batches):
                self._save(trainer)
            elif moments.epoch_cut_short(trainer):
                self._save(trainer, judge=self._has_new_score(trainer))

    @fixed_name("{cls}._after_training")
    def _after_training(self, event: Event) -> None:
        trainer, self._scored = event.trainer, {}
        self._forget_dropped(trainer)
        self._save(trainer, judge=False)
        self._wait(event)
        self._forget_dropped(trainer)
        top_k = self._top_k
        if top_k.awaits_score and top_k.validated_at is not None and not top_k.best_k_models and trainer.is_global_zero:
            warnings.warn(
                f"There is no best checkpoint, since no new {self.monitor!r} came after a save was due. "
                "To save after each validation, leave out save_on_train_epoch_end and the interval.",
                stacklevel=1,
            )

    def _epoch_counts(self, trainer: Runtime) -> bool:
        due = self.every_n_epochs > 0 and (trainer.current_epoch + 1) % self.every_n_epochs == 0
        return due and self._may_act(trainer, deciding_hook(trainer, self.save_on_train_epoch_end))

    def _has_new_score(self, trainer: Runtime) -> bool:
        """False if the score is still that of an earlier validation, and so of other weights."""
        if self.monitor is None:
            return True
        score, before = scores.read_score(self._metrics(trainer), self.monitor), self.current_score
        return score is not None and (before is None or float(score) != float(before))
