"""Finding a learning rate and a batch size by short trial runs, which leave no trace."""

from stepwell.tuning.lr_finder import LRFinder
from stepwell.tuning.tuner import Tuner

__all__ = ["LRFinder", "Tuner"]
