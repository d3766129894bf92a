"""The options and schedules that `configure_optimizers` gives, which loading a checkpoint would override.

They are described before anything is loaded or trained, and compared with the saved run's description from the same
moment. So a rate that a scheduler or a hook changes later is no change of settings.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Iterator
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

import torch

from stepwell.checkpoints.format.pickled import Pickled, is_function, is_scheduler
from stepwell_runtime.api import Runtime

#: One optimizer's settings as text, by `("group", index, option)` or `("scheduler", index, class, *keys)`.
Settings = dict[tuple[Any, ...], str]

#: The last key of a setting that no state holds, and that is therefore the script's after any resume.
_UNSAVED = ("function", "timing")
#: What a scheduler counts or copies from its optimizer.
_NO_SETTINGS = frozenset({"last_epoch", "_step_count", "_last_lr", "base_lrs", "verbose", "optimizer", "lr_lambdas"})
_DEEPEST = 6
_MOST_ITEMS = 64
_MOST_LISTED = 5
_LONGEST_SHOWN = 160

#: For an optimizer that outlives its `fit`, its settings when that began and when it ended.
_USED: WeakKeyDictionary[Any, tuple[Settings, Settings]] = WeakKeyDictionary()


def as_configured(runtime: Runtime) -> list[Settings]:
    """The settings of each optimizer, without what an earlier `fit` has done to the same object."""
    found = []
    for index, optimizer in enumerate(runtime.optimizers):
        began, ended = _USED.get(optimizer, ({}, {})) if isinstance(optimizer, torch.optim.Optimizer) else ({}, {})
        now = _described(runtime, index)
        found.append({key: began.get(key, text) if ended.get(key) == text else text for key, text in now.items()})
    return found


def note_use(runtime: Runtime, began: list[Settings]) -> None:
    for index, (optimizer, settings) in enumerate(zip(runtime.optimizers, began, strict=False)):
        if isinstance(optimizer, torch.optim.Optimizer):
            _USED[optimizer] = settings, _described(runtime, index)


def _described(runtime: Runtime, index: int) -> Settings:
    found: Settings = {}
    for number, group in enumerate(runtime.optimizers[index].param_groups):
        # A warm-up has moved the rate already.
        options = {**group, "lr": group["initial_lr"]} if "initial_lr" in group else group
        for name in options.keys() - {"params", "param_names", "initial_lr"}:
            if (text := _text(options[name])) is not None:
                found["group", number, name] = text
    for number, config in enumerate(runtime.lr_scheduler_configs):
        if config.optimizer_idx == index:
            key = ("scheduler", number, type(config.scheduler).__name__)
            watched = f" on {config.monitor}" if config.reduce_on_plateau else ""
            found[(*key, "timing")] = f"every {config.frequency} {config.interval}{watched}"
            found.update(_leaves(config.scheduler, key, is_root=True))
    return dict(sorted(found.items(), key=str))


def _leaves(value: Any, key: tuple[Any, ...], is_root: bool = False) -> Iterator[tuple[tuple[Any, ...], str]]:
    if len(key) > 3 + _DEEPEST:
        return
    if is_root or is_scheduler(value):
        if not is_root:
            yield (*key, "class"), type(value).__name__
        state = value.state_dict()
        if isinstance(state, dict):
            for name in state.keys() - _NO_SETTINGS - {"_schedulers"}:
                yield from _leaves(state[name], (*key, str(name)))
        # torch's own schedulers leave their functions out of their states, and their parts' classes.
        for name in ("lr_lambdas", "_scale_fn_custom", "_schedulers"):
            if (held := getattr(value, name, None)) is not None:
                yield from _leaves(held, (*key, name))
    elif (text := _text(value)) is not None:
        yield key, text
    elif isinstance(value, dict | list | tuple) and len(value) <= _MOST_ITEMS:
        for name, each in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(each, (*key, str(name)))
    elif callable(value) and not isinstance(value, torch.nn.Module):
        # torch saves the attributes of a callable object, and nothing of a function.
        yield (*key, "function" if is_function(value) else "object"), f"a function of {_numbers_in(value)}"


def _text(value: Any) -> str | None:
    """The same text for equal values, whatever their types. `None` for a value that isn't plain."""
    if isinstance(value, torch.nn.Parameter):
        return None
    if hasattr(value, "tolist") and hasattr(value, "reshape"):
        return _text(value.tolist()) if len(value.reshape(-1)) <= _MOST_ITEMS else None
    if isinstance(value, float):
        return repr(int(value) if value.is_integer() else float(value))
    if isinstance(value, bool | int | str | torch.dtype | None):
        return repr(value)
    if not isinstance(value, list | tuple | dict):
        return None
    items = sorted(value.items(), key=str) if isinstance(value, dict) else value
    texts = [_text(each) for each in items]
    if None in texts:
        return None
    return f"[{', '.join(map(str, texts))}]"


