"""Stepwell: a training runtime for PyTorch.

Names are imported on first use, so that importing this package doesn't import torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from stepwell_runtime.version import __version__

if TYPE_CHECKING:
    from stepwell.checkpoints import load_checkpoint
    from stepwell.control import RunHandle
    from stepwell.hooks import Callback
    from stepwell.model import DataModule, Module, wrap
    from stepwell.strategies import rank_zero_only, seed_everything
    from stepwell.trainer import Trainer
    from stepwell_runtime.api import (
        DeadlockDetectedException,
        MisconfigurationException,
        Order,
        Runtime,
        TrackedOptimizer,
        TrainerFn,
    )

_HOMES = {
    "Callback": "stepwell.hooks",
    "DataModule": "stepwell.model",
    "DeadlockDetectedException": "stepwell_runtime.api",
    "MisconfigurationException": "stepwell_runtime.api",
    "Module": "stepwell.model",
    "Order": "stepwell_runtime.api",
    "RunHandle": "stepwell.control",
    "Runtime": "stepwell_runtime.api",
    "TrackedOptimizer": "stepwell_runtime.api",
    "Trainer": "stepwell.trainer",
    "TrainerFn": "stepwell_runtime.api",
    "load_checkpoint": "stepwell.checkpoints",
    "rank_zero_only": "stepwell.strategies",
    "seed_everything": "stepwell.strategies",
    "wrap": "stepwell.model",
}
_SUBPACKAGES = (
    "bus",
    "callbacks",
    "checkpoints",
    "control",
    "data",
    "distributed",
    "events",
    "healing",
    "inspector",
    "jobs",
    "journal",
    "loggers",
    "loops",
    "plugin",
    "profilers",
    "strategies",
    "testing",
    "watchdog",
)

__all__ = [
    "Callback",
    "DataModule",
    "DeadlockDetectedException",
    "MisconfigurationException",
    "Module",
    "Order",
    "RunHandle",
    "Runtime",
    "TrackedOptimizer",
    "Trainer",
    "TrainerFn",
    "__version__",
    "load_checkpoint",
    "rank_zero_only",
    "seed_everything",
    "wrap",
]


def __getattr__(name: str) -> Any:
    if name in _SUBPACKAGES:
        return import_module(f"{__name__}.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(import_module(_HOMES[name]), name)
    return globals()[name]


def __dir__() -> list[str]:
    return [*__all__, *_SUBPACKAGES]
