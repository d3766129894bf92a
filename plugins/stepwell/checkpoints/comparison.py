"""Comparing two nested states, value by value."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from stepwell.checkpoints.format.sharded import is_distributed

#: Stands for the value that only the other state has.
ABSENT: Any = object()


def differing(
    first: Any, second: Any, convert: Callable[[Any], Any] = lambda value: value, keys: tuple[Any, ...] = ()
) -> Iterator[tuple[tuple[Any, ...], Any, Any]]:
    """The keys that lead to each pair of values that isn't the same, and the two values, after `convert`."""
    first, second = convert(first), convert(second)
    if first is second:
        return
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        first, second = dict(enumerate(first)), dict(enumerate(second))
    if isinstance(first, Mapping) and isinstance(second, Mapping):
        for key in {**first, **second}:
            yield from differing(first.get(key, ABSENT), second.get(key, ABSENT), convert, (*keys, key))
    elif not _same_value(first, second):
        yield keys, first, second


def same(first: Any, second: Any) -> bool:
    return next(differing(first, second), None) is None


def unequal(first: Tensor, second: Tensor) -> Tensor:
    """Where two dense tensors of one shape differ. Two NaNs don't."""
    return (first != second) & ~(first.isnan() & second.isnan())


def _same_value(first: Any, second: Any) -> bool:
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        if first.dtype != second.dtype or first.shape != second.shape:
            return False
        first, second = dense(first).cpu(), dense(second).cpu()
        return torch.equal(first, second) or not unequal(first, second).any()
    if type(first) is not type(second):
        return False
    return (first == second) is True or (isinstance(first, float) and math.isnan(first) and math.isnan(second))


def dense(tensor: Tensor) -> Tensor:
    if is_distributed(tensor):  # Comparing whole ones is a collective, and ranks stop at their first difference.
        tensor = tensor.to_local()  # type: ignore[attr-defined]
    return tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
