"""The processes that share a run's checkpoints."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from stepwell.checkpoints.point import Point
from stepwell.checkpoints.search import Loaded

Write = Callable[[dict[str, Any], str], None]


class Writers:
    """A writers of one. A strategy with more processes overrides this."""

    #: What holds this process's state for a rewind.
    point_type = Point

    @property
    def leads(self) -> bool:
        """Whether this process is the one that writes and removes what all share."""
        return True

    @property
    def intact(self) -> bool:
        """Whether all processes can still be reached."""
        return True

    def find(self, search: Callable[[bool], Loaded | None], weights_only: bool) -> Loaded | None:
        """What `search(weights_only)` finds, as this process needs it."""
        return search(weights_only)

    def own_part(self, loaded: Loaded) -> Loaded:
        """`loaded`, with this process's state in the place of the first one's."""
        return loaded

    def convene(self, promised: bool) -> bool:
        """Before a checkpoint is taken: whether all processes are taking it. The caller may have `promised` that."""
        return True

    def review(self, checkpoint: dict[str, Any]) -> None:
        """Before the path is chosen: marks the checkpoint as torn if another process's part of it is."""

    def store(self, checkpoint: dict[str, Any], path: str, write: Write, together: bool) -> None:
        """Sees to it that the checkpoint is written. `write(checkpoint, path)` makes an ordinary file."""
        write(checkpoint, path)
