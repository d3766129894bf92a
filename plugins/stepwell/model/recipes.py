"""Building the arguments that `LightningCLI` saved as recipes, such as {"class_path": ..., "init_args": ...}.

A recipe is a call that the file chooses. So unless the user trusts the file, nothing is imported, and a class must both
fit the parameter's annotation and come from code that the constructor itself vouches for.
"""

from __future__ import annotations

import dataclasses
import inspect
import pkgutil
import sys
from collections import abc
from contextlib import suppress
from enum import Enum
from functools import partial
from pathlib import PurePath
from types import SimpleNamespace, UnionType
from typing import Any, Union, get_args, get_origin, get_type_hints

import torch
from torch import nn

from stepwell_runtime.api import MisconfigurationException

#: The keys that `LightningCLI` adds to the hyperparameters. No constructor takes them.
MARK, OWN_CLASS = "_instantiator", "_class_path"
#: The parts of torch that only compute. Others download, load pickles or start processes.
_HARMLESS = ("torch.nn.modules.", "torch.nn.functional.", "torch._C._nn.", "torch.optim.")
_SEQUENCES = (list, tuple, set, frozenset, abc.Sequence, abc.Iterable)


class _MisfitError(Exception):
    """A value isn't of the kind that one member of a union asks for."""


def named_subclass(kind: type[Any], path: Any) -> type[Any]:
    """The subclass of `kind` that was trained, if this program has it. Otherwise `kind`, which may be its successor."""
    found = _imported(path) if isinstance(path, str) else None
    return found if isinstance(found, type) and issubclass(found, kind) else kind


def built_arguments(kind: type[Any], saved: dict[str, Any], trusted: bool) -> dict[str, Any]:
    """`saved`, with each value turned into what the annotation in `kind.__init__` asks for."""
    return {name: _Builder(kind, name, trusted).argument(kind, name, value) for name, value in saved.items()}


