"""The callbacks' part of a checkpoint, and the hooks that hear of saves and loads."""

from __future__ import annotations

import warnings
from collections import Counter
from functools import partial
from typing import TYPE_CHECKING, Any

from stepwell.checkpoints import CheckpointEvent, LoadEvent
from stepwell.checkpoints.format.pickled import holds, is_pickled, replace_in, unwrap
from stepwell.checkpoints.live import Ties, restored, snapshot
from stepwell.hooks.rules import rules_of
from stepwell.hooks.signature import Fitted, fit_hook
from stepwell.orders import Slot
from stepwell_runtime.api import Event, Order, Runtime, overridden, positional_names

if TYPE_CHECKING:
    from stepwell.hooks.callback import Callback

#: Added to the key of what `on_save_checkpoint` returns, if the callback's `state_dict` has the plain key.
_RETURNED = ".on_save_checkpoint"


def check(callbacks: list[Callback], *owners: Any) -> None:
    """Refuses now a checkpoint hook that would fail at the first save."""
    for name in ("on_save_checkpoint", "on_load_checkpoint"):
        for callback in callbacks:
            if overridden(callback, name):
                _callback_hook(callback, name)
        for owner in owners:
            if overridden(owner, name):
                fit_hook(owner, name, ("checkpoint",))


def save(callbacks: list[Callback], event: CheckpointEvent) -> None:
    checkpoint = event.checkpoint
    if not event.weights_only:
        states = checkpoint["callbacks"] = {}
        keyed = by_key(callbacks)
        for key, callback in keyed.items():
            if overridden(callback, "state_dict") and _is_state(state := callback.state_dict()):
                states[key] = state
        for key, callback in keyed.items():
            if overridden(callback, "on_save_checkpoint"):
                returned = _tell(callback, "on_save_checkpoint", event, checkpoint)
                # A hook of 2.x's kind may hand back the very checkpoint that it has changed.
                if _is_state(returned) and returned is not checkpoint:
                    states[_returned_key(key, callback)] = returned
    _tell_module_and_data("on_save_checkpoint", event)


def load(callbacks: list[Callback], event: LoadEvent) -> None:
    checkpoint, keyed = event.checkpoint, by_key(callbacks)
    ties, states = Ties(checkpoint, event.trainer), checkpoint.get("callbacks") or {}
    loading = keyed
    if not event.resuming:
        # Lightning's callbacks count on their state in a test too: it may hold the averaged weights.
        loading = {key: each for key, each in keyed.items() if rules_of(each).loads_in_any_run}
        loading = loading if "callbacks" in checkpoint else {}
    for key in list(states):
        if key in loading and overridden(loading[key], "state_dict"):
            states[key] = _tied(ties, states[key], loading[key], event)
        elif str(key).removesuffix(_RETURNED) not in loading:
            states[key] = unwrap(states[key])[0]
    with ties.for_hooks(checkpoint, [event.module, event.trainer.datamodule, *callbacks]):
        _tell_module_and_data("on_load_checkpoint", event)
        _load_callbacks(loading, event)


def _tied(ties: Ties, state: Any, callback: Callback, event: LoadEvent) -> Any:
    """`state`, for now. What the callback gets only in its start hooks, such as an optimizer, is tied after them."""
    trainer = event.trainer
    state = ties.tie(state, callback.state_dict, patient=event.resuming and _is_setting_up(trainer))
    if not holds(state, is_pickled):
        return state
    later = [snapshot(trainer, state)]

    def tie(_: Event) -> None:
        later[0] = Ties({}, trainer).tie(restored(later[0]), callback.state_dict)

    def load_again(_: Event) -> None:
        if overridden(callback, "load_state_dict"):
            callback.load_state_dict(later.pop())

    # Around the moment at which a resume undoes what the start hooks have done to the callbacks' states.
    on = partial(trainer.on, "train.started", durable=True, this_run=True, once=True)
    on(tie, name=f"{callback.state_key}.state_dict", order=Slot.BEFORE_RECOVER)
    on(load_again, name=f"{callback.state_key}.load_state_dict", order=Slot.AFTER_RECOVER)
    return replace_in(state, None, lambda leaf, _: leaf if not is_pickled(leaf) else unwrap([leaf])[0][0])


