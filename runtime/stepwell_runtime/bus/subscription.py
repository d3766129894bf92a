"""One subscriber's place on the bus: what it calls, when, and in which order."""

from __future__ import annotations

import asyncio
import concurrent
import functools
import inspect
import os
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from types import FunctionType, MethodType
from typing import TYPE_CHECKING, Any, TypeVar

from stepwell_runtime.errors import MisconfigurationException, warn_without_raising
from stepwell_runtime.resume.asynchronous import asynchronous_origin
from stepwell_runtime.visibility import handed_out, internal

if TYPE_CHECKING:
    from stepwell_runtime.bus.bus import Bus
    from stepwell_runtime.bus.events import Event

_Function = TypeVar("_Function", bound=Callable[..., Any])
_NOT_PLAIN = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_PLUMBING = tuple(os.path.dirname(file) + os.sep for file in (__file__, asyncio.__file__, concurrent.__file__))


class Order(IntEnum):
    """When a subscriber is heard. Any integer will do, such as `Order.USER + 1`; equals go by age."""

    PLACE = 100
    USER = 200
    DECIDE = 300
    PERSIST = 400
    REPORT = 500


@handed_out
@dataclass(eq=False, repr=False)
class Subscription:
    """What `on` and `around` return."""

    bus: Bus
    pattern: str
    handler: Callable[..., Any]
    #: Names the handler in errors, profiles and saved positions.
    name: str
    order: int = Order.USER
    serial: int = 0
    every: int = 1
    once: bool = False
    when: Callable[[Any], Any] | None = None
    durable: bool = False
    this_run: bool = False
    name_only: bool = False
    on_error: str = "raise"
    background: bool = False
    #: The clock's key, if `every` was given in steps or in time.
    _interval: str | None = None
    _removed: bool = False
    #: In this run: how often the handler has raised, and how many of those times the last warning knew of.
    _errors: int = 0
    _warned_of: int = 0

    def remove(self) -> None:
        """Unsubscribes, from the next signal on. Removing twice is harmless."""
        self.bus.remove(self)

    @property
    @internal
    def filtered(self) -> bool:
        plain = self.every == 1 and self._interval is None and self.when is None and self.on_error == "raise"
        return self.once or self.background or not plain

    def __call__(self, event: Event, **_: Any) -> Any:
        if self.every > 1:
            passes = self.bus.machines[event.machine].total.completed + (event.state != "completed")
            if passes % self.every:
                return None
        if self._interval is not None and not self.bus.runtime.clock.is_due(self._interval):
            return None
        result = None
        try:
            if self.when is not None and not self.when(event):
                return None
            if self.once:
                self.remove()
            result = self.bus.background.deliver(self, event) if self.background else self.handler(event)  # type: ignore[func-returns-value]
        except Exception as error:
            if self.on_error == "raise" or asynchronous_origin(error) is not None:
                raise
            self.warn_of(error, event.name)
        # Only now, since a handler that fails the run is heard again after the resume.
        if self._interval is not None:
            self.bus.runtime.clock.mark(self._interval)
        return result

    @internal
    def warn_of(self, error: BaseException, signal: str) -> None:
        """At the first error, the tenth, the hundredth and so on."""
        self._errors += 1
        if self._errors >= 10 * self._warned_of:
            self._warned_of, frames = self._errors, traceback.extract_tb(error.__traceback__)
            # The handler's own line, and not one deep in a library that it called.
            frame = next((each for each in frames if not each.filename.startswith(_PLUMBING)), frames[-1])
            what = "".join(traceback.format_exception_only(error)).strip()[:1000]
            count = f" That is {self._errors} times now." if self._errors > 1 else " Not every repeat will be reported."
            warn_without_raising(
                f"The handler {self.name} raised {what} at the signal {signal} ({frame.filename}:{frame.lineno}), "
                f"and the run goes on.{count}"
            )

    @internal
    def sum_up_errors(self) -> None:
        errors, warned_of, self._errors, self._warned_of = self._errors, self._warned_of, 0, 0
        if errors > warned_of:
            warn_without_raising(f"The handler {self.name} raised {errors} times in this run.")

    def __repr__(self) -> str:
        return f"<Subscription {self.name} on {self.pattern!r}, order {int(self.order)}>"


def fixed_name(name: str) -> Callable[[_Function], _Function]:
    """Gives a built-in handler the name that checkpoints know it by, whatever the code comes to call it.

    "{cls}" stands for the class of the object that it is bound to, which may be a user's subclass.
    """

    def mark(function: _Function) -> _Function:
        function.__dict__["fixed_name"] = name
        return function

    return mark


def name_of(function: Callable[..., Any]) -> str:
    """A name that is the same in every process."""
    while isinstance(function, functools.partial):
        function = function.func
    if isinstance(fixed := getattr(function, "fixed_name", None), str):
        return fixed.format(cls=type(getattr(function, "__self__", None)).__name__)
    if inspect.ismethod(function):
        return f"{type(function.__self__).__name__}.{function.__name__}"
    name = getattr(function, "__qualname__", None)
    return name if isinstance(name, str) else type(function).__name__


def _plain_parameters(function: Any) -> int | None:
    """How many a plain function or method takes, if all are positional. `inspect.signature` would slow set-up."""
    bound = type(function) is MethodType
    plain = function.__func__ if bound else function
    if type(plain) is not FunctionType or plain.__code__.co_kwonlyargcount or plain.__code__.co_flags & _NOT_PLAIN:
        return None
    return plain.__code__.co_argcount - bound if vars(plain).keys() <= {"fixed_name"} else None


def is_async(function: Any) -> bool:
    if _plain_parameters(function) is not None:
        return False
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


def check_callable(function: Any, role: str, *parameters: str, awaited: bool = False) -> None:
    """Refuses now a function that would fail when it is called with `parameters`, hours into a run."""
    if _plain_parameters(function) == len(parameters):
        return
    wanted = f"({', '.join(parameters)})"
    if not callable(function):
        raise MisconfigurationException(f"The {role} {function!r} isn't callable. Give a function of {wanted}.")
    generator = inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function)
    if generator or (is_async(function) and not awaited):
        raise MisconfigurationException(
            f"The {role} {name_of(function)} is a coroutine or a generator, so calling it would run nothing. "
            f"Give a plain function of {wanted}."
        )
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):
        return
    try:
        signature.bind(*parameters)
    except TypeError:
        raise MisconfigurationException(
            f"The {role} {name_of(function)}{signature} can't be called as {wanted}. Make it take exactly {wanted}."
        ) from None
