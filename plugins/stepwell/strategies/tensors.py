"""Moving a batch, or a module with its optimizers, to a device."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from stepwell_runtime.api import map_tensors


def move_to_device(batch: Any, device: torch.device | str) -> Any:
    """`batch` on `device`: tensors and objects with a `to` method, within lists, tuples, dicts and dataclasses."""
    target = torch.device(device)
    # A copy towards the CPU could be read before it has arrived, and MPS doesn't keep a copy's source alive.
    non_blocking = target.type not in ("cpu", "mps")

    def move_object(item: Any) -> Any:
        moved = item.to(target)
        return item if moved is None else moved

    return map_tensors(lambda tensor: tensor.to(target, non_blocking=non_blocking), batch, move_object)


def move_module(module: nn.Module, device: torch.device, optimizers: Iterable[Optimizer] = ()) -> None:
    """Moves `module`, and the state of its `optimizers`.

    On some devices torch makes new parameters, which would untie shared weights and leave optimizers with the old.
    """
    before = [
        (owner, name, parameter)
        for owner in module.modules()
        for name, parameter in owner.named_parameters(recurse=False, remove_duplicate=False)
    ]
    module.to(device)
    successors: dict[Tensor, Tensor] = {}
    for owner, name, old in before:
        new = getattr(owner, name)
        if successors.setdefault(old, new) is not new:
            setattr(owner, name, successors[old])
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            group["params"][:] = [successors.get(old, old) for old in group["params"]]
        for key in list(optimizer.state):
            optimizer.state[successors.get(key, key)] = move_to_device(optimizer.state.pop(key), device)
