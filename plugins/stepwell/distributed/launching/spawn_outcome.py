"""What a spawned run leaves in its first worker, and how the caller's objects come to hold it."""

from __future__ import annotations

import io
import pickle
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from stepwell.checkpoints import Checkpoints, contents
from stepwell.hooks import Hooks
from stepwell.hooks.saving import by_key
from stepwell.loggers.lookup import loggers_of
from stepwell.metrics import Metrics
from stepwell.model.wrapped import Wrapped
from stepwell_runtime.api import LOOPS, Runtime, TrainerFn, overridden

#: Where a module keeps its layers and tensors.
_PARTS = ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set")


def pack(value: Any) -> bytes:
    """Pickles with copies of the tensors, where `multiprocessing` would share their memory between the ranks."""
    file = io.BytesIO()
    torch.save(value, file, pickle_protocol=pickle.HIGHEST_PROTOCOL)
    return file.getvalue()


def unpack(packed: bytes) -> Any:
    """Only for what came from our own parent or child, over a socket that nobody else holds."""
    return torch.load(io.BytesIO(packed), map_location="cpu", weights_only=False)


def can_pack(value: Any) -> bool:
    try:
        pack(value)
    except Exception:
        return False
    return True


def layout_of(module: nn.Module) -> list[tuple[Any, ...]]:
    """What has to be the same in two modules for one to load the other's weights as they are."""
    tensors = (*module.named_parameters(), *module.named_buffers())
    return [(name, None if nn.parameter.is_lazy(each) else each.shape, each.dtype) for name, each in tensors]


def gather(runtime: Runtime, fn: TrainerFn, layout: list[tuple[Any, ...]]) -> dict[str, Any]:
    """In the worker, after the run. `layout` is the module's before it."""
    module = runtime.module
    outcome: dict[str, Any] = {
        "checkpoint": contents.gather(runtime, weights_only=False),
        "restarting": {path: loop.restarting for path, loop in getattr(runtime, LOOPS[fn]).walk()},
        "should_stop": runtime.should_stop,
        "generators": runtime.generators.read(),
        "optimization": _optimization(runtime) if fn is TrainerFn.FITTING else None,
        "parameters": dict(module.named_parameters()),
        # Layers that were made in `setup`, or given their shape or type during the run.
        "parts": {} if layout_of(module) == layout else {name: vars(_holder(module))[name] for name in _PARTS},
        "loggers": [_scalars(each) for each in loggers_of(runtime)],
    }
    for plugin in runtime.plugins:
        if isinstance(plugin, Hooks):
            outcome["callbacks"] = {
                key: (each.state_dict() if overridden(each, "state_dict") else None, _scalars(each))
                for key, each in by_key(plugin.callbacks).items()
            }
        elif isinstance(plugin, Metrics):
            outcome["metrics"] = plugin.evaluation_state()
        elif isinstance(plugin, Checkpoints):
            outcome["paths"] = plugin.used_paths, plugin.resume_from
    return outcome


def adopt(runtime: Runtime, fn: TrainerFn, outcome: dict[str, Any]) -> None:
    """In the caller, at the end of its own run."""
    module = runtime.module
    checkpoint = outcome["checkpoint"]
    source = "the first worker's state"
    if outcome["parts"]:
        vars(_holder(module)).update(outcome["parts"])
        module.trainer = runtime
    module.load_state_dict(checkpoint["state_dict"])
    contents.restore_data_module(runtime, checkpoint)
    if fn is TrainerFn.FITTING:
        _adopt_optimization(runtime, outcome)
        if isinstance(module, Wrapped):
            module.optimizing.catch_up(module.model, checkpoint)
        contents.restore_training(runtime, {**checkpoint, "optimizer_states": []}, source)
    else:
        contents.restore_loop(runtime, checkpoint, fn)
    runtime.keep_position()
    for path, loop in getattr(runtime, LOOPS[fn]).walk():
        loop.restarting = outcome["restarting"].get(path, False)
    runtime.should_stop = outcome["should_stop"]
    for logger, scalars in zip(loggers_of(runtime), outcome["loggers"], strict=False):
        vars(logger).update(scalars)
    for plugin in runtime.plugins:
        if isinstance(plugin, Hooks):
            plugin.take_modules_callbacks(module, fn)
            _adopt_callbacks(by_key(plugin.callbacks), outcome["callbacks"])
        elif isinstance(plugin, Metrics):
            plugin.load_evaluation_state(outcome["metrics"])
        elif isinstance(plugin, Checkpoints):
            plugin.used_paths, plugin.resume_from = outcome["paths"]
    runtime.generators.write(outcome["generators"])


def _holder(module: nn.Module) -> nn.Module:
    """The object by which the caller knows its layers."""
    return module.model if isinstance(module, Wrapped) else module


def _scalars(owner: Any) -> dict[str, Any]:
    """Attributes that are safe to copy back. A copy of anything else would cut its ties to the caller's objects."""
    return {name: value for name, value in vars(owner).items() if type(value) in (bool, int, float, str)}


def _adopt_callbacks(callbacks: dict[str, Any], states: dict[str, tuple[Any, dict[str, Any]]]) -> None:
    for key in callbacks.keys() & states.keys():
        state, scalars = states[key]
        if state and overridden(callbacks[key], "load_state_dict"):
            callbacks[key].load_state_dict(state)
        vars(callbacks[key]).update(scalars)


class _SchedulerState:
    """Stands for a scheduler that can't be pickled, such as one with a lambda, so that checkpoints still hold it."""

    def __init__(self, state: dict[str, Any]) -> None:
        self._state = state

    def state_dict(self) -> dict[str, Any]:
        return self._state


def _optimization(runtime: Runtime) -> tuple[list[Any], list[Any]]:
    def travelling(scheduler: Any) -> Any:
        own = {name: value for name, value in vars(scheduler).items() if name != "optimizer"}
        return scheduler if can_pack((type(scheduler), own)) else _SchedulerState(scheduler.state_dict())

    if not can_pack([(type(each), each.defaults) for each in runtime.optimizers]):
        return [], []
    configs = [replace(each, scheduler=travelling(each.scheduler)) for each in runtime.lr_scheduler_configs]
    return list(runtime.optimizers), configs


def _adopt_optimization(runtime: Runtime, outcome: dict[str, Any]) -> None:
    """Points the worker's optimizers at the caller's parameters."""
    own = dict(runtime.module.named_parameters())
    ours = {theirs: own.get(name, theirs) for name, theirs in outcome["parameters"].items()}
    optimizers, schedulers = outcome["optimization"]
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            group["params"] = [ours.get(each, each) for each in group["params"]]
        states = {ours.get(each, each): state for each, state in optimizer.state.items()}
        optimizer.state.clear()
        optimizer.state.update(states)
    runtime.optimization.optimizers, runtime.optimization.schedulers = optimizers, schedulers
