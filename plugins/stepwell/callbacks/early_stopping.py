"""Ending training when a metric no longer improves."""

from __future__ import annotations

import logging
import math
import warnings
from numbers import Real
from typing import Any

from torch import Tensor

from stepwell.hooks.hook_override import OverridableCallback, deciding_hook
from stepwell.metrics import Metrics, moments, scores
from stepwell_runtime.api import Event, MisconfigurationException, Order, Runtime, fixed_name, whole_number

log = logging.getLogger("stepwell")


class _NotLogged(MisconfigurationException, RuntimeError):
    """A mistake in the settings, which code written for Lightning catches as a `RuntimeError`."""


class EarlyStopping(OverridableCallback):
    """Asks for a stop once `monitor` has failed to improve by more than `min_delta` in `patience` checks in a row.

    It checks after each validation, or at the end of each epoch if `check_on_train_epoch_end` says so or there is
    no validation. A score counts once, however many checks see it. docs/hooks.md describes the other arguments.
    """

    def __init__(
        self,
        monitor: str,
        min_delta: float = 0.0,
        patience: int = 3,
        verbose: bool = False,
        mode: str = "min",
        strict: bool = True,
        check_finite: bool = True,
        stopping_threshold: float | None = None,
        divergence_threshold: float | None = None,
        check_on_train_epoch_end: bool | None = None,
        log_rank_zero_only: bool = False,
    ) -> None:
        super().__init__()
        scores.check_monitor(monitor)
        scores.check_choice("mode", mode, "min", "max")
        scores.check_choice("check_on_train_epoch_end", check_on_train_epoch_end, True, False, None)
        self.monitor, self.mode, self.verbose, self.strict = monitor, mode, verbose, strict
        self.min_delta = _number("min_delta", min_delta)
        self.patience = whole_number("patience", patience, 0)
        self.check_finite, self.check_on_train_epoch_end = check_finite, check_on_train_epoch_end
        self.stopping_threshold, self.divergence_threshold = (
            None if value is None else _number(f"{name}_threshold", value)
            for name, value in (("stopping", stopping_threshold), ("divergence", divergence_threshold))
        )
        self.log_rank_zero_only = log_rank_zero_only
        self._take({})
        self._loaded = False

    @property
    def state_key(self) -> str:
        return self._generate_state_key(monitor=self.monitor, mode=self.mode)

    def state_dict(self) -> dict[str, Any]:
        return {
            "version": 1,
            "wait_count": self.wait_count,
            "stopped_epoch": self.stopped_epoch,
            "best_score": self.best_score,
            "score": self._score,
            "checked_at": self._checked_at,
            "validated_at": self._validated_at,
            "passed": dict(self._passed),
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._take(state_dict)
        self._loaded = True

    def _take(self, state: dict[str, Any]) -> None:
        self.wait_count: int = state.get("wait_count", 0)
        self.stopped_epoch: int = state.get("stopped_epoch", 0)
        self.best_score: Tensor = state.get("best_score", scores.worst_score(self.mode))
        self._score: float | None = state.get("score")
        #: The training batches that had been done at the latest check, and at the latest validation.
        self._checked_at: int | None = state.get("checked_at")
        self._validated_at: int | None = state.get("validated_at")
        self._passed = dict(state.get("passed", {}))

    def subscribe(self, trainer: Runtime) -> None:
        if moments.fitting(trainer) and not trainer.fast_dev_run:
            trainer.require_plugin(Metrics, self)
            handlers = {
                "train.started": self._begin,
                "validation.completed": self._after_validation,
                "train_epoch.completed": self._after_epoch,
            }
            moments.listen(trainer, Order.DECIDE, handlers)

    @fixed_name("{cls}._begin")
    def _begin(self, event: Event) -> None:
        trainer = event.trainer
        if self._loaded:
            # A periodic checkpoint holds no request to stop, so that a run with more patience can go on from it.
            if (reason := self._reason_to_stop()) is not None:
                log.info("This checkpoint's training had ended: %s. Change EarlyStopping to train on.", reason)
                trainer.should_stop = True
        elif trainer.global_step == 0 and self._checked_at is not None:
            self._take({})
        self._loaded = False

    @fixed_name("{cls}._after_validation")
    def _after_validation(self, event: Event) -> None:
        trainer = event.trainer
        if trainer.sanity_checking or self.check_on_train_epoch_end:
            return
        self._validated_at = moments.batches_done(trainer)
        # One that ends the epoch waits for the epoch's own metrics, since `monitor` may be among them.
        if self.check_on_train_epoch_end is False or not moments.epoch_data_ended(trainer):
            self._check(trainer)

    @fixed_name("{cls}._after_epoch")
    def _after_epoch(self, event: Event) -> None:
        trainer = event.trainer
        validated = self._validated_at == moments.batches_done(trainer)
        if self.check_on_train_epoch_end or validated or not any(trainer.num_val_batches):
            self._check(trainer)

    def _check(self, trainer: Runtime) -> None:
        if self._may_act(trainer, deciding_hook(trainer, self.check_on_train_epoch_end)):
            self._run_early_stopping_check(trainer)

    def _run_early_stopping_check(self, trainer: Runtime) -> None:
        """Subclasses written for Lightning call it by this name, to check at a moment of their own."""
        done = moments.batches_done(trainer)
        if done == self._checked_at or trainer.sanity_checking:
            return
        logged = trainer.require_plugin(Metrics, self)
        metrics, is_new = logged.watch(logged.callback_metrics, self.monitor, self, self.state_key)
        score = scores.read_score(metrics, self.monitor)
        if score is None and self.strict:
            raise _NotLogged(scores.not_logged(self, self.monitor, metrics))
        self._checked_at = done
        if score is None:
            warnings.warn(scores.not_logged(self, self.monitor, metrics), RuntimeWarning, stacklevel=1)
            return
        if not is_new:
            return
        self._score = float(score)
        if scores.improves(score, self.best_score, self.mode, self.min_delta):
            self.best_score, self.wait_count = score, 0
            self._report(trainer, f"{self.monitor!r} improved to {self._score:.5g}.")
        else:
            self.wait_count += 1
        if (reason := self._reason_to_stop()) is not None:
            trainer.should_stop, self.stopped_epoch = True, trainer.current_epoch
            self._report(trainer, f"Stopping early: {reason}.")

    def _reason_to_stop(self) -> str | None:
        score, sign = self._score, 1 if self.mode == "min" else -1
        if score is None:
            return None
        now = f"{self.monitor!r} is {score:.5g}"
        if self.check_finite and not math.isfinite(score):
            return now
        if self.stopping_threshold is not None and scores.improves(score, self.stopping_threshold, self.mode):
            return f"{now}, which is better than stopping_threshold={self.stopping_threshold}"
        if self.divergence_threshold is not None and sign * score > sign * self.divergence_threshold:
            return f"{now}, which is worse than divergence_threshold={self.divergence_threshold}"
        if self.wait_count >= max(self.patience, 1):
            return f"{self.monitor!r} hasn't improved on {float(self.best_score):.5g} in {self.wait_count} checks"
        return None

    def _report(self, trainer: Runtime, message: str) -> None:
        if self.verbose and (trainer.is_global_zero or not self.log_rank_zero_only):
            log.info("%s", message)


def _number(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, Real | Tensor) or math.isnan(value):
        raise MisconfigurationException(f"{name}={value!r} isn't a number. Give one such as 0.01.")
    return float(value)
