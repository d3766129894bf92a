"""`self.log`, and the plugin that gathers what is logged."""

from stepwell.metrics.options import LogOptions
from stepwell.metrics.plugin import Metrics

__all__ = ["LogOptions", "Metrics"]
