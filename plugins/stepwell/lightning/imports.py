"""Acting on a module as soon as the script has imported it, and not before."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class AfterImport:
    """A finder for `sys.meta_path`, which calls each of `actions` once, with the module of that name.

    An action waits while any module whose name starts with one of `unfinished` is being imported, since it needs those.
    """

    def __init__(self, actions: Mapping[str, Callable[[ModuleType], None]], unfinished: tuple[str, ...] = ()) -> None:
        self._actions, self._names, self._unfinished = dict(actions), set(actions), unfinished
        self._importing: list[str] = []

    def watch(self) -> None:
        """Takes the place of an earlier finder that was made for the same modules."""
        others = (each for each in sys.meta_path if not (isinstance(each, AfterImport) and each._names == self._names))
        sys.meta_path[:] = [self, *others]
        self._act()

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in self._actions and not name.startswith(self._unfinished):
            return None
        later = (each for each in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(each, "find_spec"))
        spec = next(filter(None, (each.find_spec(name, path, target) for each in later)), None)
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec.loader, self._execute)  # type: ignore[assignment]
        return spec

    def _execute(self, loader: Any, module: ModuleType) -> None:
        self._importing.append(name := module.__name__)
        try:
            loader.exec_module(module)
        finally:
            self._importing.remove(name)
        self._act()

    def _act(self) -> None:
        if not any(name.startswith(self._unfinished) for name in self._importing):
            for name in list(self._actions):
                if name in self._actions and name in sys.modules and name not in self._importing:
                    self._actions.pop(name)(sys.modules[name])


class _Loader:
    """Stands for a loader until its module runs."""

    def __init__(self, loader: Any, execute: Callable[[Any, ModuleType], None]) -> None:
        self._loader, self._execute = loader, execute

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._execute(self._loader, module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)
