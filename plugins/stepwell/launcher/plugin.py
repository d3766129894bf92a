"""The plugin that the launcher adds to each trainer: it has `fit` go on from its saved state, and saves that."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from stepwell.checkpoints import CheckpointEvent
from stepwell.launcher.choice import tell
from stepwell.launcher.fitting import KEY, Fitting
from stepwell.launcher.lightning_ranks import is_sharded
from stepwell.orders import Slot
from stepwell.watchdog import Watchdog
from stepwell_runtime.api import Event, RunEvent, Runtime, TrainerFn, TrainerStatus

if TYPE_CHECKING:
    from stepwell.launcher.start import Start


class Launcher:
    """Its state is empty, except while the launcher takes a checkpoint of its own."""

    state_key = KEY

    def __init__(self, start: Start) -> None:
        self._start, self._thread = start, f"{os.getpid()}-{threading.get_ident()}"
        self._fitting: Fitting | None = None
        self._stopped: Fitting | None = None

    def attach(self, runtime: Runtime) -> None:
        self._runtime = runtime
        if self._start.watchdog is not None:
            runtime.require_plugin(Watchdog, add=True).floor = self._start.watchdog
        on = partial(runtime.on, durable=True)
        on("run.ready", self._begin, order=Slot.PREPARE)
        on("checkpoint.processed", self._keep_out, order=Slot.DISARM)
        for ending in ("completed", "failed", "suspended"):
            on(f"run.{ending}", self._end, order=Slot.DISARM)

    def _begin(self, event: RunEvent) -> None:
        if event.options.fn is not TrainerFn.FITTING or self._runtime.fast_dev_run:
            return
        if is_sharded(self._runtime):
            tell("No state is kept under Lightning's sharding strategies. To go on after a break, pass a ckpt_path.")
        else:
            self._fitting = Fitting(self._runtime, self._start, self._thread, event.options)

    def _end(self, event: Event) -> None:
        fitting, self._fitting = self._fitting, None
        suspended = event.state == "suspended" or self._runtime.state.status is TrainerStatus.SUSPENDED
        stopped = suspended or isinstance(event.exception, KeyboardInterrupt | SystemExit)
        self._start.stopped = stopped
        if fitting is not None:
            fitting.end("stopped" if stopped else "failed" if event.state == "failed" else "finished")
            if self._stopped is not None:  # The script has taken it up again by itself.
                self._stopped.end("continued")
            self._stopped = fitting if stopped else None

    def _keep_out(self, event: CheckpointEvent) -> None:
        if not event.checkpoint.get("plugins", {}).get(KEY, True):
            del event.checkpoint["plugins"][KEY]

    def freeze_state(self) -> Callable[[], dict[str, Any]]:
        return dict if self._fitting is None else self._fitting.freeze()

    def state_dict(self) -> dict[str, Any]:
        return {} if self._fitting is None else self._fitting.state([])

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """`Fitting` has taken it from the checkpoint already."""

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_fitting": None, "_stopped": None}
