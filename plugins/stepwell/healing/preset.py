"""What `heal=True` stands for."""

from __future__ import annotations

from typing import Any

from stepwell.checkpoints import Checkpoints
from stepwell.healing.bad_samples import SkipBadSamples
from stepwell.healing.incidents import Incidents
from stepwell.healing.out_of_memory import SplitOnOutOfMemory
from stepwell.healing.outputs import RetryOutputs
from stepwell.healing.rollback import RollBack
from stepwell.plugin import Runtime
from stepwell.recovery import Recovery

_PLUGINS: tuple[type[Any], ...] = (
    Checkpoints,
    Recovery,
    Incidents,
    RollBack,
    SkipBadSamples,
    SplitOnOutOfMemory,
    RetryOutputs,
)


def add_healing(runtime: Runtime) -> None:
    """Adds each healing plugin that `runtime` lacks, with its default limits, and those that they need to go back."""
    for kind in _PLUGINS:
        runtime.require_plugin(kind, add=True)
