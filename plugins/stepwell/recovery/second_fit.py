"""A `fit` after one that failed or was suspended resumes from the state in memory, as it would from a file."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from stepwell.checkpoints import Checkpoints, LoadEvent, Point
from stepwell.orders import Slot
from stepwell.recovery import optimizer_settings
from stepwell_runtime.api import Event, Order, RunEvent, Runtime, TrainerFn

IN_MEMORY = "the state in memory"


class SecondFit:
    """A part of `Recovery`. `interrupted` says whether the last `fit` has left work that this one goes on with."""

    def __init__(self, runtime: Runtime, checkpoints: Checkpoints, interrupted: Callable[[], bool]) -> None:
        self._runtime = runtime
        self._checkpoints = checkpoints
        self._interrupted = interrupted
        self._due = False
        #: The optimizers and schedulers as the last `fit` had made them, and what is being loaded.
        self._made: Any = None
        self._checkpoint: dict[str, Any] | None = None
        on = partial(runtime.on, order=Slot.PREPARE, durable=True)
        on("run.ready", self._note_request)
        on("setup.completed", self._offer_point)
        on("checkpoint_loaded", self._take, order=Order.REPORT)
        on("configure_optimizers.completed", self._keep_changes)  # Before a hook can add the groups of fine-tuning.

    def _note_request(self, event: RunEvent) -> None:
        self._due = event.options.fn is TrainerFn.FITTING and event.options.ckpt_path is None
        self._checkpoint = None

    def _offer_point(self, event: Event) -> None:
        runtime, checkpoints = self._runtime, self._checkpoints
        if not (self._due and self._made is not None and runtime.world_size == 1 and self._interrupted()):
            return
        if checkpoints.resume_from is None and checkpoints.hpc_resume_path is None:
            checkpoint = checkpoints.dump()
            checkpoint["position"] = {**checkpoint["position"], "should_stop": False}
            # A hook may have left weights out, as it would for a file.
            checkpoint["state_dict"] = {**runtime.module.state_dict(), **checkpoint["state_dict"]}
            checkpoints.resume_from = Point(runtime, checkpoint, IN_MEMORY, copy=False)

    def _take(self, event: LoadEvent) -> None:
        if event.path == IN_MEMORY:
            self._checkpoint = event.checkpoint

    def _keep_changes(self, event: Event) -> None:
        """Optimizers that are now made otherwise begin anew, since whoever changes them between two calls means it."""
        runtime = self._runtime
        if runtime.state.fn is not TrainerFn.FITTING:
            return
        made = [
            (type(optimizer).__name__, settings, [list(map(id, group["params"])) for group in optimizer.param_groups])
            for optimizer, settings in zip(runtime.optimizers, optimizer_settings.as_configured(runtime), strict=True)
        ]
        if self._checkpoint is not None:
            self._checkpoints.used_paths[TrainerFn.FITTING] = None
            if made != self._made:
                self._checkpoint["optimizer_states"] = []
                self._checkpoint["recovery"]["gradients"].clear()
                self._checkpoint["recovery"]["groups"].clear()
        self._made, self._checkpoint = made, None
