"""Values in a checkpoint that aren't plain data, between reading the file and handing them to their owners."""

from __future__ import annotations

import argparse
import functools
import inspect
import types
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

#: No value. `None` is one.
ABSENT: Any = type("Absent", (), {"__reduce__": lambda _: "ABSENT", "__module__": __name__})()

_NAMESPACES = (argparse.Namespace, types.SimpleNamespace)
_SIMPLE = frozenset({type(None), bool, int, float, str})


@dataclass(eq=False)
class Pickled:
    """Stands in a loaded checkpoint where an object was."""

    where: str
    #: The object's copy, if the user has allowed it to be loaded.
    value: Any = ABSENT
    #: What `kind_of` said of it. Older files don't tell.
    kind: str | None = None
    #: Its name among the run's objects, if it was one of them.
    name: str | None = None
    #: Its `state_dict`, if it was a scheduler.
    state: Any = None
    is_function: bool = False
    #: Whether it couldn't even be pickled.
    unsaved: bool = False
    #: The entry as the file had it.
    stored: Any = None

    @property
    def has_counterpart(self) -> bool:
        """Whether the script makes the object itself, so that a resume needs no copy of it."""
        return self.name is not None or self.state is not None or self.is_function


@dataclass(eq=False)
class Held:
    """A scheduler inside a state, with the state that it had at some earlier moment."""

    scheduler: Any
    state: Any


def is_pickled(value: Any) -> bool:
    return isinstance(value, Pickled)


def is_function(value: Any) -> bool:
    return inspect.isroutine(value) or isinstance(value, functools.partial)


def is_scheduler(value: Any) -> bool:
    has_state = hasattr(type(value), "state_dict") and hasattr(type(value), "load_state_dict")
    return has_state and hasattr(getattr(value, "__dict__", {}).get("optimizer"), "param_groups")


def kind_of(value: Any) -> str:
    """The name of a function, or of any other object's class. It has no module, which may be `__main__` or not."""
    if isinstance(value, functools.partial):
        given = [*enumerate(value.args), *value.keywords.items()]
        simple = ", ".join(f"{key}={each!r}" for key, each in given if type(each) in _SIMPLE)
        return f"partial({kind_of(value.func)}, {simple})"
    if inspect.isfunction(value) and value.__name__ == "<lambda>":
        code = value.__code__  # Its neighbours have the same name.
        return f"lambda of {[*code.co_names, *(each for each in code.co_consts if type(each) in (int, float))]}"
    return str(getattr(value, "__qualname__", "")) if inspect.isroutine(value) else type(value).__qualname__


def items_of(value: Any) -> Iterator[tuple[Any, Any]]:
    """The keys and values of a container, and nothing for any other value."""
    if isinstance(value, dict):
        yield from value.items()
    elif isinstance(value, _NAMESPACES):
        yield from vars(value).items()
    elif isinstance(value, list | tuple | deque | set | frozenset) and not _SIMPLE.issuperset(map(type, value)):
        yield from enumerate(value)


def holds(value: Any, wanted: Callable[[Any], bool]) -> bool:
    return wanted(value) or any(wanted(key) or holds(each, wanted) for key, each in items_of(value))


def item_of(container: Any, key: Any) -> Any:
    if isinstance(container, dict):
        return container.get(key, ABSENT)
    if isinstance(container, list | tuple | deque):
        return container[key] if isinstance(key, int) and key < len(container) else ABSENT
    return vars(container).get(key, ABSENT) if isinstance(container, _NAMESPACES) else ABSENT


def replace_in(saved: Any, live: Any, replace: Callable[[Any, Any], Any]) -> Any:
    """Puts `replace(leaf, the value at its place in live)` for each leaf of `saved`, in place where that can be.

    An `ABSENT` result is left out of a dict or a set, and is `None` in a sequence.
    """
    if isinstance(saved, _NAMESPACES):
        replace_in(vars(saved), live, replace)
        return saved
    if isinstance(saved, dict):
        keys = {key: replace(key, ABSENT) for key in saved if isinstance(key, Pickled)}
        if keys:
            pairs = [(keys.get(key, key), each) for key, each in saved.items()]
            saved.clear()
            saved.update({key: each for key, each in pairs if key is not ABSENT})
        for key, each in list(saved.items()):
            if (new := replace_in(each, item_of(live, key), replace)) is ABSENT:
                del saved[key]
            elif new is not each:
                saved[key] = new
        return saved
    if type(saved) not in (list, tuple, deque, set, frozenset):
        return replace(saved, live)
    if _SIMPLE.issuperset(map(type, saved)):
        return saved
    items = [replace_in(each, item_of(live, index), replace) for index, each in enumerate(saved)]
    if isinstance(saved, set | frozenset):
        return type(saved)(each for each in items if each is not ABSENT)
    items = [None if each is ABSENT else each for each in items]
    return deque(items, saved.maxlen) if isinstance(saved, deque) else type(saved)(items)


def unwrap(saved: Any) -> tuple[Any, list[str]]:
    """Gives `saved` the objects that were loaded, in place, and takes out the others, whose places are listed."""
    left_out = []

    def value_of(leaf: Any, _: Any) -> Any:
        if not isinstance(leaf, Pickled):
            return leaf
        if leaf.value is ABSENT and not leaf.unsaved:
            left_out.append(leaf.where)
        return leaf.value

    return replace_in(saved, ABSENT, value_of), left_out
