"""Marks for what isn't public although it has no underscore. The reference and the pin of the API leave it out."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Class = TypeVar("_Class", bound=type)


def internal(function: _Function) -> _Function:
    """Marks a method that other parts of Stepwell call and users don't. It's in no reference, and may change."""
    function.__dict__["is_internal"] = True
    return function


def handed_out(kind: _Class) -> _Class:
    """Marks a class whose instances users are given and never build, so that its constructor may change."""
    internal(vars(kind)["__init__"])
    return kind
