"""The types of the events that handlers receive."""

from stepwell_runtime.bus.events import (
    BackwardEvent,
    BatchEvent,
    ClosureEvent,
    Event,
    FetchEvent,
    ForwardEvent,
    InexactEvent,
    LeavingEvent,
    LoaderEvent,
    LogEvent,
    OptimizerEvent,
    RestorePointEvent,
    RunEvent,
    SchedulerEvent,
)

__all__ = [
    "BackwardEvent",
    "BatchEvent",
    "ClosureEvent",
    "Event",
    "FetchEvent",
    "ForwardEvent",
    "InexactEvent",
    "LeavingEvent",
    "LoaderEvent",
    "LogEvent",
    "OptimizerEvent",
    "RestorePointEvent",
    "RunEvent",
    "SchedulerEvent",
]
