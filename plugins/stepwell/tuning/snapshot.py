"""Putting a module, or a data module, back as it was."""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from stepwell_runtime.api import MisconfigurationException


@contextmanager
def unchanged(module: nn.Module, datamodule: Any) -> Iterator[None]:
    """Undoes changes to their attributes, to the containers among those, and to the module's tensors.

    A `state_dict` wouldn't do: it lacks gradients, modes, metrics' states and the layers that `setup` adds.
    """
    tensors: dict[int, Tensor] = {}
    with ExitStack() as undo:
        for owner in (*module.modules(), *([] if datamodule is None else [datamodule])):
            values = list(vars(owner).values())
            for container in (vars(owner), *values):
                if isinstance(container, dict | list | set | deque) and _is_mutable(container):
                    contents = dict(container) if isinstance(container, dict) else copy.copy(container)
                    undo.callback(_refill, container, contents)
            if isinstance(owner, nn.Module):
                own = (*values, *owner.parameters(recurse=False), *owner.buffers(recurse=False))
                tensors.update({id(each): each for each in own if isinstance(each, Tensor)})
        for tensor in tensors.values():
            undo.callback(_keeper(tensor))
        yield


def _is_mutable(container: Any) -> bool:
    # Frozen subclasses, such as some libraries' configurations, refuse by overriding this.
    return type(container).clear.__qualname__.partition(".")[0] in ("dict", "OrderedDict", "list", "set", "deque")


def _refill(container: Any, contents: Any) -> None:
    container.clear()
    if isinstance(container, dict):
        for key, value in contents.items():
            container[key] = value
    elif isinstance(container, set):
        container.update(contents)
    else:
        container.extend(contents)


def _keeper(tensor: Tensor) -> Callable[[], None]:
    if nn.parameter.is_lazy(tensor):
        raise MisconfigurationException(
            "The module has lazy layers, whose first weights a trial couldn't put back. Call it on a batch first."
        )
    if tensor.is_meta or tensor.is_inference() or not tensor.is_leaf:
        return lambda: None
    saved = tensor.detach().to("cpu", copy=True)
    gradient = None if tensor.grad is None else tensor.grad.clone()
    return partial(_put_back, tensor, tensor.data, saved, gradient, tensor.requires_grad)


def _put_back(tensor: Tensor, memory: Tensor, saved: Tensor, gradient: Tensor | None, requires_grad: bool) -> None:
    # An expanded tensor can't be written to, and so has not changed.
    if memory.layout is not torch.strided or 0 not in memory.stride():
        memory.copy_(saved)
    tensor.grad = None
    tensor.data = memory
    tensor.requires_grad, tensor.grad = requires_grad, gradient
