"""Cutting a batch into parts along its samples, and joining what the parts give."""

from __future__ import annotations

import copy
import dataclasses
import warnings
from collections import UserDict
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, chain
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

_ATOMS = (str, bytes, Real, type(None))


class UnsplittableError(ValueError):
    """The message says which part of the batch is in the way."""


def size_of(batch: Any) -> int:
    """The number of samples, which is the first dimension of the batch's first tensor."""
    if (size := next(_lengths(batch, lists=False), None)) is not None and size > 1:
        return size
    if lengths := list(_lengths(batch)):
        return next((each for each in lengths if each > 1), lengths[0])
    if not isinstance(batch, _ATOMS) and _fields(batch) is None and hasattr(batch, "__len__"):
        return len(batch)
    raise UnsplittableError(f"no tensor or list of samples was found in this {type(batch).__name__}")


def split(batch: Any, count: int) -> list[Any]:
    """`count` parts whose sizes differ by one at most, the larger first. Tensors are views of the batch's."""
    size = size_of(batch)
    ends = list(accumulate(size // count + (at < size % count) for at in range(count)))
    return [_cut(batch, slice(start, end), size, "batch", True) for start, end in zip([0, *ends], ends, strict=False)]


def join(outputs: Sequence[Any], sizes: Sequence[int], name: str = "output") -> Any:
    """What the whole batch would have given: samples in a row, counts summed, and other numbers averaged."""
    given = [(output, size) for output, size in zip(outputs, sizes, strict=True) if output is not None]
    if not given:
        return None
    outputs, sizes = zip(*given, strict=True)
    first = outputs[0]
    if _is_number(first):
        if isinstance(first, bool) or getattr(first, "dtype", None) is torch.bool:
            return first if all(each == first for each in outputs) else _unjoined(outputs, name)
        if isinstance(first, Integral) or (isinstance(first, Tensor) and not first.is_floating_point()):
            return sum(outputs)
        return sum(each * (size / sum(sizes)) for each, size in given)
    if _is_array(first):
        lengths = [len(each) for each in outputs]
        if (lengths == list(sizes) or len(set(lengths)) > 1) and len({each.shape[1:] for each in outputs}) == 1:
            if isinstance(first, Tensor):
                return torch.cat(list(outputs))
            import numpy  # Whoever has its arrays has it.

            return numpy.concatenate(outputs)
    elif type(first) is list and all(len(each) == size and not _has_columns(each, size) for each, size in given):
        return list(chain.from_iterable(outputs))
    elif (fields := _fields(first)) is not None:
        found = [_fields(each) or {} for each in outputs]
        if all(each.keys() == fields.keys() for each in found):
            return _like(first, {key: join([each[key] for each in found], sizes, f"{name}[{key!r}]") for key in fields})
    elif all(each is first or (isinstance(each, str) and each == first) for each in outputs):
        return first
    return _unjoined(outputs, name)


def _unjoined(outputs: Sequence[Any], name: str) -> list[Any]:
    warnings.warn(
        f"The step's {name} can't be joined, since it is neither one number nor one like row for each sample. It is "
        "now a list of what each part of the batch gave. To join it, give SplitOnOutOfMemory(join=function).",
        stacklevel=1,
    )
    return list(outputs)


def _is_array(value: Any) -> bool:
    return isinstance(value, Tensor) or type(value).__module__ == "numpy"


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) or (_is_array(value) and not value.shape)


def _has_columns(items: Sequence[Any], size: int) -> bool:
    """Tells `[inputs, labels]` from a list with an item for each sample, if both have as many items."""
    return any(_is_array(each) and each.shape for each in items) and set(_lengths(items)) == {size}


def _fields(value: Any) -> dict[Any, Any] | None:
    if isinstance(value, Mapping):
        return dict(value.items())
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def _like(value: Any, fields: dict[Any, Any]) -> Any:
    """A container of the same type with other contents. It's copied, since a constructor may take anything."""
    if isinstance(value, list | tuple):
        kind: Any = type(value)
        return kind(*fields.values()) if hasattr(value, "_fields") else kind(fields.values())
    if not isinstance(value, Mapping):
        result = copy.copy(value)
        for name, each in fields.items():
            object.__setattr__(result, name, each)
        return result
    if not isinstance(value, dict | UserDict):
        return fields
    result = copy.copy(value)
    for key, each in fields.items():
        result[key] = each
    return result


def _lengths(value: Any, lists: bool = True, top: bool = True) -> Iterator[int]:
    """The first dimension of each tensor, and with `lists` the length of each list of samples."""
    if _is_array(value):
        yield from value.shape[:1]
    elif type(value) in (list, tuple) and _are_samples(value, top):
        if lists or _is_array(value[0]):
            yield len(value)
    else:
        for each in (_fields(value) or {}).values():
            yield from _lengths(each, lists, False)


def _are_samples(items: Sequence[Any], top: bool = False) -> bool:
    """Whether these are texts or numbers, rows of numbers, or inside a batch tensors of different lengths."""
    if all(isinstance(each, _ATOMS) for each in items):
        return bool(items)
    if not top and all(_is_array(each) and each.shape for each in items):
        return len({len(each) for each in items}) > 1 or _are_images(items)
    return all(type(each) is list and all(isinstance(number, Real) for number in each) for each in items)


def _are_images(items: Sequence[Any]) -> bool:
    """Detection models take a list of images of different sizes, whose first dimension is their channels."""
    return all(each.ndim == 3 for each in items) and len(items[0]) in (1, 3) and len({each.shape for each in items}) > 1


def _cut(value: Any, rows: slice, size: int, name: str, top: bool = False) -> Any:
    if isinstance(value, _ATOMS) or _is_number(value):
        return value
    if _is_array(value):
        if len(value) == size:
            return value[rows]
        if len(value) == 1:  # It is broadcast over the samples.
            return value
        raise UnsplittableError(f"{name} has the shape {tuple(value.shape)}, and the batch has {size} samples")
    if (fields := _fields(value)) is None:
        raise UnsplittableError(f"{name} is a {type(value).__name__}")
    listed = type(value) in (list, tuple) and len(value) == size
    if listed and (_are_samples(value, top) if top else not _is_structure(value, size)):
        return value[rows]
    cut = _like(value, {key: _cut(each, rows, size, f"{name}[{key!r}]") for key, each in fields.items()})
    if getattr(value, "encodings", None) and hasattr(value, "_encodings"):  # A BatchEncoding's words and offsets.
        cut._encodings = value.encodings[rows]
    return cut


def _is_structure(items: Sequence[Any], size: int) -> bool:
    """Whether a list with as many items as the batch has samples is, all the same, one like `[inputs, labels]`."""
    return not _are_samples(items) and set(_lengths(items)) - {1} == {size}
