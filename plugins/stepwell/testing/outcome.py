"""What a run has come to, and the first place in which two such outcomes differ."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from stepwell.callbacks import ModelCheckpoint, Timer
from stepwell.checkpoints.contents import stateful_plugins
from stepwell.checkpoints.format.codec import Encoder
from stepwell.interop.kinds import stands_for
from stepwell.trainer import Trainer


def fingerprint(batch: Any) -> str:
    """A digest of the tensors, numbers and texts in a batch."""
    digest = hashlib.sha256()
    for leaf in tree_leaves(dict(batch) if isinstance(batch, Mapping) else batch):
        if hasattr(leaf, "tolist") or isinstance(leaf, str | int | float):
            digest.update(repr(leaf.tolist() if hasattr(leaf, "tolist") else leaf).encode(errors="replace"))
    return digest.hexdigest()[:12]


def outcome_of(trainer: Trainer) -> dict[str, Any]:
    """The states that a resume promises, causes before effects. Times and the names of files are left out."""
    timeless: list[Any] = [each for each in trainer.callbacks if not stands_for(each, Timer)]
    callbacks = {
        each.state_key: each.best_model_score if stands_for(each, ModelCheckpoint) else each.state_dict()
        for each in timeless
    }
    plugins = stateful_plugins(trainer).items()
    outcome = {
        "global_step": trainer.global_step,
        "state_dict": trainer.module.state_dict(),
        "optimizers": [optimizer.state_dict() for optimizer in trainer.optimizers],
        "schedulers": [config.scheduler.state_dict() for config in trainer.lr_scheduler_configs],
        "callback_metrics": dict(trainer.callback_metrics),
        "callbacks": callbacks,
        "plugins": {
            key: each.state_dict() for key, each in plugins if not type(each).__module__.startswith("stepwell.")
        },
        "datamodule": None if trainer.datamodule is None else trainer.datamodule.state_dict(),
    }
    encoded: dict[str, Any] = Encoder(copy=True).encode(outcome)
    return encoded


def first_difference(expected: Any, found: Any, where: str = "") -> str | None:
    """Names the first value that differs in any bit."""
    if isinstance(expected, list | tuple) and isinstance(found, list | tuple):
        expected, found = dict(enumerate(expected)), dict(enumerate(found))
    if isinstance(expected, dict) and isinstance(found, dict):
        for key in {**expected, **found}:
            place = f"{where}[{key!r}]" if where else str(key)
            if key not in expected or key not in found:
                return f"{place} is {'missing' if key in expected else 'new'}"
            if difference := first_difference(expected[key], found[key], place):
                return difference
        return None
    if isinstance(expected, torch.Tensor) and isinstance(found, torch.Tensor):
        if expected.shape != found.shape:
            return f"{where} has the shape {tuple(found.shape)}, not {tuple(expected.shape)}"
        if ((expected == found) | (expected.isnan() & found.isnan())).all():
            return None
        return (
            f"{where} differs by up to {(expected.to(torch.cdouble) - found.to(torch.cdouble)).abs().max().item():.3g}"
        )
    both_nan = all(isinstance(each, float) and math.isnan(each) for each in (expected, found))
    same = both_nan or (type(expected) is type(found) and expected == found)
    return None if same else f"{where} is {found!r}, not {expected!r}"
