"""Reading learning rates, and changing them so that a scheduler goes on from the new value."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from stepwell.remote import RemoteError
from stepwell_runtime.api import Runtime

#: Where torch's schedulers keep the rates that they compute from: in a group, and in lists with an entry per group.
_GROUP_KEYS = ("initial_lr", "max_lr", "min_lr", "swa_lr")
_SCHEDULER_LISTS = ("base_lrs", "max_lrs")


def current(runtime: Runtime) -> dict[str, float]:
    """Each group's rate by a name such as "SGD" or "1:Adam/pg2". One that is kept on a device is left out."""
    optimizers = list(runtime.optimizers)
    found = {}
    for index, optimizer in enumerate(optimizers):
        name = f"{index}:" * (len(optimizers) > 1) + type(optimizer).__name__
        groups = list(optimizer.param_groups)
        for number, group in enumerate(groups[:1000], 1):
            rate = group.get("lr")
            if rate is not None and (not isinstance(rate, Tensor) or rate.is_cpu):
                found[name + f"/pg{number}" * (len(groups) > 1)] = float(rate)
    return found


def change(runtime: Runtime, value: float, only: int | None) -> None:
    """Makes `value` the highest rate of each optimizer. Its other groups and its schedule keep their proportions."""
    indices = range(len(runtime.optimizers))
    if not indices:
        raise RemoteError("The run has no optimizer, so there is no learning rate to set.")
    if only is not None and only not in indices:
        raise RemoteError(f"There is no optimizer {only}. Give a number from 0 to {indices[-1]}.")
    plans = []
    for index in indices if only is None else [only]:
        groups = runtime.optimizers[index].param_groups
        if any(group.get("lr") is None for group in groups):
            raise RemoteError(f"Optimizer {index} has no learning rate to set. Nothing was changed.")
        schedulers = [each.scheduler for each in runtime.lr_scheduler_configs if each.optimizer_idx == index]
        highest = max(float(group["lr"]) for group in groups)
        if schedulers and not (highest and value):
            raise RemoteError(
                f"The schedule of optimizer {index} can't be scaled from {highest:g} to {value:g}. "
                + ("Give a rate above 0." if highest else "Try again when it has left 0.")
            )
        plans.append((groups, {id(each): each for each in _nested(schedulers)}.values(), highest))
    for groups, nested, highest in plans:
        factor = value / highest if highest else 1.0
        for group in groups:
            rate = value if float(group["lr"]) == highest else float(group["lr"]) * factor
            if value:
                group.update({key: group[key] * factor for key in _GROUP_KEYS if group.get(key) is not None})
            if isinstance(group["lr"], Tensor):
                group["lr"].fill_(rate)  # A compiled step holds this very tensor.
            else:
                group["lr"] = rate
        for scheduler in nested:
            for name in (*_SCHEDULER_LISTS, "_last_lr"):
                if isinstance(rates := getattr(scheduler, name, None), list):
                    setattr(scheduler, name, [rate * factor for rate in rates])


def _nested(schedulers: list[Any]) -> Iterator[Any]:
    for scheduler in schedulers:
        yield scheduler
        yield from _nested(getattr(scheduler, "_schedulers", []))
