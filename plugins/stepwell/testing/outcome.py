"""What a run has come to, and the first value in which two such outcomes differ."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from stepwell.callbacks import ModelCheckpoint, Timer
from stepwell.checkpoints.comparison import ABSENT, differing, unequal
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


def first_difference(expected: Any, found: Any) -> str | None:
    """Names the first value that differs in any bit."""
    for keys, old, new in differing(expected, found):
        where = "".join(f"[{key!r}]" if depth else str(key) for depth, key in enumerate(keys))
        if old is ABSENT or new is ABSENT:
            return f"{where} is {'missing' if new is ABSENT else 'new'}"
        if not (isinstance(old, torch.Tensor) and isinstance(new, torch.Tensor)):
            return f"{where} is {new!r}, not {old!r}"
        if old.shape != new.shape:
            return f"{where} has the shape {tuple(new.shape)}, not {tuple(old.shape)}"
        if unequal(old, new).any():
            return f"{where} differs by up to {(old.to(torch.cdouble) - new.to(torch.cdouble)).abs().max().item():.3g}"
    return None
