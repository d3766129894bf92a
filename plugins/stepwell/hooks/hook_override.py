"""Letting a subclass hold back a built-in callback by overriding a hook, as it can in Lightning."""

from __future__ import annotations

from typing import Any

from stepwell.hooks import Callback
from stepwell_runtime.api import Runtime, overridden, placeholder


class OverridableCallback(Callback):
    """A callback that acts after the hooks. If the hook of that moment is overridden, only when it calls `super()`."""

    def __init__(self) -> None:
        super().__init__()
        #: For each hook, the training batches so far when it last got here. A resume can come before the act.
        self._passed: dict[str, int] = {}

    @placeholder
    def on_train_batch_end(self, trainer: Runtime, *args: Any, **kwargs: Any) -> None:
        self._passed["on_train_batch_end"] = _batches(trainer)

    @placeholder
    def on_validation_end(self, trainer: Runtime, pl_module: Any) -> None:
        self._passed["on_validation_end"] = _batches(trainer)

    @placeholder
    def on_train_epoch_end(self, trainer: Runtime, pl_module: Any) -> None:
        self._passed["on_train_epoch_end"] = _batches(trainer)

    def _may_act(self, trainer: Runtime, hook: str) -> bool:
        if not overridden(self, hook):
            return True
        passed = self._passed.get(hook) == _batches(trainer)
        return any(trainer.ranks.exchange(passed, f"{hook}'s super()"))


def deciding_hook(trainer: Runtime, on_train_epoch_end: bool | None) -> str:
    """The hook in which Lightning acts on a validation or an epoch, and which subclasses therefore override."""
    if on_train_epoch_end is None:
        interval = trainer.val_check_interval
        once_an_epoch = isinstance(interval, float) and interval == 1 and trainer.check_val_every_n_epoch == 1
        on_train_epoch_end = once_an_epoch or not any(trainer.num_val_batches)
    return "on_train_epoch_end" if on_train_epoch_end else "on_validation_end"


def _batches(trainer: Runtime) -> int:
    processed: int = trainer.machine("train_batch").total.processed
    return processed
