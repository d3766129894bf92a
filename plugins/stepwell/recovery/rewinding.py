"""The state behind `capture` and `rewind`. The way back itself is that of any resume."""

from __future__ import annotations

from functools import partial

from stepwell.checkpoints import Checkpoints, LoadEvent, Point
from stepwell.checkpoints.contents import stateful_plugins
from stepwell.checkpoints.format import files
from stepwell.orders import Slot
from stepwell.recovery.reentry import stateful_callbacks
from stepwell_runtime.api import MisconfigurationException, Order, RewindEvent, Runtime


class Rewinding:
    """A part of `Recovery`."""

    def __init__(self, runtime: Runtime, checkpoints: Checkpoints) -> None:
        self._runtime, self._checkpoints = runtime, checkpoints
        on = partial(runtime.on, order=Order.PLACE, durable=True)
        on("capture", self._capture)
        on("rewind", self._find_point)
        on("checkpoint_loaded", self._leave_out_kept_states, order=Slot.PREPARE)

    def _capture(self, event: RewindEvent) -> None:
        event.point = self._checkpoints.writers.point_type(self._runtime, self._checkpoints.dump(), copy=True)

    def _find_point(self, event: RewindEvent) -> None:
        """Whatever can go wrong is tried here, while the caller can still be told and the run has lost nothing."""
        if event.point is None:
            checkpoint = self._checkpoints.dump()
            if torn := checkpoint[files.HEADER]["torn"]:
                raise MisconfigurationException(
                    f"rewind() can't undo this batch, since {torn}. Give it an earlier point from capture()."
                )
            event.point = self._checkpoints.writers.point_type(self._runtime, checkpoint, copy=False)
        elif not self._runtime.running:
            self._checkpoints.restore(event.point)
        # Several ranks read a file together, once they have all left their loops.
        elif not isinstance(event.point, Point) and self._runtime.world_size == 1:
            event.point = self._checkpoints.read_point(event.point)

    def _leave_out_kept_states(self, event: LoadEvent) -> None:
        if event.rewinding:
            for part, find in (("plugins", stateful_plugins), ("callbacks", stateful_callbacks)):
                for key, owner in find(self._runtime).items():
                    if getattr(owner, "keep_on_rewind", False) is True:
                        event.checkpoint.get(part, {}).pop(key, None)
