"""The class that one of Lightning's objects has for the length of a run.

Our class goes between the user's and Lightning's: `Model, stepwell.Module, LightningModule`. So `self.log` and
`super().log` reach us, Lightning's empty hooks lie behind our placeholders, and `isinstance` holds for both sides.

A class that goes between may have two methods: `_borrowed(kept)` returns the attributes that it needs, which are taken
away again afterwards, and `_handed_back()` those that Lightning's class is to find then.
"""

from __future__ import annotations

import abc
import copyreg
import inspect
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from stepwell.hooks.rules import HookRules
from stepwell.interop.kinds import lightning_bases
from stepwell_runtime.api import overridden, placeholder, positional_names

_BORROWED = "_borrowed_names"
#: Lightning 2 refuses a module that has one of these hooks of 1.5, so they can't be meant as anything else.
_STILL_HOOKS = ("training_epoch_end", "validation_epoch_end", "test_epoch_end")
_IGNORE_SUBCLASS: Any = classmethod(lambda kind: None)
_MAKING_A_CLASS = threading.RLock()

#: One of our classes, and the class of Lightning's that it goes in front of.
Insertion = tuple[type, type]


def is_visiting(value: Any) -> bool:
    return _BORROWED in getattr(value, "__dict__", ())


def visiting_class(own: type, insertions: Sequence[Insertion], rules: HookRules, **on_top: Any) -> type:
    """A subclass of `own` with the same name. The last insertion is in front of the class that declares the hooks."""
    bridges = [_subclass(theirs, (ours, theirs), _from_behind(own, ours, theirs)) for ours, theirs in insertions]
    ours, theirs = insertions[-1]
    # An object can only take a class that is laid out like its own, and the first base decides the layout.
    first = _subclass(theirs, (theirs,), {}) if any(own is each for _, each in insertions) else own
    hooks = [name for name in dir(ours) if _is_hook(ours, name) and name not in _STILL_HOOKS]
    # Lightning 2 never calls the hooks of 1.5, so a method of such a name is the user's own business.
    unheard = [name for name in hooks if not hasattr(theirs, name) and overridden(own, name)]
    signatures = {name: positional_names(getattr(theirs, name)) for name in hooks if hasattr(theirs, name)}
    lengths = {name: len(names) - 1 for name, (names, more) in signatures.items() if not more}
    namespace = {
        **{name: _unheard(inspect.getattr_static(own, name)) for name in unheard},
        "_own_class": own,
        "hook_rules": rules._replace(adapts=own, lengths=lengths),
        "__new__": _new_of_own_class,
        "__reduce_ex__": _reduce,
        "__init_subclass__": _IGNORE_SUBCLASS,
        **on_top,
    }
    with _unaware_of_subclasses(first):
        return _subclass(own, (first, *bridges), namespace)


def arrive(adopted: Any, kind: type, kept: dict[str, Any]) -> None:
    """Gives `adopted` the class `kind`. `kept` is what it had borrowed on its last visit."""
    own = type(adopted)
    adopted.__class__ = kind
    try:
        borrowed = adopted._borrowed(kept) if hasattr(kind, "_borrowed") else {}
    except BaseException:
        adopted.__class__ = own
        raise
    borrowed = {name: value for name, value in borrowed.items() if name not in vars(adopted)}
    vars(adopted).update(borrowed, **{_BORROWED: tuple(borrowed)})


def borrowed_by(adopted: Any) -> dict[str, Any]:
    return {name: vars(adopted)[name] for name in vars(adopted)[_BORROWED]}


def leave(adopted: Any) -> None:
    # FSDP gives a module a class of its own making, which has to stay.
    if "_own_class" in vars(type(adopted)):
        attributes = _own_attributes(adopted)
        adopted.__class__ = adopted._own_class
        for name in vars(adopted).keys() - attributes.keys():
            del vars(adopted)[name]
        vars(adopted).update(attributes)


def _own_attributes(adopted: Any) -> dict[str, Any]:
    foreign = {_BORROWED, "_logs_to", *vars(adopted)[_BORROWED]}
    handed_back = adopted._handed_back() if hasattr(type(adopted), "_handed_back") else {}
    return {**{name: value for name, value in vars(adopted).items() if name not in foreign}, **handed_back}


def _subclass(like: type, bases: tuple[type, ...], namespace: dict[str, Any]) -> type:
    names = {"__module__": like.__module__, "__qualname__": like.__qualname__, "__doc__": like.__doc__}
    # The user's metaclass is kept but not run, since it may register the class or rewrite it.
    plain: Any = abc.ABCMeta if isinstance(like, abc.ABCMeta) else type
    made: type = plain.__new__(type(like), like.__name__, bases, {**names, **namespace})
    return made


@contextmanager
def _unaware_of_subclasses(kind: type) -> Iterator[None]:
    """Holds back `__init_subclass__`, with which a user's class would register ours, or reset its own options."""
    with _MAKING_A_CLASS:
        own = vars(kind).get("__init_subclass__")
        type.__setattr__(kind, "__init_subclass__", _IGNORE_SUBCLASS)
        try:
            yield
        finally:
            if own is None:
                type.__delattr__(kind, "__init_subclass__")
            else:
                type.__setattr__(kind, "__init_subclass__", own)


def _from_behind(own: type, ours: type, theirs: type) -> dict[str, Any]:
    """What `ours` would hide of the user's mixins that come after `theirs`, as one derived from `ModelHooks` does."""
    behind = own.__mro__[own.__mro__.index(theirs) :]
    found = {}
    for name in dir(ours):
        owner = next((each for each in behind if name in vars(each)), theirs)
        if owner not in (*theirs.__mro__, *lightning_bases(own).values()) and callable(getattr(theirs, name, None)):
            found[name] = vars(owner)[name]
    # Our private methods call `super()`, and so hide nothing.
    return {name: member for name, member in found.items() if not name.startswith("_")}


def _is_hook(ours: type, name: str) -> bool:
    member = inspect.getattr_static(ours, name, None)
    return inspect.isfunction(member) and not overridden(ours, name)


def _unheard(method: Any) -> Callable[..., Any]:
    return placeholder(lambda self, *args, **kwargs: method.__get__(self, type(self))(*args, **kwargs))


def _new_of_own_class(kind: Any, *args: Any, **kwargs: Any) -> Any:
    """`type(self)(...)` in a hook builds an object that isn't visiting."""
    return kind._own_class(*args, **kwargs)


def _reduce(adopted: Any, protocol: int) -> tuple[Any, ...]:
    """Neither is a copy, or a pickle."""
    twin = object.__new__(adopted._own_class)
    vars(twin).update(_own_attributes(adopted))
    names = vars(copyreg)["_slotnames"](adopted._own_class)
    slots = {name: getattr(adopted, name) for name in names if hasattr(adopted, name)}
    for name, value in slots.items():
        setattr(twin, name, value)
    # Before Python 3.11, `object` has no `__getstate__`.
    state = twin.__getstate__() if hasattr(twin, "__getstate__") else (vars(twin), slots) if slots else vars(twin)
    return vars(copyreg)["_reconstructor"], (adopted._own_class, object, None), state
