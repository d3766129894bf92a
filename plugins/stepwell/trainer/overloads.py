"""The event of each signal, for type checkers, which alone import this file. `python docs/generate.py` writes it."""

# fmt: off
# ruff: noqa: E501, I001
# mypy: disable-error-code="overload-overlap, performance-limit"
# pyright: reportOverlappingOverload=false

from collections.abc import Callable
from typing import Any, Literal, Protocol, TypeAlias, TypeVar, overload

from typing_extensions import Unpack

from stepwell.checkpoints.events import CheckpointEvent
from stepwell.checkpoints.events import LoadEvent
from stepwell.checkpoints.events import SearchEvent
from stepwell.healing.incidents import IncidentEvent
from stepwell.loggers.events import LoggedEvent
from stepwell.metrics.reading import ReadingEvent
from stepwell.strategies.votes import VoteEvent
from stepwell_runtime.api import BackwardEvent
from stepwell_runtime.api import BatchEvent
from stepwell_runtime.api import ClosureEvent
from stepwell_runtime.api import Decorator
from stepwell_runtime.api import Event
from stepwell_runtime.api import FetchEvent
from stepwell_runtime.api import ForwardEvent
from stepwell_runtime.api import InexactEvent
from stepwell_runtime.api import LeavingEvent
from stepwell_runtime.api import LoadErrorEvent
from stepwell_runtime.api import LoaderEvent
from stepwell_runtime.api import LogEvent
from stepwell_runtime.api import Mismatch
from stepwell_runtime.api import OptimizerEvent
from stepwell_runtime.api import Options
from stepwell_runtime.api import OutputErrorEvent
from stepwell_runtime.api import RestoreEvent
from stepwell_runtime.api import RestorePointEvent
from stepwell_runtime.api import RewindEvent
from stepwell_runtime.api import RunEvent
from stepwell_runtime.api import SchedulerEvent
from stepwell_runtime.api import SkipEvent
from stepwell_runtime.api import Subscription

_Sender = TypeVar("_Sender")
_Owner = TypeVar("_Owner")
_Handler = TypeVar("_Handler", bound=Callable[..., Any])

