"""The types of `trainer.bus`, of its machines, and of what `on` returns."""

from stepwell_runtime.api import Bus, Machine, Subscription

__all__ = ["Bus", "Machine", "Subscription"]
