"""Saved states that hold objects: each is tied to its live counterpart, and never replaced by a copy or by nothing.

A state's counterpart is what its owner's `state_dict` returns now. A copy of an optimizer, a module or a parameter
would be cut off from the run, so whoever held the live one gets the live one again.
"""

from __future__ import annotations

import copy
import functools
import types
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from stepwell.checkpoints.format.pickled import (
    ABSENT,
    Held,
    Pickled,
    holds,
    is_function,
    is_pickled,
    is_scheduler,
    item_of,
    items_of,
    kind_of,
    replace_in,
    unwrap,
)
from stepwell.checkpoints.names import uncompiled
from stepwell_runtime.api import Runtime, TrainerFn, add_note

#: A container with more items is taken for data, and isn't searched for objects.
_MOST_SEARCHED = 1000
#: These are loaded after the hooks have run, when the optimizers and the loaders exist.
_TIED_LATER = ("optimizer_states", "lr_schedulers", "plugins", "loops", "position")
_OF_A_RUN = {*_TIED_LATER, "callbacks", "recovery", "ranks"}


@runtime_checkable
class _HasCallbacks(Protocol):
    """`Hooks`, which stands in a higher layer."""

    callbacks: list[Any]

    def take_modules_callbacks(self) -> None: ...


def objects_of(runtime: Runtime) -> dict[str, Any]:
    """The objects whose states a checkpoint has in places of their own, by name."""
    found = {"trainer": runtime, "datamodule": runtime.datamodule, **_layers_of(runtime.module)}
    found.update({f"optimizer {index}": each for index, each in enumerate(runtime.optimizers)})
    found.update({f"scheduler {index}": each.scheduler for index, each in enumerate(runtime.lr_scheduler_configs)})
    callbacks = (each for plugin in runtime.plugins if isinstance(plugin, _HasCallbacks) for each in plugin.callbacks)
    for each in (*callbacks, *runtime.plugins):
        name = str(getattr(each, "state_key", type(each).__name__))
        while name in found:
            name += "'"
        found[name] = each
    return {name: each for name, each in found.items() if each is not None}


def _layers_of(module: Any) -> dict[str, Any]:
    layers = module.named_modules() if isinstance(module, nn.Module) else ()
    return {uncompiled(f"module.{name}".rstrip(".")): each for name, each in layers}


def _tensors_of(module: Any) -> list[Tensor]:
    return [*module.parameters(), *module.buffers()] if isinstance(module, nn.Module) else []


def _address(tensor: Any) -> Any:
    plain = type(tensor) is Tensor and tensor.layout is torch.strided and tensor.numel()
    return (tensor.data_ptr(), tensor.shape) if plain else None


def share_weights(state: Any, first: Any, weights: Mapping[str, Any], own: Mapping[str, Any]) -> Any:
    """A rank's `state`, with one of the weights wherever rank 0's state `first` has one, as `Ties` expects.

    `own` has those of the `weights` that this rank saved itself.
    """
    names = {_address(each): name for name, each in weights.items() if _address(each)}

    def shared(leaf: Any, theirs: Any) -> Any:
        name = names.get(_address(theirs)) if isinstance(leaf, Tensor) else None
        weight = leaf if name is None else own.get(name, theirs)
        return weight if name is not None and torch.equal(weight, leaf) else leaf

    return replace_in(state, first, shared)


def snapshot(runtime: Runtime, state: Any) -> Any:
    """A deep copy of `state` that shares the run's objects. `restored` makes it ready to be loaded again."""
    memo = {id(each): each for each in (*objects_of(runtime).values(), *_tensors_of(runtime.module))}

    def note_schedulers(value: Any) -> None:
        if is_pickled(value):
            memo[id(value)] = value
        elif isinstance(value, Held):
            memo[id(value.scheduler)] = value.scheduler
        elif is_scheduler(value) and id(value) not in memo:
            held = memo[id(value)] = Held(value, None)
            note_schedulers(own := value.state_dict())
            held.state = copy.deepcopy(own, memo)
        for _, each in items_of(value):
            note_schedulers(each)

    note_schedulers(state)
    return copy.deepcopy(state, memo)


def restored(state: Any) -> Any:
    """A `snapshot` for its owner's `load_state_dict`. The schedulers in it go back to where they were."""

    def rewound(leaf: Any, _: Any) -> Any:
        if not isinstance(leaf, Held):
            return leaf
        leaf.scheduler.load_state_dict(restored(leaf.state))
        return leaf.scheduler

    return replace_in(state, ABSENT, rewound)


