"""The types of `trainer.bus`, of its machines, and of what `on` returns."""

from stepwell_runtime.bus.bus import Bus
from stepwell_runtime.bus.subscription import Subscription
from stepwell_runtime.fsm.machine import Machine

__all__ = ["Bus", "Machine", "Subscription"]
