"""Lightning's hooks, as subscribers to the bus."""

from stepwell.hooks.adapter import Hooks
from stepwell.hooks.callback import Callback

__all__ = ["Callback", "Hooks"]
