"""Changing the tensors inside a batch, a module or an optimizer, and keeping the structure around them."""

from __future__ import annotations

import copy
import dataclasses
from collections import deque
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

_ATOMS = frozenset({str, bytes, int, float, bool, type(None)})


def map_tensors(change: Callable[[Tensor], Any], value: Any, other: Callable[[Any], Any] | None = None) -> Any:
    """`value` with `change(tensor)` for each tensor, and `other(item)` for whatever else has a `to` method.

    `value` itself is left alone, since a list of batches is read again in the next epoch.
    """
    kind = type(value)
    if isinstance(value, Tensor):
        return change(value)
    if kind in _ATOMS:
        return value
    if kind is list or kind is tuple:
        return kind([map_tensors(change, each, other) for each in value])
    if kind is dict:
        return {key: map_tensors(change, each, other) for key, each in value.items()}
    if other is not None and callable(getattr(kind, "to", None)):
        return other(value)
    if isinstance(value, Mapping):
        return _with_items(value, {key: map_tensors(change, each, other) for key, each in value.items()})
    if isinstance(value, list | tuple | deque):
        return _with_elements(value, [map_tensors(change, each, other) for each in value])
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        result = copy.copy(value)
        for field in dataclasses.fields(value):
            if hasattr(value, field.name):
                object.__setattr__(result, field.name, map_tensors(change, getattr(value, field.name), other))
        return result
    return value


def _with_items(mapping: Any, items: dict[Any, Any]) -> Any:
    if all(items[key] is each for key, each in mapping.items()):
        return mapping
    if isinstance(mapping, dict) or (isinstance(mapping, MutableMapping) and hasattr(mapping, "__copy__")):
        result = copy.copy(mapping)
        for key, each in items.items():
            result[key] = each
        return result
    # A shallow copy of any other mapping would share the original's store.
    try:
        return type(mapping)(items)
    except TypeError:
        return items


def _with_elements(sequence: Any, elements: list[Any]) -> Any:
    if all(new is old for new, old in zip(elements, sequence, strict=True)):
        return sequence
    if isinstance(sequence, tuple):
        kind: Any = type(sequence)
        return kind(*elements) if hasattr(sequence, "_fields") else kind(elements)
    result = copy.copy(sequence)
    result.clear()
    result.extend(elements)
    return result


def move_to_device(batch: Any, device: torch.device | str) -> Any:
    """`batch` on `device`: tensors and objects with a `to` method, within lists, tuples, dicts and dataclasses."""
    target = torch.device(device)
    # A copy towards the CPU could be read before it has arrived, and MPS doesn't keep a copy's source alive.
    non_blocking = target.type not in ("cpu", "mps")

    def move_object(item: Any) -> Any:
        moved = item.to(target)
        return item if moved is None else moved

    return map_tensors(lambda tensor: tensor.to(target, non_blocking=non_blocking), batch, move_object)


def move_module(module: nn.Module, device: torch.device, optimizers: Iterable[Optimizer] = ()) -> None:
    """Moves `module`, and the state of its `optimizers`.

    On some devices torch makes new parameters, which would untie shared weights and leave optimizers with the old.
    """
    before = [
        (owner, name, parameter)
        for owner in module.modules()
        for name, parameter in owner.named_parameters(recurse=False, remove_duplicate=False)
    ]
    module.to(device)
    successors: dict[Tensor, Tensor] = {}
    for owner, name, old in before:
        new = getattr(owner, name)
        if successors.setdefault(old, new) is not new:
            setattr(owner, name, successors[old])
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            group["params"][:] = [successors.get(old, old) for old in group["params"]]
        for key in list(optimizer.state):
            optimizer.state[successors.get(key, key)] = move_to_device(optimizer.state.pop(key), device)
