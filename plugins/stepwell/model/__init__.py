"""`Module` and `DataModule` as users subclass them."""

from stepwell.model.datamodule import DataModule
from stepwell.model.hyperparameters import AttributeDict
from stepwell.model.module import Module
from stepwell.model.stored import Hyperparameters
from stepwell.model.wrapped import wrap

__all__ = ["AttributeDict", "DataModule", "Hyperparameters", "Module", "wrap"]
