"""`Module` and `DataModule` as users subclass them."""

from stepwell_runtime.datamodule import DataModule
from stepwell_runtime.module import Module

__all__ = ["DataModule", "Module"]
