"""The moments of a `fit` at which the built-in callbacks act."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from stepwell.metrics.ranks import several_ranks
from stepwell_runtime.api import TrainerFn

_Answer = TypeVar("_Answer")


def listen(trainer: Any, order: int, handlers: Mapping[str, Callable[[Any], None]], name_only: bool = False) -> None:
    """Subscribes, for this run, handlers whose state is all in checkpoints."""
    for pattern, handler in handlers.items():
        trainer.on(pattern, handler, order=order, durable=True, this_run=True, name_only=name_only)


def ask_rank_zero(trainer: Any, question: Callable[[], _Answer]) -> _Answer:
    """Rank 0's answer, on all ranks. Only it writes, so only it knows what is on the disk, or on its way there."""
    if not several_ranks(trainer):
        return question()
    answer: _Answer = trainer.strategy.broadcast(question() if trainer.is_global_zero else None)
    return answer


def ask_all_ranks(trainer: Any, own: _Answer, label: str) -> list[_Answer]:
    """Each rank's `own`, on all ranks."""
    answers: list[_Answer] = trainer.strategy.exchange(own, label) if several_ranks(trainer) else [own]
    return answers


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
