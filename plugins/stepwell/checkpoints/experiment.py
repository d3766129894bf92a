"""What tells one experiment's checkpoints from another's."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from typing import Any

import torch

from stepwell.checkpoints.contents import shape_of
from stepwell.checkpoints.names import uncompiled
from stepwell.checkpoints.plain import Encoder, storable
from stepwell_runtime.runtime import Runtime

#: These say how fast data arrives. People lower them after a crash, and mean to go on with the same experiment.
LOADER_SETTINGS = ("num_workers", "pin_memory", "persistent_workers", "prefetch_factor")


def experiment_of(runtime: Runtime) -> dict[str, str]:
    """What tells one experiment from another: the module's class, its shapes and the hyperparameters."""
    module = runtime.module
    chosen = [dict(getattr(owner, "hparams", None) or {}) for owner in (module, runtime.datamodule)]
    kept = [
        {name: value for name, value in each.items() if storable(value) and name not in LOADER_SETTINGS}
        for each in chosen
    ]
    return {
        # fully_shard gives a module a class of its own making.
        "class": next(each for each in type(module).__mro__ if "FSDPModule" not in _ancestors(each)).__qualname__,
        "shapes": shapes_of(module.state_dict()),
        "hyperparameters": _digest(Encoder().encode(kept)),
    }


def _ancestors(kind: type) -> list[str]:
    return [each.__name__ for each in kind.__mro__]


def shapes_of(weights: Mapping[str, Any]) -> str:
    return _digest([(uncompiled(key), shape_of(value)) for key, value in weights.items()])


def _digest(value: Any) -> str:
    return hashlib.sha256(_canonical(value).encode(errors="backslashreplace")).hexdigest()[:16]


def _canonical(value: Any) -> str:
    if isinstance(value, dict):
        if value.get("__stepwell__") in ("set", "frozenset"):
            return _canonical(set(map(_canonical, value["value"])))
        return _canonical({f"{key!r}:{_canonical(each)}" for key, each in value.items()})
    if isinstance(value, set):
        return "{" + ",".join(sorted(map(repr, value))) + "}"
    if isinstance(value, list | tuple):
        return "[" + ",".join(map(_canonical, value)) + "]"
    return repr(value.tolist() if isinstance(value, torch.Tensor) else value)
