"""The optimizer and scheduler of a wrapped model: the user's own objects, or functions that make them."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Mapping
from functools import partial
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from stepwell.checkpoints.optimizers import load_state
from stepwell_runtime.api import MisconfigurationException

_SETTINGS = (bool, int, float, str, tuple)


class Optimizing:
    """What a wrapped model's `configure_optimizers` returns. An instance is kept, and a factory called in each fit."""

    #: Each parameter's type when it was last seen. A model that an older release pickled has only this default.
    _dtypes: Mapping[str, Any] = {}

    def __init__(self, model: nn.Module, optimizer: Any, scheduler: Any) -> None:
        self._timing = dict(scheduler) if isinstance(scheduler, Mapping) else {"scheduler": scheduler}
        self._optimizer, self._scheduler = optimizer, self._timing.pop("scheduler", self._timing)
        self._is_kept = isinstance(optimizer, Optimizer)
        made = self._make(model)
        #: What tells this way of optimizing from another.
        self.hparams = _describe(*made, self._timing)
        #: The name of the parameter at each place in the instance's groups.
        self._names: dict[tuple[int, int], str] = {}
        if self._is_kept:
            self._scheduler = made[1]
            self._follow(model)

    def configure(self, model: nn.Module) -> dict[str, Any]:
        if self._is_kept:
            self._follow(model)
        optimizer, scheduler = self._make(model)
        if scheduler is None:
            return {"optimizer": optimizer}
        watched = {"monitor": "val_loss"} if isinstance(scheduler, ReduceLROnPlateau) else {}
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, **watched, **self._timing}}

    def catch_up(self, model: nn.Module, checkpoint: dict[str, Any]) -> None:
        """Gives the user's instances the state that their copies reached in another process."""
        if self._is_kept:
            self._follow(model)
            if checkpoint["optimizer_states"]:
                load_state(self._optimizer, checkpoint["optimizer_states"][0], {})
            if self._scheduler is not None and checkpoint["lr_schedulers"]:
                self._scheduler.load_state_dict(checkpoint["lr_schedulers"][0])

    def spare(self) -> Optimizing:
        """A copy over the same parameters, for a trial that must leave the user's instances as they are."""
        if not self._is_kept:
            return self
        return copy.deepcopy(self, {id(each): each for each in _by_place(self._optimizer).values()})

    def _make(self, model: nn.Module) -> tuple[Optimizer, Any]:
        optimizer, scheduler = self._optimizer, self._scheduler
        if callable(optimizer) and not self._is_kept:
            optimizer = optimizer(list(model.parameters()))
        if not isinstance(optimizer, Optimizer):
            raise MisconfigurationException(
                f"wrap got {optimizer!r:.80} as its optimizer. Give one optimizer, or a function that makes one from "
                "the parameters. For several, subclass stepwell.Module."
            )
        if callable(scheduler):
            scheduler = scheduler(optimizer)
        if self._scheduler is not None and getattr(scheduler, "optimizer", None) is not optimizer:
            raise MisconfigurationException(
                f"wrap got {scheduler!r:.80} as its scheduler, which isn't one of its optimizer. Give a function that "
                "makes one from the optimizer, alone or in a dict under 'scheduler'."
            )
        return optimizer, scheduler

    def _follow(self, model: nn.Module) -> None:
        """Fits the instance to the parameters as they are now: a run may have moved, converted or replaced them."""
        optimizer = self._optimizer
        live = dict(model.named_parameters())
        known = {parameter: name for name, parameter in live.items()}
        names = {place: known.get(each, self._names.get(place, "")) for place, each in _by_place(optimizer).items()}
        if strays := sum(name not in live for name in names.values()):
            raise MisconfigurationException(
                f"{strays} of the optimizer's parameters aren't in this {type(model).__name__}, so they would be "
                "neither moved nor saved. Make the optimizer from model.parameters(), or put all that is trained "
                "into one nn.ModuleDict."
            )
        state = optimizer.state_dict()
        for (group, index), name in names.items():
            optimizer.param_groups[group]["params"][index] = live[name]
        if state["state"]:
            # Which gives each state its parameter's device, and its type if that has changed.
            load_state(optimizer, state, {id(live[name]): self._dtypes[name] for name in live.keys() & self._dtypes})
        self._names, self._dtypes = names, {name: each.dtype for name, each in live.items()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if self._is_kept and self._scheduler is not None:
            # Pickling drops the marks that a scheduler puts on its optimizer, and it would warn of their absence.
            step: Any = partial(self._optimizer.step)
            step._wrapped_by_lr_sched = self._optimizer._opt_called = True
            self._optimizer.step = step


def _by_place(optimizer: Optimizer) -> dict[tuple[int, int], nn.Parameter]:
    groups = enumerate(optimizer.param_groups)
    return {(number, index): each for number, group in groups for index, each in enumerate(group["params"])}


def _describe(optimizer: Optimizer, scheduler: Any, timing: dict[str, Any]) -> dict[str, Any]:
    found: dict[str, Any] = {"optimizer": type(optimizer).__name__}
    for index, group in enumerate(optimizer.param_groups):
        rate = group.get("initial_lr", group.get("lr"))
        settings = {**_chosen(optimizer, group), "lr": None if rate is None else float(rate)}
        found.update({f"{name}_{index}" if index else name: value for name, value in settings.items()})
    if scheduler is not None:
        found["scheduler"] = type(scheduler).__name__
        settings = {**_chosen(scheduler, vars(scheduler)), **timing}
        found.update({f"scheduler_{name}": value for name, value in settings.items() if name != "last_epoch"})
    return found


def _chosen(owner: Any, values: Mapping[str, Any]) -> dict[str, Any]:
    """The constructor's arguments that aren't at their default, so that a new option in torch changes nothing."""
    return {
        name: values[name]
        for name, parameter in inspect.signature(type(owner)).parameters.items()
        if isinstance(values.get(name), _SETTINGS) and values[name] != parameter.default
    }
