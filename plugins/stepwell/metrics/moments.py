"""The moments of a `fit` at which the built-in callbacks act."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, TypeVar, cast

from stepwell_runtime.api import Runtime, TrainerFn

_Answer = TypeVar("_Answer")


def listen(
    trainer: Runtime, order: int, handlers: Mapping[str, Callable[[Any], None]], name_only: bool = False
) -> None:
    """Subscribes, for this run, handlers whose state is all in checkpoints."""
    for pattern, handler in handlers.items():
        trainer.on(pattern, handler, order=order, durable=True, this_run=True, name_only=name_only)


def ask_rank_zero(trainer: Runtime, question: Callable[[], _Answer]) -> _Answer:
    """Rank 0's answer, on all ranks. Only it writes, so only it knows what is on the disk, or on its way there."""
    return cast(_Answer, trainer.ranks.broadcast(question() if trainer.is_global_zero else None))


def fitting(trainer: Runtime) -> bool:
    return trainer.state.fn is TrainerFn.FITTING


def batches_done(trainer: Runtime) -> int:
    """The training batches so far. Unlike `global_step`, this differs between any two validations."""
    done: int = trainer.machine("train_batch").total.completed
    return done


def epoch_data_ended(trainer: Runtime) -> bool:
    """Whether the training batch that was last completed is the epoch's last."""
    return bool(getattr(trainer.training_loop.epoch_loop, "ended", False))


def epoch_cut_short(trainer: Runtime) -> bool:
    """Whether the epoch that has just ended was stopped before its data did."""
    return bool(getattr(trainer.training_loop.epoch_loop, "cut_short", False))
