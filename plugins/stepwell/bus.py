"""The types of `trainer.bus`, of its machines, and of what `on` returns."""

from stepwell_runtime.bus import Bus
from stepwell_runtime.machine import Machine
from stepwell_runtime.subscription import Subscription

__all__ = ["Bus", "Machine", "Subscription"]