class Ties:
    """Ties the states in `checkpoint` to the objects of `runtime`, or outside a run to those of one `owner`."""

    def __init__(self, checkpoint: Mapping[str, Any], runtime: Runtime | None = None, owner: Any = None) -> None:
        self._runtime = runtime
        module = owner if runtime is None else runtime.module
        self._objects = _layers_of(owner) if runtime is None else objects_of(runtime)
        self._ids = set(map(id, self._objects.values()))
        self._tensors = set(map(id, _tensors_of(module)))
        # A file keeps one tensor as one, so a parameter in a state lies where it does among the weights.
        self._weights = set(map(_address, checkpoint.get("state_dict", {}).values())) - {None}
        self._copies: dict[int, Any] = {}

    def tie(self, saved: Any, live: Callable[[], Any], patient: bool = False) -> Any:
        """`saved`, changed in place for its owner's `load_state_dict`. `live` is called only if that takes it.

        If `patient`, an object whose counterpart isn't there yet stays a `Pickled`, for a later call.
        """
        if not holds(saved, lambda each: is_pickled(each) or _address(each) in self._weights):
            return saved
        try:
            counterpart = live()
        except (AttributeError, TypeError):  # It reads what only a later hook, or loading, will set.
            counterpart = ABSENT

        def leaf_or_wait(leaf: Any, own: Any) -> Any:
            needs_one = is_pickled(leaf) and (leaf.has_counterpart or leaf.value is ABSENT)
            waits = patient and needs_one and (own is ABSENT or own is None) and leaf.name not in self._objects
            return leaf if waits else self._leaf(leaf, own)

        tied = replace_in(saved, counterpart, leaf_or_wait)
        return None if tied is ABSENT else tied

    @contextmanager
    def for_hooks(self, checkpoint: dict[str, Any], owners: Iterable[Any]) -> Iterator[None]:
        """Ties what `on_save_checkpoint` has added, around the calls of `on_load_checkpoint`.

        That has no `state_dict`, and the saving hook may write files, so the counterparts are looked for among the
        owners' attributes.
        """
        if self._runtime is None:  # Nothing but the owner is loaded.
            checkpoint.update({key: unwrap(checkpoint[key])[0] for key in checkpoint.keys() & _OF_A_RUN})
        waiting = [key for key, part in checkpoint.items() if key not in _TIED_LATER and holds(part, is_pickled)]
        owners = [each for each in owners if hasattr(each, "__dict__")] if waiting else []
        places = [place for owner in owners for place in _attributes(vars(owner), (owner,), set())]
        lost: list[Pickled] = []

        def hand_over(leaf: Any, _: Any) -> Any:
            if not isinstance(leaf, Pickled):
                return leaf
            own = self._objects.get(leaf.name or "")
            if isinstance(own, nn.Module) and isinstance(leaf.value, nn.Module):
                own.load_state_dict(leaf.value.state_dict())  # The hook may have kept it out of the weights.
            elif leaf.value is not ABSENT and not (leaf.is_function or is_scheduler(leaf.value)):
                return leaf.value
            live = _likeliest(leaf, places)
            if (found := live if leaf.unsaved else self._leaf(leaf, live)) is ABSENT:
                lost.append(leaf)
            return found

        for key in waiting:
            checkpoint[key] = replace_in(checkpoint[key], ABSENT, hand_over)
            if checkpoint[key] is ABSENT:
                del checkpoint[key]
        try:
            yield
        except Exception as error:
            if lost:
                add_note(error, f"{', '.join(each.where for each in lost)} wasn't loaded: see weights_only=False.")
            raise
        kinds = {each.kind for each in lost}
        for path, value in places if lost else ():
            if None in kinds or kind_of(value) in kinds:
                _put_back(path, value)

    def _leaf(self, saved: Any, live: Any) -> Any:
        if not isinstance(saved, Pickled):
            return live if id(live) in self._tensors and _address(saved) in self._weights else saved
        same_kind = live is not ABSENT and kind_of(live) == saved.kind
        if saved.name in self._objects and kind_of(self._objects[saved.name]) == saved.kind:
            return self._objects[saved.name]
        if same_kind and (saved.is_function or saved.name is not None):
            return live
        if saved.state is not None and same_kind:
            live.load_state_dict(self.tie(saved.state, live.state_dict))
            return live
        if saved.state is not None and saved.value is not ABSENT:  # A scheduler that training had made.
            made = self._copy(saved.value, ABSENT)
            made.load_state_dict(self.tie(saved.state, made.state_dict))
            return made
        if saved.value is not ABSENT:
            # What was saved as none of the run's objects is the owner's own, such as a copy of the model.
            is_own = saved.kind is not None and saved.name is None and id(live) in self._ids
            return self._copy(saved.value, ABSENT if is_own else live)
        if saved.unsaved:
            self._report(f"{saved.where} couldn't be saved (keep tensors, numbers, text, lists and dicts in a state)")
        elif saved.has_counterpart:
            self._report(f"{saved.where} was a {saved.kind}, and isn't now (if you trust it, pass weights_only=False)")
        return live

    def _copy(self, value: Any, live: Any) -> Any:
        """An unpickled `value`, with the run's objects in place of the copies of them that came with it."""
        if id(value) in self._copies:
            return self._copies[id(value)][1]
        if id(live) in self._tensors or (id(live) in self._ids and kind_of(live) == kind_of(value)):
            return live
        if is_function(value):
            return live if kind_of(live) == kind_of(value) else self._function(value)
        if isinstance(value, Optimizer):
            return self._optimizer(value, live)
        if isinstance(value, Tensor | nn.Module | type | types.ModuleType) or not hasattr(value, "__dict__"):
            return value
        # Others may hold a scheduler too, so it stays the object that it is.
        kept = live if is_scheduler(value) and type(live) is type(value) else value
        self._copies[id(value)] = value, kept
        replace_in(vars(value), getattr(live, "__dict__", ABSENT), self._copy)
        if kept is not value:
            vars(kept).update(vars(value))
        return kept

    def _function(self, value: Any) -> Any:
        if isinstance(value, functools.partial):
            function, args, keywords = replace_in((value.func, value.args, value.keywords), ABSENT, self._copy)
            return functools.partial(function, *args, **keywords)
        if not isinstance(value, types.MethodType):
            return value
        alike = [each for each in self._objects.values() if type(each) is type(value.__self__)]
        return types.MethodType(value.__func__, alike[0] if len(alike) == 1 else self._copy(value.__self__, ABSENT))

    def _optimizer(self, value: Optimizer, live: Any) -> Any:
        if type(live) is type(value):  # The owner's own.
            live.load_state_dict(value.state_dict())
            return live
        alike = [each for each in self._objects.values() if type(each) is type(value) and _same_shapes(each, value)]
        if len(alike) == 1:
            return alike[0]
        self._report(
            f"a state holds a copy of a {kind_of(value)}, which is cut off from the run (save its state_dict instead)"
        )
        return value

    def _report(self, reason: str) -> None:
        runtime = self._runtime
        if runtime is not None and runtime.state.fn is TrainerFn.FITTING and runtime.bus.subscribers("inexact"):
            runtime.bus.send("inexact", reason=reason)
        else:
            warnings.warn(f"Not all of the checkpoint is loaded: {reason}.", stacklevel=1)


