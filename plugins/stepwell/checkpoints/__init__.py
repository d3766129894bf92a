"""Checkpoints: their files, their contents, and the plugin that saves and loads them."""

from stepwell.checkpoints.connector import Checkpoints
from stepwell.checkpoints.events import CheckpointEvent, LoadEvent, SearchEvent
from stepwell.checkpoints.format.codec import storable
from stepwell.checkpoints.format.files import CheckpointError, load_checkpoint, merge_checkpoint
from stepwell.checkpoints.frozen import SaveTrainedOnly
from stepwell.checkpoints.point import Point

__all__ = [
    "CheckpointError",
    "CheckpointEvent",
    "Checkpoints",
    "LoadEvent",
    "Point",
    "SaveTrainedOnly",
    "SearchEvent",
    "load_checkpoint",
    "merge_checkpoint",
    "storable",
]
