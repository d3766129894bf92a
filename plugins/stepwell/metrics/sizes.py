"""Guessing how many samples a batch has, which is its weight in an epoch's mean."""

from __future__ import annotations

import dataclasses
import numbers
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader, Dataset

#: An iterable may be endless, or yield more of its own kind.
_MOST_ITEMS, _DEEPEST = 10_000, 2


def batch_size(batch: Any) -> int:
    first = batch[0] if type(batch) in (list, tuple) and batch else batch
    if type(first) is Tensor and (shape := first.shape):
        return shape[0]
    # The plain parts come first: labels beside a graph say more than the graph's own tensors.
    return (next(_shapes(batch, 0), None) or next(_shapes(batch, _DEEPEST), (1,)))[0]


def doubt_about_size(batch: Any) -> str | None:
    """Why `batch_size` may be wrong about this batch, if it may."""
    plain = list(_shapes(batch, 0))
    shapes = plain or list(_shapes(batch, _DEEPEST))
    sizes = list(dict.fromkeys(shape[0] for shape in shapes))
    if len(sizes) > 1:
        return f"its parts have the lengths {sizes}"
    if not sizes and not (batch is None or isinstance(batch, int | float | str | Tensor)):
        return f"no tensor was found in this {type(batch).__name__}"
    if not plain and len(set(shapes)) < len(shapes):
        return f"this {type(batch).__name__} has several parts of one shape, each of which may be a sample"
    return None


def _shapes(batch: Any, depth: int) -> Iterator[tuple[int, ...]]:
    """The shape of each tensor, array and list of texts or numbers, looking into `depth` other iterable objects."""
    if (shape := getattr(batch, "shape", None)) is not None and isinstance(shape, tuple):
        if shape:
            yield shape
    elif isinstance(batch, list | tuple):
        if batch and all(isinstance(each, str | numbers.Number) for each in batch):
            yield (len(batch),)
        else:
            for each in batch:
                yield from _shapes(each, depth)
    elif isinstance(batch, Mapping):
        for each in batch.values():
            yield from _shapes(each, depth)
    elif dataclasses.is_dataclass(batch):
        for field in dataclasses.fields(batch):
            yield from _shapes(getattr(batch, field.name), depth)
    elif depth and isinstance(batch, Iterable) and not isinstance(batch, str | bytes | DataLoader | Dataset):
        yield from _shapes(_items(batch), depth - 1)


def _items(batch: Iterable[Any]) -> list[Any]:
    """What `batch` yields, unless looking would use that up."""
    try:
        items = iter(batch)
        return [] if items is iter(batch) else list(islice(items, _MOST_ITEMS))
    except (TypeError, NotImplementedError):  # The ways in which a class says that it isn't iterable after all.
        return []
