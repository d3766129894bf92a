"""Putting our trainer in the place of Lightning's, under both of its package names."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any

#: Each of Lightning's packages, and the module that has our trainer for it.
_OURS = {"lightning.pytorch": "stepwell.lightning.unified", "pytorch_lightning": "stepwell.lightning.standalone"}


def install() -> None:
    """Makes `Trainer` of `lightning` and of `pytorch_lightning` Stepwell's, in this process.

    Call it before the modules that import or subclass `Trainer`. It imports neither package: one that isn't loaded
    yet is changed when it is.
    """
    for package in _OURS.keys() & sys.modules.keys():
        _replace_in(package)
    if not any(isinstance(each, _OnImport) for each in sys.meta_path):
        sys.meta_path.insert(0, _OnImport())


def default_trainer() -> Any:
    """The trainer for the package that the program uses, or else for the one that is installed."""
    loaded = [package for package in _OURS if package in sys.modules]
    package = loaded[0] if loaded else "lightning.pytorch" if find_spec("lightning") else "pytorch_lightning"
    return import_module(_OURS[package]).Trainer


def _replace_in(package: str) -> None:
    ours = getattr(import_module(_OURS[package]), "Trainer", None)
    if ours is None:  # Our module is what imports the package, and calls this again once it has its class.
        return
    for name in (package.partition(".")[0], package, f"{package}.trainer", f"{package}.trainer.trainer"):
        vars(sys.modules[name])["Trainer"] = ours


def finish_installing(package: str) -> None:
    if any(isinstance(each, _OnImport) for each in sys.meta_path):
        _replace_in(package)


class _OnImport:
    """Finds a package as the other finders would, and replaces its trainer once it has been run."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in _OURS:
            return None
        later: list[Any] = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec: ModuleSpec | None = next(filter(None, (each.find_spec(name, path, target) for each in later)), None)
        if spec is not None and spec.loader is not None:
            spec.loader = _Replacing(spec.loader)  # type: ignore[assignment]
        return spec


class _Replacing:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        _replace_in(module.__name__)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)
