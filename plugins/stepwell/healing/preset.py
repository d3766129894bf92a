"""What `heal=True` stands for."""

from __future__ import annotations

from typing import Any

from stepwell.healing.incidents import Incidents
from stepwell.plugin import Runtime

_PLUGINS: tuple[type[Any], ...] = (Incidents,)


def add_healing(runtime: Runtime) -> None:
    """Adds each healing plugin that `runtime` lacks, with its default limits."""
    for kind in _PLUGINS:
        runtime.require_plugin(kind, add=True)
