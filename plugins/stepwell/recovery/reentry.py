"""A resume sends the open passes through their start hooks again. This undoes what those do the second time."""

from __future__ import annotations

import copy
from functools import partial
from typing import Any

from torch import Tensor

from stepwell.checkpoints.comparison import same
from stepwell.checkpoints.live import restored, snapshot
from stepwell.hooks import Callback
from stepwell.hooks.adapter import callbacks_of
from stepwell.hooks.saving import by_key
from stepwell.orders import Slot
from stepwell_runtime.api import Event, Position, Runtime, fixed_name, overridden

_HEARD_BY_ALL: dict[str, Any] = {"reached": "started"}


def stateful_callbacks(runtime: Runtime) -> dict[str, Any]:
    """The callbacks that have a state, by the key that it's saved under."""
    callbacks = by_key(callbacks_of(runtime))
    return {key: each for key, each in callbacks.items() if overridden(each, "state_dict")}


def users_callbacks(runtime: Runtime) -> dict[str, Any]:
    """Those that can be loaded too, and know nothing of a resume, as the built-in ones and their subclasses do."""

    def built_in(callback: Any) -> bool:
        return any(base.__module__.startswith("stepwell.") for base in {*type(callback).__mro__} - {*Callback.__mro__})

    found = stateful_callbacks(runtime).items()
    return {key: each for key, each in found if overridden(each, "load_state_dict") and not built_in(each)}


class Reentry:
    """Lives for one resume. `loaded` has the states of the user's callbacks, which `on_fit_start` may have reset."""

    def __init__(self, runtime: Runtime, position: Position, loaded: dict[str, Any]) -> None:
        self._runtime = runtime
        self._callbacks = users_callbacks(runtime)
        self._cuts = {entry["machine"]: entry for entry in position["open"]}
        self._states: dict[str, Any] = {}
        self._groups: list[tuple[dict[str, Any], dict[str, Any]]] = []
        self._schedulers: list[tuple[Any, Any]] = []
        on = partial(runtime.on, durable=True, this_run=True, once=True, order=Slot.RECOVER)
        if position["machines"].get("train", {}).get("total", {}).get("ready"):
            # Not the optimizers, since `on_train_start` is where people set another rate for the rest of a run.
            self._states = {key: state for key, state in loaded.items() if self._has_heard(key, "train")}
            on("train.started", self._put_back)
        # An epoch that a limit has cut short isn't open, and is entered again all the same.
        for machine in {"train_epoch", *self._cuts.keys() & {"train_batch", "validation", "validation_batch"}}:
            on(f"{machine}.ready", self._keep)
            on(f"{machine}.started", self._put_back)

    def _has_heard(self, key: str, machine: str) -> bool:
        cut = self._cuts.get(machine, _HEARD_BY_ALL)
        if key not in self._callbacks:
            return False
        own = f"{self._callbacks[key].state_key}."
        return cut["reached"] != "ready" or not any(name.startswith(own) for name in cut["missed"] or ())

    @fixed_name("Reentry._keep")
    def _keep(self, event: Event) -> None:
        if not event.resumed:
            return
        runtime = self._runtime
        cut = self._cuts.get(event.machine, _HEARD_BY_ALL)
        heard = [key for key in self._callbacks if self._has_heard(key, event.machine)]
        self._states = {key: snapshot(runtime, self._callbacks[key].state_dict()) for key in heard}
        if cut["reached"] != "ready" or cut["durable"]:
            groups = [group for optimizer in runtime.optimizers for group in optimizer.param_groups]
            self._groups = [(group, {**group, "lr": copy.copy(group["lr"])}) for group in groups if "lr" in group]
            schedulers = [config.scheduler for config in runtime.lr_scheduler_configs]
            self._schedulers = [(each, snapshot(runtime, each.state_dict())) for each in schedulers]

    @fixed_name("Reentry._put_back")
    def _put_back(self, event: Event) -> None:
        for key, state in self._states.items():
            if not same(state, now := self._callbacks[key].state_dict()):
                self._callbacks[key].load_state_dict(_placed_like(now, restored(state)))
        for scheduler, state in self._schedulers:
            if not same(state, scheduler.state_dict()):
                scheduler.load_state_dict(restored(state))
        for group, settings in self._groups:
            group.update({name: value for name, value in settings.items() if not same(value, group.get(name))})
        self._states, self._groups, self._schedulers = {}, [], []


def _placed_like(now: Any, state: Any) -> Any:
    """`state`, with each tensor on the device to which a hook has moved its counterpart."""
    if isinstance(state, Tensor) and isinstance(now, Tensor):
        return state.to(now.device)
    if isinstance(state, dict) and isinstance(now, dict):
        placed = copy.copy(state)
        for key in state.keys() & now.keys():
            placed[key] = _placed_like(now[key], state[key])
        return placed
    if type(state) in (list, tuple) and isinstance(now, list | tuple) and len(now) == len(state):
        return type(state)(map(_placed_like, now, state))
    return state
