"""Digests that tell one fit's training data from another's, made of what the datasets hold. No sample is loaded."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

from torch.utils._pytree import tree_map_only
from torch.utils.data import DataLoader, Dataset

from stepwell.checkpoints.objects import LOADER_SETTINGS, attributes_of, bytes_of, is_array, is_dense, short_hash
from stepwell_runtime.api import length_of

# Every save takes these digests, so of large data only some is looked at.
_MOST_BYTES = 1 << 20
_MOST_NUMBERS = 4096
_MOST_ITEMS = 32
_MOST_LEVELS = 8
#: The attributes that lead to other data. All but the first are those of a Hugging Face stream's chain of steps.
_LINKS = frozenset({"dataset", "_ex_iterable", "ex_iterable", "ex_iterables", "kwargs", "shards"})
_MOST_LINKS = 24


def samples_of(loaders: list[Any]) -> str | None:
    """A digest of the tensors, arrays, tables, indices and file names in `loaders`. `None` if they show none."""
    try:
        found = [each for loader in loaders for each in _samples(loader, None, _MOST_BYTES, _MOST_LEVELS)]
    except Exception:  # The data may be on a device that is full or has failed, and the save must go ahead.
        return None
    return short_hash(repr(found)) if found else None


def options_of(owners: list[Any]) -> str:
    """A digest of the numbers, text and paths that datasets and data modules were set up with, such as a fold."""
    return short_hash(repr([each for owner in owners for each in _options(owner, _MOST_LINKS)]))


def _samples(value: Any, count: int | None, room: int, levels: int) -> Iterator[Any]:
    """`count` is the length of the dataset around `value`, and `room` the bytes that may be read of it."""
    if not levels:
        return
    if is_dense(value) or (is_array(value) and not value.dtype.hasobject):
        if value.ndim and len(value) > 1:
            yield tuple(value.shape), short_hash(_some_bytes(value, room))
    elif is_array(value):
        yield from _samples(_spread(value, _MOST_ITEMS).tolist() if value.ndim else None, count, room, levels)
    elif hasattr(type(value), "iloc"):
        yield value.shape, _values(value.iloc[:: max(1, len(value) // _MOST_ITEMS)].to_numpy().ravel().tolist())
    elif hasattr(type(value), "num_rows") and hasattr(type(value), "slice"):
        yield value.num_rows, _arrow_rows(getattr(value, "table", value), room)  # Hugging Face wraps Arrow's table.
    elif isinstance(value, list | tuple | range) and len(value) == count and (values := _values(value)):
        yield count, values
    elif isinstance(value, list | tuple | Mapping):
        inner = list(islice(value.values(), _MOST_ITEMS)) if isinstance(value, Mapping) else _spread(value, _MOST_ITEMS)
        for each in inner:
            yield from _samples(each, count, room // len(inner), levels - 1)
    elif (parts := _parts_of(value)) is not None:
        count = length_of(value) if isinstance(value, Dataset) else None
        for name, each in parts.items():
            if "cache" not in name:
                own = length_of(each) if name == "indices" else count
                yield from _samples(each, own, room, levels - 1)


def _parts_of(value: Any) -> dict[str, Any] | None:
    if isinstance(value, Dataset):
        return attributes_of(value)
    own = attributes_of(value)
    if "dataset" in own:
        return {"dataset": own["dataset"], "indices": getattr(own.get("sampler"), "__dict__", {}).get("indices")}
    if wrapped := [each for each in own.values() if isinstance(each, DataLoader)]:
        return {"loaders": wrapped}
    # A DataLoader takes anything with these two methods for a dataset.
    return own if hasattr(type(value), "__getitem__") and hasattr(type(value), "__len__") else None


def _spread(values: Any, most: int) -> Any:
    return values[:: max(1, -(-len(values) // most))]


def _some_bytes(array: Any, room: int) -> bytes:
    for axis in range(array.ndim):
        if array.nbytes > room:
            step = min(-(-array.nbytes // max(room, 1)), array.shape[axis])
            # Few rows of a large array, since it may be mapped from a file.
            step = max(step, array.shape[axis] // (8 * _MOST_ITEMS)) if axis == 0 else step
            array = array[(*[slice(None)] * axis, slice(None, None, step))]
    return bytes_of(array) if is_dense(array) else bytes(array.tobytes())


def _arrow_rows(table: Any, room: int) -> str:
    """A digest of some rows. They are sliced out one by one, since `take` would join the chunks of a mapped file."""
    rows = []
    for at in _spread(range(table.num_rows), _MOST_ITEMS):
        row = table.slice(at, 1)
        rows += row.to_pylist()
        if (room := room - row.nbytes) < 0:
            break
    return short_hash(repr(tree_map_only(str, os.path.basename, rows)))


def _values(rows: Any) -> list[str]:
    """The numbers and file names in a list with an entry for each sample. The files may have moved to other folders."""
    rows = _spread(rows, _MOST_NUMBERS if rows and isinstance(rows[0], int) else 8 * _MOST_ITEMS)
    if rows and isinstance(rows[0], list | tuple | dict):
        cells = [list(islice(row.values() if isinstance(row, dict) else row, 8)) for row in rows if _is_row(row)]
        if any(is_dense(each) or (is_array(each) and each.ndim) for each in cells[0]):
            return []
        rows = [each for row in cells for each in row]
    names = (os.path.basename(each) if isinstance(each, str | os.PathLike) else each for each in rows)
    # Sorted, since a folder is listed in any order.
    return sorted(str(each) for each in names if isinstance(each, int | float | str) or _is_numpy_scalar(each))


def _is_row(value: Any) -> bool:
    return isinstance(value, list | tuple | dict)


def _is_numpy_scalar(value: Any) -> bool:
    return is_array(value) and not value.ndim


def _options(owner: Any, levels: int) -> Iterator[Any]:
    if isinstance(owner, DataLoader):
        owner = {"dataset": owner.dataset}
    for name, value in (owner if isinstance(owner, dict) else attributes_of(owner)).items():
        # Hugging Face's datasets keep a digest of their own.
        if name in LOADER_SETTINGS or (str(name).startswith("_") and name not in ("_fingerprint", *_LINKS)):
            continue
        for each in value[:_MOST_ITEMS] if isinstance(value, list | tuple) else [value]:
            if isinstance(each, int | float | str | os.PathLike):
                yield name, str(each)
            elif levels and (isinstance(each, Dataset | DataLoader) or name in _LINKS):
                yield from _options(each, levels - 1)
