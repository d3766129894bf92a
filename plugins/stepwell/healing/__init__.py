"""Plugins that keep a run going through faults, and the record of what they did."""

from stepwell.healing.bad_samples import SkipBadSamples
from stepwell.healing.incidents import BudgetSpentError, IncidentEvent, Incidents
from stepwell.healing.out_of_memory import SplitOnOutOfMemory
from stepwell.healing.outputs import RetryOutputs
from stepwell.healing.preset import add_healing
from stepwell.healing.rollback import RollBack

__all__ = [
    "BudgetSpentError",
    "IncidentEvent",
    "Incidents",
    "RetryOutputs",
    "RollBack",
    "SkipBadSamples",
    "SplitOnOutOfMemory",
    "add_healing",
]
