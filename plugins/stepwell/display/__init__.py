"""What a run shows: its progress, a summary of the module, results and messages."""

from stepwell.display.console import Console
from stepwell.display.progress import ProgressBar
from stepwell.display.summary import ModelSummary

__all__ = ["Console", "ModelSummary", "ProgressBar"]