def _load_callbacks(keyed: dict[str, Callback], event: LoadEvent) -> None:
    states = event.checkpoint.get("callbacks") or {}
    if event.resuming and (missing := sorted({str(key).removesuffix(_RETURNED) for key in states} - keyed.keys())):
        warnings.warn(
            f"The checkpoint holds the state of {', '.join(missing)}, which this trainer doesn't have, so that state "
            "is dropped. To keep it, pass the same callbacks, with the same settings, as the run that saved it.",
            stacklevel=1,
        )
    for key, callback in keyed.items():
        if overridden(callback, "on_load_checkpoint"):
            if rules_of(callback).loads_after_weights and _is_setting_up(event.trainer):
                tell = partial(_tell, callback, "on_load_checkpoint", checkpoint=event.checkpoint)
                # A rewind places nothing, and has loaded the weights by the time that the rest is restored.
                signal, order = (
                    ("restore.started", Slot.PREPARE) if event.rewinding else ("place.completed", Order.USER)
                )
                name = f"{key}.on_load_checkpoint"
                event.trainer.on(signal, tell, name=name, order=order, durable=True, this_run=True, once=True)
            elif (returned_key := _returned_key(key, callback)) in states:
                _tell(callback, "on_load_checkpoint", event, _own_copy(event, states[returned_key]))
            elif not _wants_own_state(callback):
                _tell(callback, "on_load_checkpoint", event, event.checkpoint)
            elif key in states:
                _tell(callback, "on_load_checkpoint", event, _own_copy(event, states[key]))
        if key in states and overridden(callback, "load_state_dict"):
            callback.load_state_dict(states[key])
        elif event.rewinding and getattr(callback, "keep_on_rewind", False) is not True:
            _empty_again(callback, event)


def _empty_again(callback: Callback, event: LoadEvent) -> None:
    """An empty state isn't saved, and the callback may have gained one since."""
    if overridden(callback, "load_state_dict") and _is_state(callback.state_dict()):
        try:
            callback.load_state_dict({})
        except KeyError:
            reason = f"{callback.state_key} had no state then, and its load_state_dict doesn't take an empty one"
            event.trainer.bus.send("inexact", reason=reason)


def by_key(callbacks: list[Callback]) -> dict[str, Callback]:
    """Callbacks that share a `state_key` are numbered, so that none overwrites another's state."""
    seen: Counter[str] = Counter()
    keyed = {}
    for callback in callbacks:
        key = str(callback.state_key)
        seen[key] += 1
        keyed[key if seen[key] == 1 else f"{key}#{seen[key]}"] = callback
    return keyed


def _own_copy(event: LoadEvent, state: Any) -> Any:
    return restored(snapshot(event.trainer, state))


def _is_setting_up(trainer: Runtime) -> bool:
    return bool(trainer.running and not trainer.root_loop.machine.is_open)


def _returned_key(key: str, callback: Callback) -> str:
    return key + _RETURNED if overridden(callback, "state_dict") else key


def _is_state(value: Any) -> bool:
    # A hook that is a mock returns another, which is callable.
    return not (value is None or callable(value) or (isinstance(value, dict) and not value))


def _wants_own_state(callback: Callback) -> bool:
    """Whether `on_load_checkpoint` has 1.5's form, which is for the callback's state and not the whole checkpoint."""
    return not {"callback_state", "state"}.isdisjoint(positional_names(callback.on_load_checkpoint)[0])


def _callback_hook(callback: Callback, name: str) -> Fitted:
    names, takes_more = positional_names(getattr(callback, name))
    alone = len(names) == 1 and not takes_more and names[0] != "trainer"
    return fit_hook(callback, name, ("checkpoint",) if alone else ("trainer", "module", "checkpoint"))


def _tell(callback: Callback, name: str, event: CheckpointEvent | LoadEvent, checkpoint: Any) -> Any:
    return _callback_hook(callback, name).call(trainer=event.trainer, module=event.module, checkpoint=checkpoint)


def _tell_module_and_data(name: str, event: CheckpointEvent | LoadEvent) -> None:
    for owner in (event.trainer.datamodule, event.module):
        if overridden(owner, name):
            fit_hook(owner, name, ("checkpoint",)).call(checkpoint=event.checkpoint)
