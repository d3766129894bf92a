"""Checksums of some of the values in a batch, which are the same in every process."""

from __future__ import annotations

import dataclasses
import zlib
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

from torch import Tensor, strided, uint8

_LOOK_AT = 16  # elements on each level, since a list of batches may be long
_LEVELS = 5
_VALUES = 256


def digest(batch: Any) -> int:
    """Looks at tensors, NumPy's values, numbers and text, in containers and dataclasses. Never waits for a device."""
    return zlib.crc32(repr(_some_values(batch, _LEVELS)).encode(errors="replace"))


def digest_of_indices(indices: Any) -> int:
    """The same for the same indices, in whatever lists or arrays they come."""
    return digest(list(flattened(indices)))


def flattened(indices: Any) -> Iterator[Any]:
    indices = indices.tolist() if hasattr(indices, "tolist") else indices
    if isinstance(indices, list | tuple | range):
        for each in indices:
            yield from flattened(each)
    else:
        yield indices


def _some_values(value: Any, levels: int) -> Any:
    if isinstance(value, Tensor):
        return _of_tensor(value)
    if type(value).__module__ == "numpy" and hasattr(value, "flat"):
        return _some_values(value.flat[:: max(1, value.size // _VALUES)].tolist(), levels)
    if isinstance(value, int | float | str | bytes | range | None):
        return value
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping) and levels:
        value = [value[key] for key in sorted(value, key=str)[:_VALUES]]
    if isinstance(value, list | tuple) and levels:
        flat = value and not hasattr(value[0], "__len__")
        return [_some_values(each, levels - 1) for each in islice(value, _VALUES if flat else _LOOK_AT)]
    return type(value).__name__


def _of_tensor(tensor: Tensor) -> int | None:
    plain = tensor.layout is strided and not (tensor.is_nested or tensor.is_quantized)
    if not (plain and tensor.is_cpu and tensor.numel()):
        return None
    some = tensor.detach().as_subclass(Tensor).flatten()[:: max(1, tensor.numel() // _VALUES)]
    return zlib.crc32(bytes(some.new_empty(len(some)).copy_(some).view(uint8).tolist()))


def first_digest(batch: Any) -> int:
    """The checksum that Stepwell's first release saved, which passes over all that is NumPy's."""
    return zlib.crc32(repr(_first_values(batch, 3)).encode(errors="replace"))


def _first_values(value: Any, levels: int) -> Any:
    if type(value) is Tensor and value.device.type == "cpu" and value.layout is strided and not value.is_nested:
        return value.detach().flatten()[:: max(1, value.numel() // 256)].tolist()
    if isinstance(value, Mapping | list | tuple) and levels:
        inner = [value[key] for key in sorted(value, key=str)] if isinstance(value, Mapping) else value
        return [_first_values(each, levels - 1) for each in islice(inner, 16)]
    return value if isinstance(value, int | float | str) else None
