"""The weights that a validation scored, where hooks put them into the module for its length only."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from stepwell.checkpoints import CheckpointEvent
from stepwell.checkpoints.format import sharded
from stepwell.checkpoints.format.files import TRAINED
from stepwell_runtime.api import Runtime, overridden


def may_be_swapped(trainer: Runtime) -> bool:
    """Whether any code of the user's runs as a validation begins."""
    hooked = not all(each.durable for each in trainer.bus.subscribers("validation.ready"))
    return hooked or overridden(trainer.module, "on_validation_model_eval")


def copy_of_weights(trainer: Runtime) -> dict[str, Tensor]:
    """On the host. Of ranks that all hold the whole model, only the one that writes needs a copy."""
    if not (trainer.is_global_zero or trainer.ranks.shards_weights):
        return {}
    return {
        name: each.detach().clone() if sharded.is_distributed(each) else each.detach().to("cpu", copy=True)
        for name, each in _tensors(trainer.module).items()
    }


def since_replaced(trainer: Runtime, copies: dict[str, Tensor]) -> dict[str, Tensor]:
    """Those of `copies` in whose place the module now has other values."""
    now = _tensors(trainer.module) if copies else {}
    names = {name for name, each in copies.items() if name in now and not _same(each, now[name])}
    if trainer.ranks.shards_weights:  # All must write the same tensors, even a rank whose slice of one is unchanged.
        names = set().union(*trainer.ranks.exchange(names, "the weights that were validated"))
    return {name: each for name, each in copies.items() if name in names}


def put_into_file(scored: dict[str, Tensor], event: CheckpointEvent) -> None:
    """Makes `scored` the file's weights, and keeps aside those that training goes on from."""
    weights = event.checkpoint["state_dict"]
    trained = {name: weights[name] for name in scored if name in weights}
    weights.update({name: scored[name] for name in trained})
    if not event.weights_only:
        event.checkpoint[TRAINED] = trained


def _tensors(module: nn.Module) -> dict[str, Tensor]:
    tensors = ((name, each) for name, each in module.state_dict().items() if isinstance(each, Tensor))
    return {name: each for name, each in tensors if not nn.parameter.is_lazy(each) and each.layout is torch.strided}


def _same(copy: Any, live: Any) -> bool:
    copy, live = (each.to_local() if sharded.is_distributed(each) else each for each in (copy, live))
    return copy.dtype == live.dtype and torch.equal(copy, live.to(copy.device))
