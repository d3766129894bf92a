"""The moments of a `fit` at which the built-in callbacks act."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from stepwell_runtime.state import TrainerFn


def listen(trainer: Any, order: int, handlers: Mapping[str, Callable[[Any], None]]) -> None:
    """Subscribes, for this run, handlers whose state is all in checkpoints."""
    for pattern, handler in handlers.items():
        trainer.on(pattern, handler, order=order, durable=True, this_run=True)


def fitting(trainer: Any) -> bool:
    return trainer.state.fn is TrainerFn.FITTING


def batches_done(trainer: Any) -> int:
    """The training batches so far. Unlike `global_step`, this differs between any two validations."""
    done: int = trainer.machine("train_batch").total.completed
    return done


def epoch_data_ended(trainer: Any) -> bool:
    """Whether the training batch that was last completed is the epoch's last."""
    return bool(getattr(trainer.training_loop.epoch_loop, "ended", False))


def epoch_cut_short(trainer: Any) -> bool:
    """Whether the epoch that has just ended was stopped before its data did."""
    return bool(getattr(trainer.training_loop.epoch_loop, "cut_short", False))
