"""Running under `torch.compile`: its wrapper compiles `forward` only, and it takes our counters for constants."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, update_wrapper
from typing import Any

import torch

from stepwell_runtime.api import Event, Module, Runtime, overridden

_STEPS = ("training_step", "validation_step", "test_step", "predict_step")
_COUNTERS = r".*\._?trainer\.(global_step|current_epoch)$"


class _CompiledStep:
    def __init__(self, module: Module, name: str, compiler: Any) -> None:
        step = getattr(module, name)
        update_wrapper(self, step)
        self._module = module
        self._name = name
        self._compiled = compiler(step)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._compiled(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy of the module that is made during the run must step its own weights.
        return partial, (getattr(type(self._module), self._name), self._module)


class VaryingCounters:
    """The compiler takes an integer that it reaches through a module for a constant, and compiles for each value."""

    def attach(self, runtime: Runtime) -> None:
        runtime.bus.around("run", _with_varying_counters)


def _with_varying_counters(event: Event, work: Callable[[], Any]) -> Any:
    config: Any = getattr(torch.compiler, "config", None)
    listed = getattr(config, "dynamic_sources", None)
    if listed is None or _COUNTERS in listed:
        return work()
    with config.patch(dynamic_sources=f"{listed},{_COUNTERS}".lstrip(",")):
        return work()


@contextmanager
def unwrapped(given: Any) -> Iterator[Any]:
    """The module inside a compiled one, with its steps compiled in the same way meanwhile. Any other as it is."""
    module = getattr(given, "_orig_mod", None)
    if isinstance(given, Module) or not isinstance(module, Module):
        yield given
        return
    names = [name for name in _STEPS if overridden(module, name) and name not in vars(module)]
    vars(module).update({name: _CompiledStep(module, name, given.dynamo_ctx) for name in names})
    try:
        yield module
    finally:
        for name in names:
            vars(module).pop(name, None)
