"""Driving a run from another thread or an event loop."""

from stepwell.control.handle import RunHandle, start
from stepwell.control.plugin import Control, control_of
from stepwell.control.session import RunEnded
from stepwell.control.stream import EventStream

__all__ = ["Control", "EventStream", "RunEnded", "RunHandle", "control_of", "start"]
