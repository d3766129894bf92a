"""Recognising Lightning's objects by the names of their classes, which needs no import."""

from __future__ import annotations

import sys
from typing import Any

_PACKAGES = ("lightning", "pytorch_lightning", "lightning_fabric")


def in_use() -> bool:
    return "lightning" in sys.modules or "pytorch_lightning" in sys.modules


def lightning_bases(kind: type) -> dict[str, type]:
    """Lightning's classes among `kind` and its bases, by name, nearest first."""
    own = (each for each in kind.__mro__ if each.__module__.partition(".")[0] in _PACKAGES)
    return {each.__name__: each for each in own}


def is_a(value: Any, name: str) -> bool:
    """Whether `value` is an instance of Lightning's class of this name."""
    return name in lightning_bases(type(value))


def stands_for(callback: Any, kind: type) -> bool:
    """Whether `callback` is of our class `kind`, or of Lightning's of the same name."""
    return isinstance(callback, kind) or is_a(callback, kind.__name__)
