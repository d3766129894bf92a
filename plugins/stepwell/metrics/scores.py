"""Reading a monitored metric, and telling which of two scores is the better."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from stepwell_runtime.api import MisconfigurationException, nearest


def check_choice(name: str, value: Any, *choices: Any) -> None:
    if not any(value is choice or (isinstance(value, str) and value == choice) for choice in choices):
        raise MisconfigurationException(f"{name}={value!r} is not allowed. Give {' or '.join(map(repr, choices))}.")


def check_monitor(monitor: Any) -> None:
    if not (isinstance(monitor, str) and monitor):
        raise MisconfigurationException(
            f"monitor={monitor!r} isn't the name of a metric. Give one that you log, such as 'val_loss'."
        )


def worst_score(mode: str) -> Tensor:
    return torch.tensor(math.inf if mode == "min" else -math.inf)


def improves(score: Tensor | float, on: Tensor | float, mode: str, by: float = 0.0) -> bool:
    """Whether `score` beats `on` by more than `by`. A tie doesn't, and a NaN or an infinity never does."""
    new, old = float(score), float(on)
    if not math.isfinite(new):
        return False
    return not math.isfinite(old) or (old - new if mode == "min" else new - old) > by


def read_score(metrics: Mapping[str, Any], monitor: str) -> Tensor | None:
    """A copy of the metric on the CPU, or `None` if it hasn't been logged."""
    if (value := metrics.get(monitor)) is None:
        return None
    score = torch.as_tensor(value).detach()
    if score.numel() != 1:
        raise MisconfigurationException(
            f"The monitored metric {monitor!r} has the shape {tuple(score.shape)}. Log a single number under that name."
        )
    return score.reshape(()).to("cpu", copy=True)


def not_logged(watcher: object, monitor: str, metrics: Mapping[str, Any]) -> str:
    return (
        f"{type(watcher).__name__} monitors {monitor!r}, which has not been logged. What has: {sorted(metrics)}."
        f"{nearest(monitor, metrics)} Monitor one of those, or call self.log({monitor!r}, value)."
    )
