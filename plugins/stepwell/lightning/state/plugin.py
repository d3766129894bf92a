"""Lightning's part of the runtime's own checkpoints and points. Lightning's own files don't pass through here."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from stepwell.checkpoints import CheckpointEvent, LoadEvent
from stepwell.checkpoints.live import Ties
from stepwell.hooks.saving import by_key
from stepwell.lightning.ranks import refuse_to_undo_alone
from stepwell.lightning.state import checkpoint_hooks
from stepwell.lightning.state.averaging import Averaging
from stepwell.lightning.state.counters import Counters
from stepwell.lightning.state.logged import Logged
from stepwell.metrics.torchmetric import MetricObjects, on_cpu
from stepwell_runtime.api import Event, Order

#: What `ModelCheckpoint` goes by and leaves out of its state.
_UNSAVED = ("_last_global_step_saved", "_last_checkpoint_saved", "_defer_save_until_validation")


class LightningState:
    """Counters, logged values, metric objects and the loaders' positions, as they were when a unit began."""

    state_key = "Lightning"

    def attach(self, runtime: Any) -> None:
        self._runtime, self._trainer = runtime, runtime.trainer
        self._parts: tuple[Counters, Logged, MetricObjects] | None = None
        self._last_positions: dict[str, Any] = {}
        self._schedulers: list[Any] = []
        #: The generators as the start hooks of training and of this epoch found them. Never edited in place.
        self._began_with: dict[str, Any] = {}
        on = partial(runtime.on, durable=True)
        for signal in ("train.ready", "train_epoch.ready"):
            on(signal, self._repeat_draws, order=Order.PLACE - 200)
        on("restore.ready", self._begin, order=Order.PLACE - 200)
        on("configure_optimizers.completed", self._note_schedulers)
        on("teardown.ready", self._keep_positions, order=Order.PLACE)
        on("checkpoint.processed", self._save)
        on("checkpoint_loaded", self._load)

    def _begin(self, event: Event | None = None) -> tuple[Counters, Logged, MetricObjects]:
        self._parts = Counters(self._trainer), Logged(self._trainer), MetricObjects()
        self._parts[2].find(self._runtime)
        return self._parts

    def _note_schedulers(self, event: Event) -> None:
        self._schedulers = list(self._trainer.lr_scheduler_configs)

    def _repeat_draws(self, event: Event) -> None:
        """A resume calls those hooks again, and one that samples the epoch's data must draw the same."""
        generators = self._runtime.generators
        if event.resumed and self._runtime.resuming:
            generators.write(self._began_with.get(event.machine, {}))
        else:
            self._began_with = {**self._began_with, event.machine: generators.read()}

    def _keep_positions(self, event: Event) -> None:
        self._last_positions = self._positions()

    def _positions(self) -> dict[str, Any]:
        return {stage: feed.position() for stage, feed in self._runtime.data.followed.items()} or self._last_positions

    def savepoint(self) -> Callable[[], None]:
        """A function that takes back all that is logged from now on, and the updates of `Metric` objects."""
        _, logged, objects = self._parts or self._begin()
        unlog, snapshot = logged.savepoint(), objects.snapshot()

        def take_back() -> None:
            refuse_to_undo_alone(self._runtime)
            unlog()
            objects.restore(snapshot)

        return take_back

    def freeze_state(self) -> Callable[[], dict[str, Any]]:
        counters, logged, objects = self._parts or self._begin()
        frozen = counters.freeze(), logged.freeze(), objects.snapshot()
        return partial(self._as_data, *frozen, self._positions(), self._began_with)

    def _as_data(self, counted: Any, gathered: Any, metrics: Any, positions: Any, began_with: Any) -> dict[str, Any]:
        counters, logged, _ = self._parts or self._begin()
        return {
            "counters": counters.as_data(counted),
            "logged": logged.as_data(gathered),
            "metrics": on_cpu(metrics),
            "feeds": positions,
            "began_with": began_with,
        }

    def state_dict(self) -> dict[str, Any]:
        return self.freeze_state()()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Called when the state is restored, and again when the loops have arrived, since hooks ran on the way."""
        counters, logged, objects = self._parts or self._begin()
        if self._runtime.bus.machines["restore"].is_open:
            self._began_with = state["began_with"]
            for stage, feed in self._runtime.data.followed.items():
                if stage in state["feeds"]:
                    feed.seek(state["feeds"][stage])
        counters.load(state["counters"])
        logged.load(state["logged"])
        objects.restore(state["metrics"])

    # The hooks and states that Lightning's own checkpoints have too.

    def _save(self, event: CheckpointEvent) -> None:
        trainer, checkpoint = self._trainer, event.checkpoint
        checkpoint["pytorch-lightning_version"] = trainer._package.release
        if not event.weights_only:
            keyed = by_key(trainer.callbacks)
            checkpoint["callbacks"] = {key: state for key, each in keyed.items() if (state := each.state_dict())}
            checkpoint["unsaved_by_callbacks"] = {
                key: {name: vars(each)[name] for name in _UNSAVED if name in vars(each)} for key, each in keyed.items()
            }
            checkpoint["precision_plugin"] = trainer.precision_plugin.state_dict()
        checkpoint_hooks.save(trainer, checkpoint, event.weights_only)

    def _load(self, event: LoadEvent) -> None:
        trainer, checkpoint = self._trainer, event.checkpoint
        ties = Ties(checkpoint, self._runtime)
        checkpoint_hooks.load(trainer, checkpoint, ties)
        states, unsaved = checkpoint.get("callbacks") or {}, checkpoint.get("unsaved_by_callbacks", {})
        for key, callback in by_key(trainer.callbacks).items():
            if states.get(key):
                states[key] = ties.tie(states[key], callback.state_dict)
                callback.load_state_dict(states[key])
                if event.resuming and isinstance(callback, trainer._package.callbacks.StochasticWeightAveraging):
                    Averaging(self._runtime, callback, lambda: self._schedulers)
            vars(callback).update(unsaved.get(key, {}))
        if checkpoint.get("precision_plugin"):
            trainer.precision_plugin.load_state_dict(checkpoint["precision_plugin"])

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_parts": None, "_last_positions": {}, "_schedulers": []}
