"""Finding a runtime's loggers and their folder, for plugins that work with or without `Logging`."""

from __future__ import annotations

import os
from typing import Any

from stepwell.checkpoints import Checkpoints
from stepwell.loggers.plugin import Logging
from stepwell_runtime.api import Runtime


def loggers_of(runtime: Runtime) -> list[Any]:
    plugin = runtime.find_plugin(Logging)
    return [] if plugin is None else plugin.loggers


def folder_of(logger: Any) -> str | None:
    folder = getattr(logger, "log_dir", None)
    # A mock has a log_dir, and may even pass for a path.
    return str(folder) if isinstance(folder, str | os.PathLike) and not callable(folder) and folder else None


def log_dir_of(runtime: Runtime) -> str:
    """Where a run's files go: the first logger's folder, or else the root of the checkpoints."""
    if folder := getattr(runtime, "log_dir", None):  # A subclass of Trainer may override it, as in Lightning.
        return str(folder)
    checkpoints = runtime.find_plugin(Checkpoints)
    return folder_of(next(iter(loggers_of(runtime)), None)) or ("." if checkpoints is None else checkpoints.root_dir)
