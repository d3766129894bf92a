"""How `stepwell run` reaches each trainer that a script makes, also in a library. Otherwise nothing is registered."""

from __future__ import annotations

from collections.abc import Callable

from stepwell_runtime.api import Runtime

# Each is called with every new trainer of this process. A trainer that is sent to a worker takes its plugins along.
registered: list[Callable[[Runtime], None]] = []


def apply(runtime: Runtime) -> None:
    """Called by a preset once it has added its own plugins."""
    for extension in registered:
        extension(runtime)
