"""What the overloads of `on` are made of. Only type checkers import this file."""

from __future__ import annotations

from collections.abc import Callable, Coroutine
from datetime import timedelta
from typing import Any, Generic, Literal, Protocol, TypeAlias, TypeVar

from typing_extensions import TypedDict

from stepwell_runtime.module import Module

_Event = TypeVar("_Event")
_Heard = TypeVar("_Heard", covariant=True)
_Result = TypeVar("_Result")


class Options(TypedDict, Generic[_Event], total=False):
    """The keywords of `Bus.on`."""

    every: int | str | timedelta
    once: bool
    when: Callable[[_Event], object] | None
    order: int
    name: str | None
    durable: bool
    this_run: bool
    name_only: bool
    on_error: Literal["raise", "warn"]
    background: bool


class Decorator(Protocol[_Heard]):
    """Its result takes any event, so that a second `on` can be stacked on it."""

    def __call__(self, handler: Callable[[_Heard], _Result], /) -> Callable[..., _Result]: ...


class HandlerMustTake(Generic[_Event]):
    """Names the right event in a type checker's message."""


#: No type says "any text but these names", so a handler that doesn't fit its signal would pass as one for a glob. An
#: earlier overload catches it, and returns the one type that mypy and pyright both refuse to see dropped.
Mismatch: TypeAlias = Coroutine[None, None, HandlerMustTake[_Event]]


class UsersModule(Module, Any):  # type: ignore[misc]
    """A `Module` that has the user's attributes too, and can be assigned to a variable of the user's class."""

    def __getattr__(self, name: str) -> Any: ...
