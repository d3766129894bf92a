"""What the functions that a stream calls can keep from one call to the next: generators, and variables."""

from __future__ import annotations

import sys
import sysconfig
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from itertools import islice
from operator import getitem
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from stepwell_runtime.data.digests import digest
from stepwell_runtime.data.own_generators import is_foreign, own_generators
from stepwell_runtime.resume.generators import Attribute, is_generator

_LEVELS, _ELEMENTS = 6, 8
_CONTAINERS = (list, dict, set, deque, bytearray)
_LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})


class Variables:
    """The closures, globals, defaults and attributes that the user's own code leads to, from `roots`."""

    def __init__(self, roots: Iterable[Any]) -> None:
        self.generators: list[Attribute] = []
        self._watched: list[tuple[str, Callable[[], Any], Any]] = []
        self._seen: set[int] = set()
        for root in roots:
            self._visit("an argument", root, (), _LEVELS)

    def changed(self) -> str | None:
        """The name of one that isn't as it was."""
        return next((name for name, read, before in self._watched if _summary(read()) != before), None)

    def _watch(self, name: str, read: Callable[[], Any], names: Iterable[str], levels: int) -> None:
        try:
            value = read()
        except ValueError:  # an empty cell
            return
        if value is None or isinstance(value, (int, float, str, bytes, *_CONTAINERS)) or hasattr(type(value), "shape"):
            self._watched.append((name, read, _summary(value)))
        self._visit(name, value, names, levels)

    def _visit(self, name: str, value: Any, names: Iterable[str], levels: int) -> None:
        """`names` are those that the code which has `value` mentions."""
        if not levels or id(value) in self._seen or isinstance(value, type | ModuleType | str | int | float | None):
            return
        self._seen.add(id(value))
        levels -= 1
        if is_generator(value):
            self.generators.append(Attribute([value], 0))
        elif isinstance(value, partial):
            self._visit(name, value.func, names, levels)
            self._visit_each(name, value.args, names, levels)
            self._visit_each(name, value.keywords, names, levels)
        elif isinstance(value, MethodType):
            self._visit(name, value.__func__, names, levels)
            code = getattr(value.__func__, "__code__", None)
            self._visit(name, value.__self__, _names_in(code) if code else (), levels)
        elif isinstance(value, FunctionType):
            if _is_users(value.__module__):
                self._visit_function(value, levels)
        elif isinstance(value, list | tuple | dict):
            self._visit_each(name, value, names, levels)
        elif hasattr(value, "__dict__"):
            self._visit_object(value, names, levels)

    def _visit_each(self, name: str, values: Any, names: Iterable[str], levels: int) -> None:
        named = isinstance(values, dict)
        for key in list(islice(values if named else range(len(values)), _ELEMENTS)):
            value = values[key]
            if isinstance(value, _CONTAINERS):
                self._watch(
                    key if named and isinstance(key, str) else name, partial(getitem, [value], 0), names, levels
                )
            else:
                self._visit(name, value, names, levels)

    def _visit_function(self, function: FunctionType, levels: int) -> None:
        names = _names_in(function.__code__)
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            self._watch(name, partial(getattr, cell, "cell_contents"), names, levels)
        for name in names:
            if name in function.__globals__:
                self._watch(name, partial(function.__globals__.get, name), names, levels)
        for defaults in (function.__defaults__ or (), function.__kwdefaults__ or {}):
            self._visit_each(f"a default of {function.__name__}", defaults, names, levels)

    def _visit_object(self, value: Any, names: Iterable[str], levels: int) -> None:
        own, attributes = _is_users(type(value).__module__) or type(value) is SimpleNamespace, vars(value)
        if own:
            for name in [each for each in attributes if each in names or not is_foreign(value)]:
                self._watch(f"{type(value).__name__}.{name}", partial(attributes.get, name), names, levels)
            for name in ("__call__", *names):
                if isinstance(method := getattr(type(value), name, None), FunctionType):
                    self._visit(name, method, (), levels)
        elif not is_foreign(value):  # A library's variables may be caches.
            self.generators += own_generators(value).values()


def _summary(value: Any) -> Any:
    if isinstance(value, _CONTAINERS):
        return len(value), digest(list(islice(value.values() if isinstance(value, dict) else value, _ELEMENTS)))
    return repr(value) if isinstance(value, int | float) else value if isinstance(value, str | bytes) else digest(value)


def _names_in(code: CodeType) -> list[str]:
    inner = (name for each in code.co_consts if isinstance(each, CodeType) for name in _names_in(each))
    return list(dict.fromkeys([*code.co_names, *inner]))


def _is_users(module: str) -> bool:
    file = getattr(sys.modules.get(module), "__file__", None)
    return module.partition(".")[0] not in sys.stdlib_module_names and not str(file).startswith(_LIBRARIES)
