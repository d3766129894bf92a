"""Hyperparameters as plain data, which a text file can hold."""

from __future__ import annotations

import dataclasses
import numbers
import os
from argparse import Namespace
from collections.abc import Mapping, Sequence, Set
from enum import Enum
from pathlib import PurePath
from types import SimpleNamespace
from typing import Any

from stepwell_runtime.api import MisconfigurationException

_LARGEST_ARRAY = 1000
_SCALARS: Any = ((str, str), (numbers.Integral, int), (numbers.Real, float), (os.PathLike, os.fspath))


def as_dict(params: Any) -> dict[Any, Any]:
    """A copy of a mapping, a namespace or a dataclass, with plain values."""
    found = {} if params is None else plain(params)
    if not isinstance(found, dict):
        raise MisconfigurationException(f"{params!r:.80} can't be hyperparameters. Give a dict or a Namespace.")
    return found


def plain(value: Any, around: tuple[int, ...] = ()) -> Any:
    """`value` as numbers, text, paths, tuples, lists and dicts. Any other object is named instead."""
    if isinstance(value, Enum):
        return plain(value.value if isinstance(value.value, str) else value.name)
    if value is None or isinstance(value, bool | PurePath):
        return value
    for kind, convert in _SCALARS:
        if isinstance(value, kind):
            return convert(value)
    if id(value) in around:
        return "..."
    around = (*around, id(value))
    if isinstance(value, type) or hasattr(value, "__qualname__"):
        return f"{getattr(value, '__module__', '')}.{value.__qualname__}"
    if type(value).__module__.startswith("omegaconf."):
        return plain(_from_omegaconf(value), around)
    if isinstance(value, Namespace | SimpleNamespace):
        value = vars(value)
    elif dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {_key(key): plain(each, around) for key, each in value.items()}
    if isinstance(value, Sequence | Set) and not isinstance(value, bytes | range):
        items = [plain(each, around) for each in (sorted(value, key=repr) if isinstance(value, Set) else value)]
        return tuple(items) if isinstance(value, tuple) else items
    if hasattr(value, "tolist") and hasattr(value, "shape"):
        size = value.numel() if hasattr(value, "numel") else value.size
        if size > _LARGEST_ARRAY:
            return f"{type(value).__name__}{tuple(value.shape)}"
        return plain(value.cpu().tolist() if hasattr(value, "cpu") else value.tolist(), around)
    text = str(value)
    return type(value).__name__ if "\n" in text or " at 0x" in text else text


def _key(key: Any) -> Any:
    found = plain(key)
    return found if isinstance(found, str | int | float) else str(found)


def _from_omegaconf(config: Any) -> Any:
    from omegaconf import OmegaConf
    from omegaconf.errors import OmegaConfBaseException

    try:
        return OmegaConf.to_container(config, resolve=True)
    except OmegaConfBaseException:
        return OmegaConf.to_container(config, resolve=False)
