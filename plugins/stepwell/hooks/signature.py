"""Fitting a hook's arguments to its signature, once, so that calling it inspects nothing."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

from stepwell.hooks.rules import rules_of
from stepwell_runtime.api import Event, MisconfigurationException, positional_names

#: Where an event holds the arguments that aren't fields of the same name.
_PATHS = {"stage": "trainer.state.fn"}


class Fitted(NamedTuple):
    """`function` takes the values of `names`, by position."""

    function: Callable[..., Any]
    names: tuple[str, ...]

    def call(self, **values: Any) -> Any:
        return self.function(*[values[name] for name in self.names])

    def handler(self) -> Callable[[Event], Any]:
        """A function of an event. It is made of parts that pickle, since a strategy may send it to a process."""
        if not self.names:
            return partial(_call_with_none, self.function)
        read = attrgetter(*[_PATHS.get(name, name) for name in self.names])
        return partial(_call_with_one if len(self.names) == 1 else _call_with_several, self.function, read)


def fit_hook(owner: Any, name: str, offered: tuple[str, ...]) -> Fitted:
    """The hook `name`, with as many of the `offered` arguments as it takes. Refuses one that can't be called."""
    function = getattr(owner, name)
    # Another library's hook that takes `*args` may pass them on to a base class that knows fewer.
    offered = offered[: rules_of(owner).lengths.get(name)]
    label = f"{type(owner).__name__}.{name}"
    wanted = f"({', '.join(offered)})"
    if _runs_later(function):
        raise MisconfigurationException(
            f"{label} is a coroutine or a generator, so calling it would run nothing. Make it a plain method."
        )
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):
        return Fitted(function, offered)
    names, takes_more = positional_names(function)
    positional = offered if takes_more else offered[: len(names)]
    keyword_only = {each.name for each in signature.parameters.values() if each.kind is each.KEYWORD_ONLY}
    keywords = tuple(each for each in offered if each in keyword_only)
    positional = tuple(each for each in positional if each not in keywords)
    # Only trailing arguments can be left out. Without this check the rest would arrive under the wrong names.
    skips_the_first = bool(names) and len(positional) < len(offered) and names[0] in offered[1:]
    if skips_the_first or not _binds(signature, positional, keywords):
        raise MisconfigurationException(
            f"{label}({', '.join(signature.parameters)}) can't be called with {wanted}. Take those arguments in that "
            "order, leaving out only the last ones, and give any other parameter a default."
        )
    return Fitted(partial(_call_by_keyword, function, keywords) if keywords else function, positional + keywords)


def _runs_later(function: Any) -> bool:
    # A mock that imitates a function has flags that are mocks too, and would pass for anything.
    flags = getattr(getattr(function, "__code__", None), "co_flags", 0)
    return isinstance(flags, int) and (inspect.iscoroutinefunction(function) or inspect.isgeneratorfunction(function))


def _binds(signature: inspect.Signature, positional: tuple[str, ...], keywords: tuple[str, ...]) -> bool:
    try:
        signature.bind(*positional, **dict.fromkeys(keywords))
    except TypeError:
        return False
    return True


def _call_with_none(function: Callable[[], Any], event: Event) -> Any:
    return function()


def _call_with_one(function: Callable[[Any], Any], read: Callable[[Event], Any], event: Event) -> Any:
    return function(read(event))


def _call_with_several(function: Callable[..., Any], read: Callable[[Event], Any], event: Event) -> Any:
    return function(*read(event))


def _call_by_keyword(function: Callable[..., Any], keywords: tuple[str, ...], *values: Any) -> Any:
    split = len(values) - len(keywords)
    return function(*values[:split], **dict(zip(keywords, values[split:], strict=True)))
