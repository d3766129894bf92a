"""Saying where a run is when it stalls, and where it was when it failed."""

from stepwell.watchdog.failure_note import FailureNote
from stepwell.watchdog.stall import Stall
from stepwell.watchdog.watchdog import Watchdog

__all__ = ["FailureNote", "Stall", "Watchdog"]
