"""Collectives on tensors. Each begins with an exchange, which turns a mismatch between ranks into an error."""

from __future__ import annotations

from functools import partial
from numbers import Number
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_map

from stepwell.strategies import Strategy, move_to_device
from stepwell_runtime.api import MisconfigurationException

_OPERATIONS = {"mean": "SUM", "avg": "SUM", "sum": "SUM", "max": "MAX", "min": "MIN", "product": "PRODUCT"}


def on_cpu(value: Any) -> Any:
    """`value`, fit to be pickled: a tensor that is unpickled on another rank would open this one's device."""
    return move_to_device(value, torch.device("cpu"))


def reduce(strategy: Strategy, value: Any, group: Any, reduce_op: Any) -> Any:
    if not isinstance(value, Tensor | Number):
        return value
    name = "sum" if reduce_op is None else str(getattr(reduce_op, "name", reduce_op)).lower()
    if name not in _OPERATIONS:
        raise MisconfigurationException(f"{reduce_op=} is unknown. Give one of {list(_OPERATIONS)}.")
    total = torch.as_tensor(value).detach().to(strategy.root_device, copy=True).contiguous()
    if group is None:
        strategy.barrier(f"reduce of a {total.dtype} tensor of shape {tuple(total.shape)}")
    dist.all_reduce(total, getattr(dist.ReduceOp, _OPERATIONS[name]), group)
    total = total / dist.get_world_size(group) if name in ("mean", "avg") else total
    return total.to(value.device) if isinstance(value, Tensor) else total.item()


def all_gather(strategy: Strategy, value: Any, group: Any, sync_grads: bool) -> Any:
    return tree_map(partial(_gathered, strategy, group, sync_grads), value)


def _gathered(strategy: Strategy, group: Any, sync_grads: bool, value: Any) -> Any:
    if not (isinstance(value, Tensor | Number) or hasattr(value, "__array__")):
        return value
    own = torch.as_tensor(value, device=strategy.root_device)
    if group is None:
        shapes = strategy.exchange(tuple(own.shape), f"all_gather of a {own.dtype} tensor")
        if len(set(shapes)) > 1:
            raise MisconfigurationException(
                f"all_gather stacks the ranks' tensors, and their shapes are {shapes}. Pad them, or get a list with "
                "trainer.strategy.exchange(tensor.cpu(), 'a label')."
            )
    return _Gather.apply(own if sync_grads else own.detach(), group)  # type: ignore[no-untyped-call]


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, own: Tensor, group: Any) -> Tensor:
        context.group = group
        # gloo's thread isn't in inference mode, and couldn't write to tensors that were made in it.
        with torch.inference_mode(False):
            stacked = torch.empty(dist.get_world_size(group), own.numel(), dtype=own.dtype, device=own.device)
            dist.all_gather(list(stacked), own.detach().flatten().clone(), group)
        return stacked.view(len(stacked), *own.shape)

    @staticmethod
    def backward(context: Any, gradients: Tensor) -> tuple[Tensor, None]:
        total = gradients.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=context.group)
        return total[dist.get_rank(context.group)], None
