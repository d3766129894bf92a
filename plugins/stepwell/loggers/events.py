"""The signal "logged"."""

from __future__ import annotations

from stepwell_runtime.api import Event


class LoggedEvent(Event):
    """The loggers are given `metrics` for their `step`. `fetched` says that they have just come off the device."""

    __slots__ = ()
    metrics: dict[str, float]
    step: int
    fetched: bool
