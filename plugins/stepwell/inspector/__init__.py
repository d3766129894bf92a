"""The plugin that lets other processes look into a run and steer it."""

from stepwell.inspector.plugin import Inspector

__all__ = ["Inspector"]
