"""Looking at loaders and batches of any shape, and telling a loader from a list or dict of loaders."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from itertools import islice
from typing import Any

from torch.utils.data import DataLoader, Dataset

from stepwell_runtime.errors import MisconfigurationException

_LOOK_AT = 16  # elements on each level, since a list of batches may be long
_LEVELS = 3


def is_collection(value: Any) -> bool:
    """Whether `value` holds loaders. A list that holds only data, such as `(x, y)` pairs, is itself a loader."""
    if isinstance(value, Mapping):
        return True
    return isinstance(value, list | tuple) and _holds_loader(value, _LEVELS)


def _holds_loader(value: Any, levels: int) -> bool:
    if isinstance(value, Mapping | list | tuple):
        inner = value.values() if isinstance(value, Mapping) else value
        return levels > 0 and any(_holds_loader(each, levels - 1) for each in islice(inner, _LOOK_AT))
    if isinstance(value, DataLoader | Dataset):
        return True
    is_data = isinstance(value, str | bytes | set) or hasattr(value, "__array__") or hasattr(value, "to")
    return isinstance(value, Iterable) and not is_data


def map_loaders(function: Callable[[Any], Any], value: Any) -> Any:
    """`value` with `function(loader)` in the place of each loader."""
    if not is_collection(value):
        return function(value)
    if isinstance(value, Mapping):
        return {key: map_loaders(function, each) for key, each in value.items()}
    return [map_loaders(function, each) for each in value]


def flatten(value: Any) -> list[Any]:
    loaders: list[Any] = []
    map_loaders(loaders.append, value)
    return loaders


def check_loader(loader: Any, stage: str) -> None:
    iterable = isinstance(loader, Iterable) or (hasattr(loader, "__getitem__") and hasattr(loader, "__len__"))
    if not iterable or isinstance(loader, str | bytes | type):
        fix = "Call it, and pass what it returns." if callable(loader) else "Give a DataLoader or another iterable."
        raise MisconfigurationException(f"The {stage} loader {loader!r} isn't an iterable of batches. {fix}")


def length_of(loader: Any) -> int | None:
    try:
        return len(loader)
    except (TypeError, NotImplementedError):
        return None


def is_stateful(value: Any) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")
