"""The events of the signals that the `Checkpoints` plugin adds to the bus."""

from __future__ import annotations

from typing import Any

from stepwell_runtime.api import Event, Sender


class CheckpointEvent(Event[Sender]):
    """Taking a checkpoint. From `processed` on, `checkpoint` is the dict that will be written, and can be added to."""

    __slots__ = ()
    checkpoint: dict[str, Any]
    path: str | None
    weights_only: bool


class LoadEvent(Event[Sender]):
    """A checkpoint has been read, and nothing of it is applied yet.

    `resuming` says that training will go on. `left_out` lists the values that only `weights_only=False` would load.
    `rewinding` says that the run is under way, and is going back.
    """

    __slots__ = ()
    checkpoint: dict[str, Any]
    path: str
    resuming: bool
    left_out: list[str]
    rewinding: bool


class SearchEvent(Event[Sender]):
    """`ckpt_path` is "best", "last" or "auto", as `wanted` says. Subscribers append their files to `paths`."""

    __slots__ = ()
    wanted: str
    paths: list[str]
