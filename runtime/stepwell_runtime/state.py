"""What a runtime was asked to do, and how that is going."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import Enum
from typing import Any


class _Text(str, Enum):
    def __str__(self) -> str:
        return str(self.value)


class TrainerFn(_Text):
    """The call that started a run."""

    FITTING = "fit"
    VALIDATING = "validate"
    TESTING = "test"
    PREDICTING = "predict"


class RunningStage(_Text):
    """The kind of batches that are running."""

    TRAINING = "train"
    SANITY_CHECKING = "sanity_check"
    VALIDATING = "validate"
    TESTING = "test"
    PREDICTING = "predict"


class TrainerStatus(_Text):
    """Whether a run has begun, and how it ended."""

    INITIALIZING = "initializing"
    RUNNING = "running"
    FINISHED = "finished"
    SUSPENDED = "suspended"
    INTERRUPTED = "interrupted"


@dataclass
class TrainerState:
    """`trainer.state`. `fn` and `stage` are `None` outside a run."""

    status: TrainerStatus = TrainerStatus.INITIALIZING
    fn: TrainerFn | None = None
    stage: RunningStage | None = None

    @property
    def finished(self) -> bool:
        return self.status is TrainerStatus.FINISHED

    @contextmanager
    def during(self, stage: RunningStage) -> Iterator[None]:
        outer, self.stage = self.stage, stage
        try:
            yield
        finally:
            self.stage = outer


@dataclass(frozen=True)
class RunOptions:
    """The arguments of one call of `fit`, `validate`, `test` or `predict`.

    A subscriber to `run.ready` changes them with `event.options = dataclasses.replace(event.options, ...)`.
    """

    fn: TrainerFn
    #: `None` when the call named no module, and the runtime's last one is used.
    module: Any = None
    #: The loaders given in the call, by stage: "train", "validation", "test" or "predict".
    loaders: dict[str, Any] = field(default_factory=dict)
    datamodule: Any = None
    #: The plugin that will load it sets this to `None`. A run refuses to start with a path that nobody took.
    ckpt_path: Any = None
    weights_only: bool = True
    verbose: bool = True
    return_predictions: bool | None = None
