"""Profilers, which are subscribers like any other."""

from typing import Any

from stepwell.profilers.advanced import AdvancedProfiler
from stepwell.profilers.pytorch import PyTorchProfiler
from stepwell.profilers.simple import SimpleProfiler, Timing
from stepwell_runtime.api import MisconfigurationException, nearest

__all__ = ["AdvancedProfiler", "PyTorchProfiler", "SimpleProfiler", "Timing"]

_BY_NAME = {"simple": SimpleProfiler, "advanced": AdvancedProfiler, "pytorch": PyTorchProfiler}


def make_profiler(flag: Any) -> Any:
    """The plugin that `Trainer(profiler=flag)` asks for, or `None`."""
    if flag is None or isinstance(flag, bool):
        return SimpleProfiler() if flag else None
    if isinstance(flag, str) and flag.lower() in _BY_NAME:
        return _BY_NAME[flag.lower()]()
    if not isinstance(flag, type) and callable(getattr(flag, "attach", None)):
        return flag
    raise MisconfigurationException(
        f"profiler={flag!r} isn't a profiler. Give one of {', '.join(map(repr, _BY_NAME))}, or an instance from "
        f"stepwell.profilers.{nearest(str(flag), _BY_NAME)}"
    )
