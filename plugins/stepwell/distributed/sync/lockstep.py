"""What ranks must keep the same under any strategy: the module's form, its buffers, and whether an update is made."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import LBFGS

from stepwell.distributed.own_tensors import own_names
from stepwell.strategies import Strategy
from stepwell_runtime.api import ClosureEvent, Event, MisconfigurationException, Runtime, fixed_name


@fixed_name("share_buffers")
def share_buffers(strategy: Strategy, event: Event) -> None:
    """Each rank has trained statistics of its own, and a sample's result must not depend on who gets it."""
    strategy.barrier(f"sharing the buffers at {event.name}")
    broadcast(shared_buffers(event.module))


def shared_buffers(module: nn.Module) -> list[Tensor]:
    own = own_names(module)
    return [each for name, each in module.named_buffers() if name not in own]


def update_together(runtime: Runtime, strategy: Strategy, *orders: int) -> None:
    """Makes a rank's veto of an update everybody's, at each of `orders` in `closure.processed`."""
    if any(isinstance(each, LBFGS) for each in runtime.optimizers):
        raise MisconfigurationException(
            "LBFGS decides by the loss how often to run the step, and each rank has another loss. Give devices=1."
        )
    # Only a handler of the user's needs this. The built-in ones go by gradients that all ranks share.
    if any(not each.durable and each.name != "clip_gradients" for each in runtime.bus.subscribers("closure.processed")):
        for order in orders:
            runtime.on("closure.processed", partial(_share_veto, strategy), order=order, durable=True, this_run=True)


@fixed_name("_share_veto")
def _share_veto(strategy: Strategy, event: ClosureEvent) -> None:
    if event.updating:
        event.skip_update = any(strategy.exchange(bool(event.skip_update), "before an update"))


def prepare(module: Any, strategy: Strategy, own: Collection[str] = ()) -> None:
    """Converts BatchNorm layers if asked to, and refuses a module that the ranks can't share, apart from `own`."""
    if getattr(module.trainer, "sync_batchnorm", False):
        if strategy.root_device.type == "cpu":
            raise MisconfigurationException("sync_batchnorm=True needs GPUs, and this run is on the CPU. Leave it out.")
        nn.SyncBatchNorm.convert_sync_batchnorm(module)
    if lazy := [name for name, each in module.named_parameters() if nn.parameter.is_lazy(each)]:
        raise MisconfigurationException(
            f"{lazy[0]} has no shape yet, so the ranks can't share it. Call the module on a batch in setup."
        )
    shared = [tuple(each.shape) for name, each in module.named_parameters() if name not in own]
    shapes = strategy.exchange(shared, "comparing the modules")
    if other := next((rank for rank, each in enumerate(shapes) if each != shapes[0]), None):
        raise MisconfigurationException(f"Ranks 0 and {other} have different parameters. Build the same module.")


@torch.no_grad()
def broadcast(tensors: Iterable[Tensor]) -> None:
    """Gives all ranks rank 0's values."""
    for tensor in tensors:
        values = tensor.detach().contiguous()
        dist.broadcast(values, 0)
        if not tensor.is_contiguous():
            tensor.copy_(values)