def _same_shapes(first: Optimizer, second: Optimizer) -> bool:
    ones, others = ([each.shape for group in one.param_groups for each in group["params"]] for one in (first, second))
    return ones == others


def _attributes(value: Any, path: tuple[Any, ...], seen: set[int]) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """The objects in `value` and its containers, each with its owner and the keys that lead to it."""
    if isinstance(value, dict | list | tuple):
        if id(value) not in seen and len(value) <= _MOST_SEARCHED:
            seen.add(id(value))
            for key, each in items_of(value):
                yield from _attributes(each, (*path, key), seen)
    elif not isinstance(value, bool | int | float | str | Tensor | None):
        yield path, value


def _likeliest(saved: Pickled, places: list[tuple[tuple[Any, ...], Any]]) -> Any:
    """The one object of the saved kind whose keys end most like those of the saved one, if there is one."""

    def shared_keys(path: tuple[Any, ...]) -> int:
        tails = ("".join(f"[{key!r}]" for key in path[start:]) for start in range(1, len(path)))
        return sum(map(saved.where.endswith, tails))

    scored = [(shared_keys(path), each) for path, each in places if saved.kind in (None, kind_of(each))]
    most = max([int(saved.kind is None), *(score for score, _ in scored)])
    best = {id(each): each for score, each in scored if score == most}
    return best.popitem()[1] if len(best) == 1 else ABSENT


def _put_back(path: tuple[Any, ...], value: Any) -> None:
    """Undoes the removal of `value` by a hook that took over a saved container without it."""
    container = functools.reduce(item_of, path[1:-1], vars(path[0]))
    now = item_of(container, path[-1])
    if (isinstance(container, dict) and now is ABSENT) or (isinstance(container, dict | list) and now is None):
        container[path[-1]] = value
