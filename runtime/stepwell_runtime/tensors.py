"""Changing the tensors inside a batch or an output, and keeping the structure around them."""

from __future__ import annotations

import copy
import dataclasses
from collections import deque
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

from torch import Tensor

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
