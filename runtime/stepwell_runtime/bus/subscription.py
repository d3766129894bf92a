"""One subscriber's place on the bus: what it calls, when, and in which order."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from typing import TYPE_CHECKING, Any, TypeVar

from stepwell_runtime.errors import MisconfigurationException
from stepwell_runtime.visibility import handed_out, internal

if TYPE_CHECKING:
    from stepwell_runtime.bus.bus import Bus
    from stepwell_runtime.bus.events import Event

_Function = TypeVar("_Function", bound=Callable[..., Any])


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

    def remove(self) -> None:
        """Unsubscribes, from the next signal on. Removing twice is harmless."""
        self.bus.remove(self)

    @property
    @internal
    def filtered(self) -> bool:
        return self.every > 1 or self.once or self.when is not None

    def __call__(self, event: Event, **_: Any) -> Any:
        if self.every > 1:
            passes = self.bus.machines[event.machine].total.completed + (event.state != "completed")
            if passes % self.every:
                return None
        if self.when is not None and not self.when(event):
            return None
        if self.once:
            self.remove()
        return self.handler(event)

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


def check_callable(function: Any, role: str, *parameters: str) -> None:
    """Refuses now a function that would fail when it is called with `parameters`, hours into a run."""
    wanted = f"({', '.join(parameters)})"
    if not callable(function):
        raise MisconfigurationException(f"The {role} {function!r} isn't callable. Give a function of {wanted}.")
    if inspect.iscoroutinefunction(function) or inspect.isgeneratorfunction(function):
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
