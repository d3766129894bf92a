"""One of Lightning's two packages: its modules, its version, and which methods are still its own."""

from __future__ import annotations

import re
from functools import cache
from importlib import import_module
from typing import Any

from stepwell_runtime.api import MisconfigurationException

_OWN_MODULES = ("lightning", "pytorch_lightning", "lightning_fabric", "contextlib")


class Package:
    """Get one from `package_named`."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.release = release = import_module(name).__version__
        self.version = tuple(map(int, re.findall(r"\d+", release)[:2]))
        if self.version < (2, 0):
            raise MisconfigurationException(
                f"{name} is at version {release}, and stepwell.lightning needs 2.0 or later. Upgrade it, or use "
                "stepwell.Trainer with a stepwell.Module, which has the hooks of 1.5."
            )
        self.call = self.module("trainer.call")
        self.loop_utilities = self.module("loops.utilities")
        self.callbacks = self.module("callbacks")
        self.exceptions = self.module("utilities.exceptions")
        self.results = self.module("trainer.connectors.logger_connector.result")

    def module(self, path: str) -> Any:
        return import_module(f"{self.name}.{path}")

    def __reduce__(self) -> tuple[Any, ...]:
        return package_named, (self.name,)


@cache
def package_named(name: str) -> Package:
    return Package(name)


def is_stock(owner: Any, names: str, *classes: str) -> bool:
    """Whether each method in `names` is as one of Lightning's `classes` defines it: not overridden, nor patched.

    A method that this version of Lightning lacks counts as stock.
    """
    for name in names.split():
        if (method := getattr(owner, name, None)) is not None:
            function = getattr(method, "__func__", None)
            module = getattr(function, "__globals__", {}).get("__name__", "").partition(".")[0]
            if module not in _OWN_MODULES or getattr(function, "__qualname__", "").partition(".")[0] not in classes:
                return False
    return True


def is_profiled(trainer: Any) -> bool:
    """A profiler times every call, also of an empty hook, so with one nothing is left out."""
    profiler = trainer.profiler
    return not (is_stock(profiler, "start stop", "PassThroughProfiler") and is_stock(profiler, "profile", "Profiler"))


def call_as(module: Any, hook: str, function: Any, *args: Any) -> Any:
    """Calls `function` so that a `self.log` inside it counts as made in `hook`."""
    attributes = module.__dict__  # A module's own `__setattr__` takes longer than an empty hook.
    outer, attributes["_current_fx_name"] = attributes["_current_fx_name"], hook
    try:
        return function(*args)
    finally:
        attributes["_current_fx_name"] = outer
