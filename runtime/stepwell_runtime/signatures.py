"""Reading, once per run, which of the module's methods exist and what they take."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

from stepwell_runtime.errors import MisconfigurationException

_Function = TypeVar("_Function", bound=Callable[..., Any])
_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


def placeholder(function: _Function) -> _Function:
    """Marks a base class's method as one that counts only if it is overridden."""
    function.__dict__["is_placeholder"] = function
    return function


def never_compiled(function: _Function) -> _Function:
    """Like `torch.compiler.disable`, which would import the compiler and add a wrapper to every eager call."""
    try:
        frames: Any = torch._C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    except AttributeError:  # Before torch 2.7.
        return cast(_Function, torch._disable_dynamo(function))  # type: ignore[attr-defined]
    function.__dict__["_torchdynamo_disable"] = True
    return function


def overridden(owner: Any, name: str) -> bool:
    """Whether `owner` has a `name` of its own, be it a method, an instance attribute or a mock. `None` turns it off."""
    attribute = getattr(owner, name, None)
    function = getattr(attribute, "__func__", attribute)
    # Compared by identity, because functools.wraps copies the mark to an override.
    return callable(attribute) and getattr(function, "is_placeholder", None) is not function


def positional_names(function: Callable[..., Any]) -> tuple[list[str], bool]:
    """The names of the positional parameters, and whether any number more is taken."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return [], True
    names = [each.name for each in parameters if each.kind in _POSITIONAL]
    return names, any(each.kind is inspect.Parameter.VAR_POSITIONAL for each in parameters)


def step_caller(module: Any, name: str, index_name: str, several: bool) -> Callable[[Any, int, int], Any]:
    """A function of `(batch, batch_idx, index)` that calls the step `name` with those that it takes."""
    step = getattr(module, name)
    names, takes_more = positional_names(step)
    takes_batch_idx = takes_more or (len(names) > 1 and names[1] != index_name)
    takes_index = several and (takes_more or len(names) > 1 + takes_batch_idx)
    owner = f"{type(module).__name__}.{name}({', '.join(names)})"
    if several and not takes_index and index_name == "optimizer_idx":
        raise MisconfigurationException(
            f"{owner} can't tell which of several optimizers it is called for. Add a parameter optimizer_idx, "
            "or set automatic_optimization = False."
        )
    given = ["batch", "batch_idx"][: 1 + takes_batch_idx] + [index_name] * takes_index
    try:
        if not takes_more:
            inspect.signature(step).bind(*given)
    except TypeError:
        raise MisconfigurationException(
            f"{owner} will be called with ({', '.join(given)}), since {index_name} is passed only when there are "
            "several. Take exactly those, or give the other parameters defaults."
        ) from None
    if takes_index:
        return step if takes_batch_idx else lambda batch, _, index: step(batch, index)
    if takes_batch_idx:
        return lambda batch, batch_idx, _: step(batch, batch_idx)
    return lambda batch, _, __: step(batch)