_BackwardEventSignal: TypeAlias = Literal[
    "backward.*", "backward.completed", "backward.failed", "backward.processed", "backward.ready", "backward.started",
    "backward.suspended"
]
_BatchEventSignal: TypeAlias = Literal[
    "predict_batch.*", "predict_batch.completed", "predict_batch.failed", "predict_batch.processed",
    "predict_batch.ready", "predict_batch.started", "predict_batch.suspended", "test_batch.*", "test_batch.completed",
    "test_batch.failed", "test_batch.processed", "test_batch.ready", "test_batch.started", "test_batch.suspended",
    "train_batch.*", "train_batch.completed", "train_batch.failed", "train_batch.processed", "train_batch.ready",
    "train_batch.started", "train_batch.suspended", "validation_batch.*", "validation_batch.completed",
    "validation_batch.failed", "validation_batch.processed", "validation_batch.ready", "validation_batch.started",
    "validation_batch.suspended"
]
_CheckpointEventSignal: TypeAlias = Literal[
    "checkpoint.*", "checkpoint.completed", "checkpoint.failed", "checkpoint.processed", "checkpoint.ready",
    "checkpoint.started", "checkpoint.suspended"
]
_ClosureEventSignal: TypeAlias = Literal[
    "closure.*", "closure.completed", "closure.failed", "closure.processed", "closure.ready", "closure.started",
    "closure.suspended"
]
_EventSignal: TypeAlias = Literal[
    "checkpoint_due", "configure_optimizers.*", "configure_optimizers.completed", "configure_optimizers.failed",
    "configure_optimizers.processed", "configure_optimizers.ready", "configure_optimizers.started",
    "configure_optimizers.suspended", "interrupted", "load_data.*", "load_data.completed", "load_data.failed",
    "load_data.processed", "load_data.ready", "load_data.started", "load_data.suspended", "manual_optimization.*",
    "manual_optimization.completed", "manual_optimization.failed", "manual_optimization.processed",
    "manual_optimization.ready", "manual_optimization.started", "manual_optimization.suspended", "optimizer_loop.*",
    "optimizer_loop.completed", "optimizer_loop.failed", "optimizer_loop.processed", "optimizer_loop.ready",
    "optimizer_loop.started", "optimizer_loop.suspended", "place.*", "place.completed", "place.failed",
    "place.processed", "place.ready", "place.started", "place.suspended", "predict.*", "predict.completed",
    "predict.failed", "predict.processed", "predict.ready", "predict.started", "predict.suspended", "prepare_data.*",
    "prepare_data.completed", "prepare_data.failed", "prepare_data.processed", "prepare_data.ready",
    "prepare_data.started", "prepare_data.suspended", "resumed", "sanity_check.*", "sanity_check.completed",
    "sanity_check.failed", "sanity_check.processed", "sanity_check.ready", "sanity_check.started",
    "sanity_check.suspended", "setup.*", "setup.completed", "setup.failed", "setup.processed", "setup.ready",
    "setup.started", "setup.suspended", "teardown.*", "teardown.completed", "teardown.failed", "teardown.processed",
    "teardown.ready", "teardown.started", "teardown.suspended", "test.*", "test.completed", "test.failed",
    "test.processed", "test.ready", "test.started", "test.suspended", "train.*", "train.completed", "train.failed",
    "train.processed", "train.ready", "train.started", "train.suspended", "training_batch_loop.*",
    "training_batch_loop.completed", "training_batch_loop.failed", "training_batch_loop.processed",
    "training_batch_loop.ready", "training_batch_loop.started", "training_batch_loop.suspended", "update.*",
    "update.completed", "update.failed", "update.processed", "update.ready", "update.started", "update.suspended",
    "validation.*", "validation.completed", "validation.failed", "validation.processed", "validation.ready",
    "validation.started", "validation.suspended"
]
_FetchEventSignal: TypeAlias = Literal[
    "fetch.*", "fetch.completed", "fetch.failed", "fetch.processed", "fetch.ready", "fetch.started", "fetch.suspended"
]
_ForwardEventSignal: TypeAlias = Literal[
    "forward.*", "forward.completed", "forward.failed", "forward.processed", "forward.ready", "forward.started",
    "forward.suspended"
]
_IncidentEventSignal: TypeAlias = Literal[
    "incident"
]
_InexactEventSignal: TypeAlias = Literal[
    "inexact"
]
_LeavingEventSignal: TypeAlias = Literal[
    "leaving"
]
_LoadErrorEventSignal: TypeAlias = Literal[
    "load_error"
]
_LoadEventSignal: TypeAlias = Literal[
    "checkpoint_loaded"
]
_LoaderEventSignal: TypeAlias = Literal[
    "predict_loader.*", "predict_loader.completed", "predict_loader.failed", "predict_loader.processed",
    "predict_loader.ready", "predict_loader.started", "predict_loader.suspended", "prepare_loader.*",
    "prepare_loader.completed", "prepare_loader.failed", "prepare_loader.processed", "prepare_loader.ready",
    "prepare_loader.started", "prepare_loader.suspended", "test_loader.*", "test_loader.completed",
    "test_loader.failed", "test_loader.processed", "test_loader.ready", "test_loader.started", "test_loader.suspended",
    "train_epoch.*", "train_epoch.completed", "train_epoch.failed", "train_epoch.processed", "train_epoch.ready",
    "train_epoch.started", "train_epoch.suspended", "validation_loader.*", "validation_loader.completed",
    "validation_loader.failed", "validation_loader.processed", "validation_loader.ready", "validation_loader.started",
    "validation_loader.suspended"
]
_LogEventSignal: TypeAlias = Literal[
    "log"
]
_LoggedEventSignal: TypeAlias = Literal[
    "logged"
]
_OptimizerEventSignal: TypeAlias = Literal[
    "clip", "optimizer_step.*", "optimizer_step.completed", "optimizer_step.failed", "optimizer_step.processed",
    "optimizer_step.ready", "optimizer_step.started", "optimizer_step.suspended", "zero_grad.*", "zero_grad.completed",
    "zero_grad.failed", "zero_grad.processed", "zero_grad.ready", "zero_grad.started", "zero_grad.suspended"
]
_OutputErrorEventSignal: TypeAlias = Literal[
    "output_error"
]
_ReadingEventSignal: TypeAlias = Literal[
    "reading"
]
_RestoreEventSignal: TypeAlias = Literal[
    "restore.*", "restore.completed", "restore.failed", "restore.processed", "restore.ready", "restore.started",
    "restore.suspended"
]
_RestorePointEventSignal: TypeAlias = Literal[
    "restore_point"
]
_RewindEventSignal: TypeAlias = Literal[
    "capture", "going_back", "rewind", "rewound"
]
_RunEventSignal: TypeAlias = Literal[
    "run.*", "run.completed", "run.failed", "run.processed", "run.ready", "run.started", "run.suspended"
]
_SchedulerEventSignal: TypeAlias = Literal[
    "scheduler_step.*", "scheduler_step.completed", "scheduler_step.failed", "scheduler_step.processed",
    "scheduler_step.ready", "scheduler_step.started", "scheduler_step.suspended"
]
_SearchEventSignal: TypeAlias = Literal[
    "checkpoint_search"
]
_SkipEventSignal: TypeAlias = Literal[
    "skip.*", "skip.completed", "skip.failed", "skip.processed", "skip.ready", "skip.started", "skip.suspended"
]
_VoteEventSignal: TypeAlias = Literal[
    "vote", "voted"
]