@dataclasses.dataclass
class _Builder:
    """Builds the argument `name` of `owner`, and all that is nested in it."""

    owner: type[Any]
    name: str
    trusted: bool

    def argument(self, kind: type[Any], name: str, value: Any) -> Any:
        try:
            return self._convert(value, _annotation(kind, name))
        except _MisfitError:
            if _is_recipe(value):
                raise self._refusal(value["class_path"], "which doesn't fit the parameter's annotation") from None
            return value

    def _convert(self, value: Any, hint: Any) -> Any:
        origin = get_origin(hint) or hint
        members = get_args(hint)
        if origin in (Union, UnionType):
            return self._first_that_fits(value, members)
        if hint in (Any, object):
            if _is_recipe(value):
                return self._object(value, object)
            if type(value) in (list, dict):
                return self._convert(value, list[Any] if type(value) is list else dict[Any, Any])
            return value
        if origin in _SEQUENCES and isinstance(value, list | tuple):
            fixed = origin is tuple and len(members) == len(value) and ... not in members
            hints = members if fixed else [members[0] if members else Any] * len(value)
            return (list if inspect.isabstract(origin) else origin)(map(self._convert, value, hints))
        if origin in (dict, abc.Mapping, abc.MutableMapping) and isinstance(value, dict):
            return {key: self._convert(each, members[1]) for key, each in value.items()} if members else value
        if origin is type and isinstance(value, str):
            return self._find(value, members[0] if members else object)
        if origin is abc.Callable and (isinstance(value, str) or _is_recipe(value)):
            return self._callable(value, members[-1] if members else Any)
        if isinstance(origin, type) and origin.__module__ != "builtins":
            return self._instance(value, origin)
        accepted = (int, float) if origin is float else origin if isinstance(origin, type) else object
        if _is_recipe(value) or not isinstance(value, accepted):
            raise _MisfitError
        return value

    def _first_that_fits(self, value: Any, members: tuple[Any, ...]) -> Any:
        if type(value) in members and not isinstance(value, dict | list):
            return value
        for member in members:
            with suppress(_MisfitError):
                return self._convert(value, member)
        raise _MisfitError

    def _instance(self, value: Any, kind: type[Any]) -> Any:
        if _is_recipe(value):
            return self._object(value, kind)
        if isinstance(value, str) and issubclass(kind, Enum) and value in kind.__members__:
            return kind[value]
        if isinstance(value, str) and issubclass(kind, PurePath):
            return kind(value)
        if isinstance(value, dict) and dataclasses.is_dataclass(kind):
            return kind(**self._arguments(kind, {"init_args": value}))
        if kind not in type(value).__mro__:
            raise _MisfitError
        return value

    def _callable(self, value: Any, returned: Any) -> Any:
        if isinstance(value, str):
            return self._find(value, object)
        if isinstance(returned, type) and returned not in (Any, object):
            # As for an optimizer, whose first arguments only the module can give.
            with suppress(_MisfitError):
                kind = self._find(value["class_path"], returned)
                return partial(kind, **self._arguments(kind, value))
        return self._object(value, object if self.trusted else nn.Module)

    def _object(self, recipe: dict[str, Any], base: type[Any]) -> Any:
        if base is object and not self.trusted:
            raise self._refusal(recipe["class_path"], "and no annotation says which classes are expected there")
        kind = self._find(recipe["class_path"], base)
        return kind(**self._arguments(kind, recipe))

    def _arguments(self, kind: type[Any], recipe: dict[str, Any]) -> dict[str, Any]:
        named = {name: self.argument(kind, name, each) for name, each in (recipe.get("init_args") or {}).items()}
        return {**named, **(recipe.get("dict_kwargs") or {})}

    def _find(self, path: str, base: Any) -> Any:
        found = pkgutil.resolve_name(path) if self.trusted else _imported(path)
        if found is None:
            raise self._refusal(path, "which this program hasn't imported")
        derives = base in (Any, object) or (isinstance(found, type) and base in found.__mro__)
        # Only a protocol or an abstract class can be met without deriving from it.
        if not (derives or (self.trusted and (getattr(base, "_is_protocol", False) or inspect.isabstract(base)))):
            raise _MisfitError
        if not (self.trusted or self._is_vouched_for(found, base)):
            raise self._refusal(
                path, f"which is from neither torch.nn, torch.optim nor {self.owner.__name__}'s package"
            )
        return found

    def _is_vouched_for(self, found: Any, base: Any) -> bool:
        home = str(getattr(found, "__module__", ""))
        if f"{home}.".startswith(_HARMLESS) or any(found is each for each in torch.serialization.get_safe_globals()):
            return True
        packages = {_package(self.owner), _package(base)} - {"torch", *sys.stdlib_module_names}
        return base not in (Any, object) and _package(found) in packages

    def _refusal(self, path: str, reason: str) -> MisconfigurationException:
        trust = (
            "" if self.trusted else " Or if you trust the file, which can then run any code, give weights_only=False."
        )
        return MisconfigurationException(
            f"The checkpoint builds {self.owner.__name__}'s argument {self.name!r} with {path}, {reason}. "
            f"Pass the object: load_from_checkpoint(path, {self.name}=...).{trust}"
        )


def _is_recipe(value: Any) -> bool:
    return isinstance(value, dict) and isinstance(value.get("class_path"), str)


def _package(kind: Any) -> str:
    return str(getattr(kind, "__module__", "")).partition(".")[0]


def _imported(path: str) -> Any:
    """What `path` names, or `None`. It doesn't use `getattr`, with which a package may import lazily."""
    module, _, name = path.rpartition(".")
    owner = sys.modules.get(module) or (_imported(module) if module else None)
    return getattr(owner, "__dict__", {}).get(name)


def _annotation(kind: type[Any], name: str) -> Any:
    """That of the nearest `__init__` which has one for `name`, since `**kwargs` may be handed up."""
    for each in kind.__mro__:
        method = inspect.unwrap(vars(each).get("__init__", object.__init__))
        if name in (annotations := getattr(method, "__annotations__", {})):
            # One at a time, since another may use a name that is imported only for type checkers.
            alone: Any = SimpleNamespace(__annotations__={name: annotations[name]})
            with suppress(NameError):
                return get_type_hints(alone, getattr(method, "__globals__", {}))[name]
            break
    return Any
