"""Plugins that keep a run going through faults, and the record of what they did."""

from stepwell.healing.incidents import BudgetSpentError, Incidents
from stepwell.healing.preset import add_healing
from stepwell.healing.rollback import RollBack

__all__ = ["BudgetSpentError", "Incidents", "RollBack", "add_healing"]
