"""Finding the random generators that a loader's samplers, datasets and transforms keep for themselves."""

from __future__ import annotations

from collections import deque
from itertools import islice
from typing import Any

from torch.utils.data import Dataset

from stepwell_runtime.resume.generators import Attribute, is_generator

_LEVELS, _ELEMENTS, _OBJECTS = 7, 32, 2000


def own_generators(root: Any) -> dict[str, Attribute]:
    """Each generator that attributes lead to from `root`, by the shortest path to it, such as ".sampler.rng"."""
    found: dict[str, Attribute] = {}
    waiting = deque([] if isinstance(root, list | tuple) else [("", root, _LEVELS)])
    seen = {id(root)}
    while waiting and len(seen) < _OBJECTS:
        path, owner, levels = waiting.popleft()
        holder, keys = _contents(owner)
        for key in keys:
            value = holder[key]
            if id(value) in seen or key == "_iterator":
                continue
            if is_generator(value):
                seen.add(id(value))
                found[f"{path}.{key}"] = Attribute(holder, key)
            elif levels and _may_hold_one(value):
                seen.add(id(value))
                waiting.append((f"{path}.{key}", value, levels - 1))
    return found


def _contents(owner: Any) -> tuple[Any, list[Any]]:
    if isinstance(owner, list | tuple):
        of_datasets = bool(owner) and isinstance(owner[0], Dataset)
        return owner, list(range(len(owner) if of_datasets else min(len(owner), _ELEMENTS)))
    if isinstance(owner, dict):
        return owner, [key for key in islice(owner, _ELEMENTS) if isinstance(key, str | int)]
    holder = getattr(owner, "__dict__", {})
    return holder, list(holder)


def _may_hold_one(value: Any) -> bool:
    if type(value) in (list, tuple) or isinstance(value, dict):
        return bool(value)
    return hasattr(value, "__dict__") and type(value).__module__ != "builtins" and not is_foreign(value)


def is_foreign(value: Any) -> bool:
    """Whether `value` is a class, or the trainer or one of its modules, which data may refer to but doesn't own."""
    owners = ("stepwell_runtime.", "logging")
    return isinstance(value, type) or any(str(base.__module__).startswith(owners) for base in type(value).__mro__)