def _numbers_in(function: Any) -> str:
    """The numbers that a schedule's function was written or made with, such as the length of its warm-up."""
    values: list[Any] = []
    named: dict[str, Any] = {}
    while isinstance(function, functools.partial):
        values += function.args
        named = {**function.keywords, **named}
        function = function.func
    if inspect.isfunction(function := getattr(function, "__func__", function)):
        values += [*function.__code__.co_consts, *(function.__defaults__ or ())]
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # The variable has no value yet.
                values.append(cell.cell_contents)
    else:
        values += getattr(function, "__dict__", {}).values()
    labelled = [*((each, f" ({name})") for name, each in sorted(named.items())), *((each, "") for each in values)]
    return f"[{', '.join(f'{_text(each)}{label}' for each, label in labelled if type(each) in (int, float))}]"


def evident_in(groups: list[dict[str, Any]]) -> Settings:
    """What the saved groups tell, for a checkpoint without settings. Training may have changed any other option."""
    rates = {number: _text(group["initial_lr"]) for number, group in enumerate(groups) if "initial_lr" in group}
    return {("group", number, "lr"): text for number, text in rates.items() if text is not None}


def changed(saved: Settings, present: Settings, groups: list[dict[str, Any]]) -> list[tuple[Any, ...]]:
    """The keys of the settings that differ. `groups` are the saved optimizer's, as training had left them."""

    def is_as_left(key: tuple[Any, ...]) -> bool:
        # A script may keep its rate in a state of its own, and build the optimizer with what that has become.
        left = groups[key[1]] if key[0] == "group" and key[1] < len(groups) else {}
        value = left.get("initial_lr", left.get("lr")) if key[2] == "lr" else left.get(key[2])
        return key[2] in left and not isinstance(value, Pickled) and _text(value) == present[key]

    return [key for key in present if saved.get(key, present[key]) != present[key] and not is_as_left(key)]


def in_effect(saved: Settings, present: Settings) -> Settings:
    """The settings of a run that has loaded the saved state. They go into its checkpoints, for the next comparison."""
    return {key: text if key[-1] in _UNSAVED else saved.get(key, text) for key, text in present.items()}


def reason(saved: list[Settings], present: list[Settings], changes: list[list[tuple[Any, ...]]]) -> list[str]:
    """One reason for an inexact resume, if any of the optimizers' settings has changed."""
    listed = [
        f"{_words(key, index, present)} {_change(saved[index][key], present[index][key])}"
        for index, keys in enumerate(changes)
        for key in keys
    ]
    more = f", and {len(listed) - _MOST_LISTED} more" if len(listed) > _MOST_LISTED else ""
    overridden = any(key[-1] not in _UNSAVED for keys in changes for key in keys)
    advice = "the saved values override the script's; to go on with the script's" if overridden else "if that is meant"
    way_out = f"({advice}, give Trainer(reset_on_resume='optimizer_settings'))"
    return [f"{', '.join(listed[:_MOST_LISTED])}{more} {way_out}"] if listed else []


def _change(old: str, new: str) -> str:
    return f"was {old} and is now {new}" if max(len(old), len(new)) <= _LONGEST_SHOWN else "has changed"


def _words(key: tuple[Any, ...], index: int, present: list[Settings]) -> str:
    if key[0] == "scheduler":
        return f"{key[2]}'s {'.'.join(key[3:])}"
    owner = f"optimizer {index}" if len(present) > 1 else "the optimizer"
    several = any(each[:2] == ("group", 1) for each in present[index])
    return f"{owner}'s {key[2]}" + (f" in group {key[1]}" if several else "")
