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
    add_note,
    fixed_name,
    free_failed_step,
    is_out_of_memory,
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
    "add_note",
    "fixed_name",
    "free_failed_step",
    "is_out_of_memory",
]
