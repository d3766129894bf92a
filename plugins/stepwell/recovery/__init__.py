"""Surviving interruptions: restore points, the auto-save, and the handling of signals."""

from stepwell.recovery.auto_save import AutoSave
from stepwell.recovery.recovery import Recovery
from stepwell.recovery.signals import Signals

__all__ = ["AutoSave", "Recovery", "Signals"]
