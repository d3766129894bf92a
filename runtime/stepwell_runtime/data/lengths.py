"""`len(loader)` is only a claim. This tells a loader that is a little longer from one that never ends."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader, IterableDataset

from stepwell_runtime.data import workers

#: How many batches past its length a loader is read in search of its end. In a `fit`, endless ones are common.
OVERRUN = {"train": 100, "validation": 100, "test": 1000, "predict": 1000}
_MOST_BYTES = 2**29
#: What an object of unknown size counts as. So does a worker's tensor at least, since each holds a file open.
_UNKNOWN_BYTES = 2**21


def is_length_sure(loader: Any) -> bool:
    """Whether the length is computed by the code that also makes the batches, as with torch's own samplers."""
    if getattr(loader, "length_is_sure", False) or isinstance(loader, Sequence):
        return True
    if not (isinstance(loader, DataLoader) and workers.is_torchs(loader)):
        return False
    sure = (workers.is_torchs(each) or is_length_sure(each) for each in workers.samplers_of(loader))
    return not isinstance(loader.dataset, IterableDataset) and all(sure)


def read_on(rest: Iterator[tuple[Any, Any]], most: int, least: int) -> tuple[list[tuple[Any, Any]], bool]:
    """The `rest` of the batches with their indices, and whether they are all. After `least`, memory is a limit too."""
    batches, held = [], 0
    for pair in rest:
        batches.append(pair)
        held += _bytes_of(pair[0])
        if len(batches) > max(1, least) and (len(batches) > most or held > _MOST_BYTES):
            return batches, False
    return batches, True


def listed(sampler: Any, iterator: Iterator[Any] | None = None) -> list[Any]:
    """All that a sampler gives. One that goes on to twice its length and more is endless, and is cut at its length."""
    length = len(sampler)
    most = 2 * length + max(OVERRUN.values())
    items = list(islice(sampler if iterator is None else iterator, most))
    return items if len(items) < most else items[:length]


def _bytes_of(batch: Any) -> int:
    total = 0
    for leaf in tree_leaves(batch):
        if isinstance(leaf, Tensor):
            total += max(leaf.numel() * leaf.element_size(), _UNKNOWN_BYTES * (not leaf.is_sparse and leaf.is_shared()))
        elif not isinstance(leaf, int | float | str | None):
            total += getattr(leaf, "nbytes", _UNKNOWN_BYTES)
    return total
