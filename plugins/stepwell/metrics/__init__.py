"""`self.log`, and the plugin that gathers what is logged."""

from stepwell.metrics.options import LogOptions
from stepwell.metrics.plugin import Metrics
from stepwell.metrics.reading import ReadingEvent

__all__ = ["LogOptions", "Metrics", "ReadingEvent"]
