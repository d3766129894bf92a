"""Under `--heal`, a roll-back takes plain attributes back as a resume does, since the script can't be asked to."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import partial
from weakref import WeakKeyDictionary

from stepwell.checkpoints import CheckpointEvent, LoadEvent
from stepwell.healing import Incidents
from stepwell.launcher.attributes import Attributes
from stepwell.orders import Slot
from stepwell_runtime.api import Order, RewindEvent, Runtime, fixed_name


class RollBacks:
    """Lives for one fit."""

    def __init__(self, runtime: Runtime, attributes: Attributes) -> None:
        self._attributes, self._incidents = attributes, runtime.require_plugin(Incidents, add=True)
        self._of_points = WeakKeyDictionary[object, Callable[[], None]]()
        self._of_files: dict[str, Callable[[], None]] = {}
        self._loaded = ""
        on = partial(runtime.on, order=Order.REPORT, durable=True, this_run=True)
        on("capture", self._note_point)
        on("checkpoint.ready", self._note_file)
        on("checkpoint_loaded", self._note_loaded)
        on("rewound", self._put_back, order=Slot.PREPARE)

    @fixed_name("RollBacks._note_point")
    def _note_point(self, event: RewindEvent) -> None:
        self._of_points[event.point] = self._attributes.remember()

    @fixed_name("RollBacks._note_file")
    def _note_file(self, event: CheckpointEvent) -> None:
        if event.path is not None and os.path.basename(os.path.dirname(event.path)).startswith(".rollback-"):
            self._of_files[event.path] = self._attributes.remember()

    @fixed_name("RollBacks._note_loaded")
    def _note_loaded(self, event: LoadEvent) -> None:
        self._loaded = event.path

    @fixed_name("RollBacks._put_back")
    def _put_back(self, event: RewindEvent) -> None:
        put_back = self._of_points.get(event.point) or self._of_files.get(self._loaded)
        # A script that rewinds by itself may count its attempts in an attribute.
        if put_back and any(each["action"] == "healing" for each in self._incidents.records):
            put_back()
