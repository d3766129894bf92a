"""Putting our trainer in the place of Lightning's, under both of its package names."""

from __future__ import annotations

import sys
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any

from stepwell.lightning.imports import AfterImport

#: Each of Lightning's packages, and the module that has our trainer for it.
_OURS = {"lightning.pytorch": "stepwell.lightning.unified", "pytorch_lightning": "stepwell.lightning.standalone"}


def install() -> None:
    """Makes `Trainer` of `lightning` and of `pytorch_lightning` Stepwell's, in this process.

    Call it before the modules that import or subclass `Trainer`. It imports neither package: one that isn't loaded
    yet is changed when it is.
    """
    AfterImport(dict.fromkeys(_OURS, _replace_in), unfinished=tuple(_OURS.values())).watch()


def default_trainer() -> Any:
    """The trainer for the package that the program uses, or else for the one that is installed."""
    loaded = [package for package in _OURS if package in sys.modules]
    package = loaded[0] if loaded else "lightning.pytorch" if find_spec("lightning") else "pytorch_lightning"
    return import_module(_OURS[package]).Trainer


def _replace_in(package: ModuleType) -> None:
    if not hasattr(package, "Trainer"):  # A script may have a folder of its own by that name.
        return
    name = package.__name__
    ours = import_module(_OURS[name]).Trainer
    for each in (name.partition(".")[0], name, f"{name}.trainer", f"{name}.trainer.trainer"):
        vars(sys.modules[each])["Trainer"] = ours
