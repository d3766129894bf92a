"""What a plugin needs of the core, beside the events, the bus and the loops."""

from stepwell_runtime.api import (
    BATCH_ENDS,
    STEP_ENDS,
    MisconfigurationException,
    Order,
    Plugin,
    Ranks,
    Runtime,
    Suspension,
    TrainerFn,
    TrainerStatus,
    fixed_name,
)

__all__ = [
    "BATCH_ENDS",
    "STEP_ENDS",
    "MisconfigurationException",
    "Order",
    "Plugin",
    "Ranks",
    "Runtime",
    "Suspension",
    "TrainerFn",
    "TrainerStatus",
    "fixed_name",
]
