"""What a class's signature says about its arguments."""

from __future__ import annotations

import inspect
import types
import typing
from collections.abc import Iterator
from typing import Any

STARRED = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


def signature(kind: Any) -> dict[str, inspect.Parameter]:
    try:
        return dict(inspect.signature(kind).parameters)
    except (TypeError, ValueError):
        return {}


def parameters(kind: Any) -> dict[str, inspect.Parameter]:
    """The named parameters with their hints evaluated, and those of the bases that `**kwargs` may be passed to."""
    found: dict[str, inspect.Parameter] = {}
    for owner in getattr(kind, "__mro__", [kind]):
        own = signature(owner)
        hints = _hints(owner)
        for key, each in own.items():
            if each.kind not in STARRED:
                found.setdefault(key, each.replace(annotation=hints.get(key, each.annotation)))
        if not any(each.kind is each.VAR_KEYWORD for each in own.values()):
            break
    return found


def types_in(hint: Any) -> Iterator[Any]:
    """Every class that `hint` mentions, at any depth. A literal counts as its value's class."""
    origin = typing.get_origin(hint)
    if origin is typing.Literal:
        yield from map(type, typing.get_args(hint))
        return
    if isinstance(kind := origin or hint, type) and kind not in (types.UnionType, inspect.Parameter.empty):
        yield kind
    for each in hint if isinstance(hint, list) else typing.get_args(hint):
        yield from types_in(each)


def is_text_or_number(hint: Any) -> bool:
    """Whether `hint` is a union such as `int | str | None`."""
    members = typing.get_args(hint) if typing.get_origin(hint) in (typing.Union, types.UnionType) else ()
    return str in members and all(each in (str, int, float, bool, type(None)) for each in members)


def _hints(kind: Any) -> dict[str, Any]:
    try:
        return typing.get_type_hints(kind.__init__ if inspect.isclass(kind) else kind)
    except (NameError, TypeError, AttributeError):  # Names that are imported for type checkers only.
        return {}
