"""Reading what `configure_optimizers` returned."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from stepwell_runtime.errors import MisconfigurationException, nearest
from stepwell_runtime.limits import whole_number

_OPTIMIZER_KEYS = ("optimizer", "lr_scheduler", "frequency", "monitor")
_SCHEDULER_KEYS = ("scheduler", "interval", "frequency", "monitor", "strict", "name", "reduce_on_plateau")


@dataclass
class SchedulerConfig:
    """A scheduler, and when to step it."""

    scheduler: Any
    optimizer_idx: int
    interval: str = "epoch"
    frequency: int = 1
    monitor: str | None = None
    #: Whether a `monitor` that was never logged is an error, or a warning.
    strict: bool = True
    name: str | None = None
    reduce_on_plateau: bool = False


def read(returned: Any) -> tuple[list[Optimizer], list[SchedulerConfig], list[int]]:
    """The optimizers, their schedulers, and their frequencies, if they have any."""
    if returned is None:
        warnings.warn("configure_optimizers returned None, so the steps will run without an optimizer.", stacklevel=1)
        return [], [], []
    entries = list(returned) if isinstance(returned, list | tuple) else [returned]
    schedulers: list[tuple[Any, str | None]] = []
    if len(entries) == 2 and isinstance(entries[0], list | tuple):
        entries, given = list(entries[0]), entries[1]
        schedulers = [(each, None) for each in (given if isinstance(given, list | tuple) else [given])]
    optimizers, frequencies = [], []
    for entry in entries:
        if not isinstance(entry, Mapping):
            entry = {"optimizer": entry}
        _check_keys(entry, _OPTIMIZER_KEYS, "optimizer")
        if not _is_optimizer(entry["optimizer"]):
            raise MisconfigurationException(
                f"configure_optimizers returned {entry['optimizer']!r} where an optimizer belongs. Return an "
                "optimizer, a list of them, ([optimizers], [schedulers]), or dicts with the key 'optimizer'."
            )
        optimizers.append(entry["optimizer"])
        if entry.get("lr_scheduler") is not None:
            schedulers.append((entry["lr_scheduler"], entry.get("monitor")))
        if entry.get("frequency") is not None:
            frequencies.append(whole_number("An optimizer's frequency", entry["frequency"], 1))
    if not optimizers:
        raise MisconfigurationException(
            f"configure_optimizers returned {returned!r}, which holds no optimizer. "
            "Return at least one, or None to run without."
        )
    if frequencies and len(frequencies) != len(optimizers):
        raise MisconfigurationException(
            f"Only {len(frequencies)} of {len(optimizers)} optimizers have a frequency. Give one to all, or to none."
        )
    return optimizers, [_scheduler(each, monitor, optimizers) for each, monitor in schedulers], frequencies


def _is_optimizer(value: Any) -> bool:
    return isinstance(value, Optimizer) or all(hasattr(value, name) for name in ("param_groups", "step", "zero_grad"))


def _check_keys(entry: Mapping[str, Any], known: tuple[str, ...], required: str) -> None:
    for key in entry:
        if key not in known:
            warnings.warn(
                f"configure_optimizers returned the key {key!r} beside {required!r}, where it has no effect. "
                f"The keys there are {', '.join(known)}.{nearest(str(key), known)}",
                stacklevel=1,
            )
    if required not in entry:
        raise MisconfigurationException(
            f"configure_optimizers returned a dict with the keys {list(entry)}. Add the key {required!r}."
        )


def _scheduler(given: Any, monitor: str | None, optimizers: list[Optimizer]) -> SchedulerConfig:
    entry = dict(given) if isinstance(given, Mapping) else {"scheduler": given}
    _check_keys(entry, _SCHEDULER_KEYS, "scheduler")
    scheduler = entry["scheduler"]
    if not (hasattr(scheduler, "state_dict") and hasattr(scheduler, "load_state_dict")):
        raise MisconfigurationException(
            f"configure_optimizers returned {scheduler!r} where a scheduler belongs. "
            "Give one with state_dict and load_state_dict, such as those in torch.optim.lr_scheduler."
        )
    name = type(scheduler).__name__
    owners = [index for index, each in enumerate(optimizers) if each is getattr(scheduler, "optimizer", each)]
    if not owners:
        raise MisconfigurationException(
            f"The scheduler {name} belongs to an optimizer that configure_optimizers didn't return. Return that too."
        )
    config = SchedulerConfig(optimizer_idx=owners[0], **{key: entry[key] for key in _SCHEDULER_KEYS if key in entry})
    config.monitor = config.monitor or monitor
    config.reduce_on_plateau = config.reduce_on_plateau or isinstance(scheduler, ReduceLROnPlateau)
    config.frequency = whole_number(f"The frequency of {name}", config.frequency, 1)
    if config.interval not in ("epoch", "step"):
        raise MisconfigurationException(f"{name} has interval={config.interval!r}. Give 'epoch' or 'step'.")
    return config
