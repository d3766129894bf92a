"""The signal "logged"."""

from __future__ import annotations

from stepwell_runtime.api import Event, Sender


class LoggedEvent(Event[Sender]):
    """The loggers are given `metrics` for their `step`."""

    __slots__ = ()
    metrics: dict[str, float]
    step: int