class On(Protocol[_Sender]):
    """Calls `handler(event)` at each signal that matches the glob `pattern`. Without a handler, a decorator."""

    @overload
    def __call__(self, pattern: _BackwardEventSignal, handler: None = None, **options: Unpack[Options[BackwardEvent[_Sender]]]) -> Decorator[BackwardEvent[_Sender]]: ...
    @overload
    def __call__(self, pattern: _BackwardEventSignal, handler: Callable[[BackwardEvent[_Sender]], object], **options: Unpack[Options[BackwardEvent[_Sender]]]) -> Subscription: ...
    @overload
    def __call__(self, pattern: _BackwardEventSignal, handler: Callable[[Any], object] = ..., **options: Unpack[Options[Any]]) -> Mismatch[BackwardEvent[_Sender]]: ...
    @overload
    def __call__(self, pattern: _BatchEventSignal, handler: None = None, **options: Unpack[Options[BatchEvent[_Sender]]]) -> Decorator[BatchEvent[_Sender]]: ...
    @overload
    def __call__(self, pattern: _BatchEventSignal, handler: Callable[[BatchEvent[_Sender]], object], **options: Unpack[Options[BatchEvent[_Sender]]]) -> Subscription: ...
    @overload
    def __call__(self, pattern: _BatchEventSignal, handler: Callable[[Any], object] = ..., **options: Unpack[Options[Any]]) -> Mismatch[BatchEvent[_Sender]]: ...
    @overload
    def __call__(self, pattern: _CheckpointEventSignal, handler: None = None, **options: Unpack[Options[CheckpointEvent[_Sender]]]) -> Decorator[CheckpointEvent[_Sender]]: ...
    @overload
    def __call__(self, pattern: _CheckpointEventSignal, handler: Callable[[CheckpointEvent[_Sender]], object], **options: Unpack[Options[CheckpointEvent[_Sender]]]) -> Subscription: ...
    @overload
    def __call__(self, pattern: _CheckpointEventSignal, handler: Callable[[Any], object] = ..., **options: Unpack[Options[Any]]) -> Mismatch[CheckpointEvent[_Sender]]: ...
    @overload
    def __call__(self, pattern: _ClosureEventSignal, handler: None = None, **options: Unpack[Options[ClosureEvent[_Sender]]]) -> Decorator[ClosureEvent[_Sender]]: ...
    @overload
    def __call__(self, pattern: _ClosureEventSignal, handler: Callable[[ClosureEvent[_Sender]], object], **options: Unpack[Options[ClosureEvent[_Sender]]]) -> Subscription: ...
    @overload
    def __call__(self, pattern: _ClosureEventSignal, handler: Callable[[Any], object] = ..., **options: Unpack[Options[Any]]) -> Mismatch[ClosureEvent[_Sender]]: ...
    @overload
    def __call__(self, pattern: _EventSignal, handler: None = None, **options: Unpack[Options[Event[_Sender]]]) -> Decorator[Event[_Sender]]: ...
    @overload
    def __call__(self, pattern: _EventSignal, handler: Callable[[Event[_Sender]], object], **options: Unpack[Options[Event[_Sender]]]) -> Subscription: ...
    @overload
    def __call__(self, pattern: _EventSignal, handler: Callable[[Any], object] = ..., **options: Unpack[Options[Any]]) -> Mismatch[Event[_Sender]]: ...
    @overload
    def __call__(self, pattern: _FetchEventSignal, handler: None = None, **options: Unpack[Options[FetchEvent[_Sender]]]) -> Decorator[FetchEvent[_Sender]]: ...
    @overload
    def __call__(self, pattern: _FetchEventSignal, handler: Callable[[FetchEvent[_Sender]], object], **options: Unpack[Options[FetchEvent[_Sender]]]) -> Subscription: ...
    @overload
    def __call__(self, pattern: _FetchEventSignal, handler: Callable[[Any], object] = ..., **options: Unpack[Options[Any]]) -> Mismatch[FetchEvent[_Sender]]: ...
    @overload
    def __call__(self, pattern: _ForwardEventSignal, handler: None = None, **options: Unpack[Options[ForwardEvent[_Sender]]]) -> Decorator[ForwardEvent[_Sender]]: ...
    @overload
    def __call__(self, pattern: _ForwardEventSignal, handler: Callable[[ForwardEvent[_Sender]], object], **options: Unpack[Options[ForwardEvent[_Sender]]]) -> Subscription: ...
    @overload
    def __call__(self, pattern: _ForwardEventSignal, handler: Callable[[Any], object] = ..., **options: Unpack[Options[Any]]) -> Mismatch[ForwardEvent[_Sender]]: ...
    @overload
    def __call__(self, pattern: _IncidentEventSignal, handler: None = None, **options: Unpack[Options[IncidentEvent[_Sender]]]) -> Decorator[IncidentEvent[_Sender]]: ...
    @overload
    def __call__(self, pattern: _IncidentEventSignal, handler: Callable[[IncidentEvent[_Sender]], object], **options: Unpack[Options[IncidentEvent[_Sender]]]) -> Subscription: ...
    @overload
    def __call__(self, pattern: _IncidentEventSignal, handler: Callable[[Any], object] = ..., **options: Unpack[Options[Any]]) -> Mismatch[IncidentEvent[_Sender]]: ...
    @overload
    def __call__(self, pattern: _InexactEventSignal, handler: None = None, **options: Unpack[Options[InexactEvent[_Sender]]]) -> Decorator[InexactEvent[_Sender]]: ...
    @overload
    def __call__(self, pattern: _InexactEventSignal, handler: Callable[[InexactEvent[_Sender]], object], **options: Unpack[Options[InexactEvent[_Sender]]]) -> Subscription: ...
    @overload
    def __call__(self, pattern: _InexactEventSignal, handler: Callable[[Any], object] = ..., **options: Unpack[Options[Any]]) -> Mismatch[InexactEvent[_Sender]]: ...
    @overload
    def __call__(self, pattern: _LeavingEventSignal, handler: None = None, **options: Unpack[Options[LeavingEvent[_Sender]]]) -> Decorator[LeavingEvent[_Sender]]: ...
    @overload
    def __call__(self, pattern: _LeavingEventSignal, handler: Callable[[LeavingEvent[_Sender]], object], **options: Unpack[Options[LeavingEvent[_Sender]]]) -> Subscription: ...
    @overload
    def __call__(self, pattern: _LeavingEventSignal, handler: Callable[[Any], object] = ..., **options: Unpack[Options[Any]]) -> Mismatch[LeavingEvent[_Sender]]: ...
    @overload
    def __call__(self, pattern: _LoadErrorEventSignal, handler: None = None, **options: Unpack[Options[LoadErrorEvent[_Sender]]]) -> Decorator[LoadErrorEvent[_Sender]]: ...
    @overload
    def __call__(self, pattern: _LoadErrorEventSignal, handler: Callable[[LoadErrorEvent[_Sender]], object], **options: Unpack[Options[LoadErrorEvent[_Sender]]]) -> Subscription: ...
    @overload
    def __call__(self, pattern: _LoadErrorEventSignal, handler: Callable[[Any], object] = ..., **options: Unpack[Options[Any]]) -> Mismatch[LoadErrorEvent[_Sender]]: ...
    @overload
    def __call__(self, pattern: _LoadEventSignal, handler: None = None, **options: Unpack[Options[LoadEvent[_Sender]]]) -> Decorator[LoadEvent[_Sender]]: ...
    @overload
    def __call__(self, pattern: _LoadEventSignal, handler: Callable[[LoadEvent[_Sender]], object], **options: Unpack[Options[LoadEvent[_Sender]]]) -> Subscription: ...
    @overload
    def __call__(self, pattern: _LoadEventSignal, handler: Callable[[Any], object] = ..., **options: Unpack[Options[Any]]) -> Mismatch[LoadEvent[_Sender]]: ...
    @overload
    def __call__(self, pattern: _LoaderEventSignal, handler: None = None, **options: Unpack[Options[LoaderEvent[_Sender]]]) -> Decorator[LoaderEvent[_Sender]]: ...
    @overload
    def __call__(self, pattern: _LoaderEventSignal, handler: Callable[[LoaderEvent[_Sender]], object], **options: Unpack[Options[LoaderEvent[_Sender]]]) -> Subscription: ...
    @overload
    def __call__(self, pattern: _LoaderEventSignal, handler: Callable[[Any], object] = ..., **options: Unpack[Options[Any]]) -> Mismatch[LoaderEvent[_Sender]]: ...
    @overload
    def __call__(self, pattern: _LogEventSignal, handler: None = None, **options: Unpack[Options[LogEvent[_Sender]]]) -> Decorator[LogEvent[_Sender]]: ...
    @overload
    def __call__(self, pattern: _LogEventSignal, handler: Callable[[LogEvent[_Sender]], object], **options: Unpack[Options[LogEvent[_Sender]]]) -> Subscription: ...
    @overload
    def __call__(self, pattern: _LogEventSignal, handler: Callable[[Any], object] = ..., **options: Unpack[Options[Any]]) -> Mismatch[LogEvent[_Sender]]: ...
    @overload
    def __call__(self, pattern: _LoggedEventSignal, handler: None = None, **options: Unpack[Options[LoggedEvent[_Sender]]]) -> Decorator[LoggedEvent[_Sender]]: ...
    @overload
    def __call__(self, pattern: _LoggedEventSignal, handler: Callable[[LoggedEvent[_Sender]], object], **options: Unpack[Options[LoggedEvent[_Sender]]]) -> Subscription: ...
    @overload
    def __call__(self, pattern: _LoggedEventSignal, handler: Callable[[Any], object] = ..., **options: Unpack[Options[Any]]) -> Mismatch[LoggedEvent[_Sender]]: ...
    @overload
    def __call__(self, pattern: _OptimizerEventSignal, handler: None = None, **options: Unpack[Options[OptimizerEvent[_Sender]]]) -> Decorator[OptimizerEvent[_Sender]]: ...
    @overload
    def __call__(self, pattern: _OptimizerEventSignal, handler: Callable[[OptimizerEvent[_Sender]], object], **options: Unpack[Options[OptimizerEvent[_Sender]]]) -> Subscription: ...
    @overload
    def __call__(self, pattern: _OptimizerEventSignal, handler: Callable[[Any], object] = ..., **options: Unpack[Options[Any]]) -> Mismatch[OptimizerEvent[_Sender]]: ...
    @overload
    def __call__(self, pattern: _OutputErrorEventSignal, handler: None = None, **options: Unpack[Options[OutputErrorEvent[_Sender]]]) -> Decorator[OutputErrorEvent[_Sender]]: ...
    @overload
    def __call__(self, pattern: _OutputErrorEventSignal, handler: Callable[[OutputErrorEvent[_Sender]], object], **options: Unpack[Options[OutputErrorEvent[_Sender]]]) -> Subscription: ...
    @overload
    def __call__(self, pattern: _OutputErrorEventSignal, handler: Callable[[Any], object] = ..., **options: Unpack[Options[Any]]) -> Mismatch[OutputErrorEvent[_Sender]]: ...
    @overload
    def __call__(self, pattern: _ReadingEventSignal, handler: None = None, **options: Unpack[Options[ReadingEvent[_Sender]]]) -> Decorator[ReadingEvent[_Sender]]: ...
    @overload
    def __call__(self, pattern: _ReadingEventSignal, handler: Callable[[ReadingEvent[_Sender]], object], **options: Unpack[Options[ReadingEvent[_Sender]]]) -> Subscription: ...
    @overload
    def __call__(self, pattern: _ReadingEventSignal, handler: Callable[[Any], object] = ..., **options: Unpack[Options[Any]]) -> Mismatch[ReadingEvent[_Sender]]: ...
    @overload
    def __call__(self, pattern: _RestoreEventSignal, handler: None = None, **options: Unpack[Options[RestoreEvent[_Sender]]]) -> Decorator[RestoreEvent[_Sender]]: ...
    @overload
    def __call__(self, pattern: _RestoreEventSignal, handler: Callable[[RestoreEvent[_Sender]], object], **options: Unpack[Options[RestoreEvent[_Sender]]]) -> Subscription: ...
    @overload
    def __call__(self, pattern: _RestoreEventSignal, handler: Callable[[Any], object] = ..., **options: Unpack[Options[Any]]) -> Mismatch[RestoreEvent[_Sender]]: ...
    @overload
    def __call__(self, pattern: _RestorePointEventSignal, handler: None = None, **options: Unpack[Options[RestorePointEvent[_Sender]]]) -> Decorator[RestorePointEvent[_Sender]]: ...
    @overload
    def __call__(self, pattern: _RestorePointEventSignal, handler: Callable[[RestorePointEvent[_Sender]], object], **options: Unpack[Options[RestorePointEvent[_Sender]]]) -> Subscription: ...
    @overload
    def __call__(self, pattern: _RestorePointEventSignal, handler: Callable[[Any], object] = ..., **options: Unpack[Options[Any]]) -> Mismatch[RestorePointEvent[_Sender]]: ...
    @overload
    def __call__(self, pattern: _RewindEventSignal, handler: None = None, **options: Unpack[Options[RewindEvent[_Sender]]]) -> Decorator[RewindEvent[_Sender]]: ...
    @overload
    def __call__(self, pattern: _RewindEventSignal, handler: Callable[[RewindEvent[_Sender]], object], **options: Unpack[Options[RewindEvent[_Sender]]]) -> Subscription: ...
    @overload
    def __call__(self, pattern: _RewindEventSignal, handler: Callable[[Any], object] = ..., **options: Unpack[Options[Any]]) -> Mismatch[RewindEvent[_Sender]]: ...
    @overload
    def __call__(self, pattern: _RunEventSignal, handler: None = None, **options: Unpack[Options[RunEvent[_Sender]]]) -> Decorator[RunEvent[_Sender]]: ...
    @overload
    def __call__(self, pattern: _RunEventSignal, handler: Callable[[RunEvent[_Sender]], object], **options: Unpack[Options[RunEvent[_Sender]]]) -> Subscription: ...
    @overload
    def __call__(self, pattern: _RunEventSignal, handler: Callable[[Any], object] = ..., **options: Unpack[Options[Any]]) -> Mismatch[RunEvent[_Sender]]: ...
    @overload
    def __call__(self, pattern: _SchedulerEventSignal, handler: None = None, **options: Unpack[Options[SchedulerEvent[_Sender]]]) -> Decorator[SchedulerEvent[_Sender]]: ...
    @overload
    def __call__(self, pattern: _SchedulerEventSignal, handler: Callable[[SchedulerEvent[_Sender]], object], **options: Unpack[Options[SchedulerEvent[_Sender]]]) -> Subscription: ...
    @overload
    def __call__(self, pattern: _SchedulerEventSignal, handler: Callable[[Any], object] = ..., **options: Unpack[Options[Any]]) -> Mismatch[SchedulerEvent[_Sender]]: ...
    @overload
    def __call__(self, pattern: _SearchEventSignal, handler: None = None, **options: Unpack[Options[SearchEvent[_Sender]]]) -> Decorator[SearchEvent[_Sender]]: ...
    @overload
    def __call__(self, pattern: _SearchEventSignal, handler: Callable[[SearchEvent[_Sender]], object], **options: Unpack[Options[SearchEvent[_Sender]]]) -> Subscription: ...
    @overload
    def __call__(self, pattern: _SearchEventSignal, handler: Callable[[Any], object] = ..., **options: Unpack[Options[Any]]) -> Mismatch[SearchEvent[_Sender]]: ...
    @overload
    def __call__(self, pattern: _SkipEventSignal, handler: None = None, **options: Unpack[Options[SkipEvent[_Sender]]]) -> Decorator[SkipEvent[_Sender]]: ...
    @overload
    def __call__(self, pattern: _SkipEventSignal, handler: Callable[[SkipEvent[_Sender]], object], **options: Unpack[Options[SkipEvent[_Sender]]]) -> Subscription: ...
    @overload
    def __call__(self, pattern: _SkipEventSignal, handler: Callable[[Any], object] = ..., **options: Unpack[Options[Any]]) -> Mismatch[SkipEvent[_Sender]]: ...
    @overload
    def __call__(self, pattern: _VoteEventSignal, handler: None = None, **options: Unpack[Options[VoteEvent[_Sender]]]) -> Decorator[VoteEvent[_Sender]]: ...
    @overload
    def __call__(self, pattern: _VoteEventSignal, handler: Callable[[VoteEvent[_Sender]], object], **options: Unpack[Options[VoteEvent[_Sender]]]) -> Subscription: ...
    @overload
    def __call__(self, pattern: _VoteEventSignal, handler: Callable[[Any], object] = ..., **options: Unpack[Options[Any]]) -> Mismatch[VoteEvent[_Sender]]: ...
    @overload
    def __call__(self, pattern: str, handler: None = None, **options: Unpack[Options[Any]]) -> Callable[[_Handler], _Handler]: ...
    @overload
    def __call__(self, pattern: str, handler: Callable[[Any], object], **options: Unpack[Options[Any]]) -> Subscription: ...


class OnMethod(Protocol):
    def __get__(self, runtime: _Owner, owner: Any = None, /) -> On[_Owner]: ...
