"""What fine-tuning changes and no `state_dict` holds: `requires_grad`, training modes, and added parameter groups."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn

from stepwell.checkpoints.names import uncompiled
from stepwell.orders import Slot
from stepwell_runtime.api import Event, Position, Runtime, fixed_name, set_modes

#: For each optimizer, the names of the parameters in each group. `None` for a group that it was made with.
Groups = list[list[list[str | None] | None]]


class Switches:
    """The `requires_grad` and `training` flags that training has changed. The others are left to the script."""

    def __init__(self, runtime: Runtime) -> None:
        self._module = runtime.module
        self._loaded: dict[str, bool] = {}
        self._due = False
        self._initial: dict[str, bool] = {}
        #: The flags' keys, owners and names, and their values when they were last noted.
        self._keys: list[str] = []
        self._owners: list[Any] = []
        self._flags: list[str] = []
        self._settled: list[bool] = []
        on = partial(runtime.on, order=Slot.UNFREEZE, durable=True, this_run=True)
        on("train.started", self._begin)
        on("train_epoch.started", self._settle)
        on("train_epoch.completed", self._settle)
        for signal in ("train_batch.completed", "validation.completed"):
            on(signal, self._note, order=Slot.AFTER_USER, name_only=True)

    def load(self, switches: dict[str, bool]) -> None:
        """Sets the flags when training starts: these as given, and the others as they first were."""
        self._loaded, self._due = switches, True

    @fixed_name("Switches._settle")
    def _settle(self, event: Event) -> None:
        slots = self._slots()
        self._keys = list(slots)
        self._owners, self._flags = [owner for owner, _ in slots.values()], [flag for _, flag in slots.values()]
        self._note(event)

    @fixed_name("Switches._note")
    def _note(self, event: Event) -> None:
        """Notes the flags, at a moment when nothing is switched off just for a while."""
        self._settled = list(map(getattr, self._owners, self._flags))

    def changed(self, position: Position) -> dict[str, bool]:
        if self._due:
            return self._loaded
        now = self._read()
        if not _between_batches(position):
            # A validation, an optimizer's turn or a hook may have switched something off, and would switch it on again.
            settled = dict(zip(self._keys, self._settled, strict=False))
            now = {key: on or settled.get(key, False) for key, on in now.items()}
        return {key: on for key, on in now.items() if key in self._loaded or on != self._initial.get(key, on)}

    @fixed_name("Switches._begin")
    def _begin(self, event: Event) -> None:
        if not self._due:
            return
        self._initial, self._due = self._initial or self._read(), False
        wanted = {**self._initial, **self._loaded}
        modes = {}
        for key, (owner, flag) in self._slots().items():
            if flag == "training":
                modes[owner] = wanted.get(key, owner.training)
            elif wanted.get(key, owner.requires_grad) != owner.requires_grad:
                owner.requires_grad = wanted[key]
        set_modes(modes)
        self._settle(event)

    def _slots(self) -> dict[str, tuple[Any, str]]:
        kinds = ((self._module.named_parameters(), "requires_grad"), (self._module.named_modules(), "training"))
        return {
            uncompiled(f"{name}.{flag}".lstrip(".")): (owner, flag) for owners, flag in kinds for name, owner in owners
        }

    def _read(self) -> dict[str, bool]:
        return {key: bool(getattr(owner, flag)) for key, (owner, flag) in self._slots().items()}


def _between_batches(position: Position) -> bool:
    passes = position["open"]
    if position["unit"] is not None or any(each["machine"] == "validation" for each in passes):
        return False
    if passes and passes[-1]["reached"] == "completed":
        return passes[-1]["machine"] in ("train_batch", "train_epoch", "train")
    return all(each["machine"] in ("train_epoch", "train") and each["missed"] is None for each in passes)


def added_groups(module: nn.Module, optimizers: list[Any], made_with: list[int]) -> Groups:
    names = {id(parameter): uncompiled(name) for name, parameter in module.named_parameters()}
    return [
        [
            None if index < count else [names.get(id(each)) for each in group["params"]]
            for index, group in enumerate(optimizer.param_groups)
        ]
        for optimizer, count in zip(optimizers, made_with, strict=False)
    ]


def drop_groups(runtime: Runtime, made_with: list[int]) -> None:
    """Takes from the optimizers the groups that training has added."""
    for optimizer, count in zip(runtime.optimizers, made_with, strict=False):
        del optimizer.param_groups[count:]


def add_groups(runtime: Runtime, saved: Groups) -> None:
    """Gives the optimizers the groups that the saved run had added, so that their states fit."""
    parameters: dict[str | None, Tensor] = {uncompiled(name): each for name, each in runtime.module.named_parameters()}
    for optimizer, groups in zip(runtime.optimizers, saved, strict=False):
        missing = groups[len(optimizer.param_groups) :]
        if missing and all(names is not None and parameters.keys() >= set(names) for names in missing):
            for names in missing:
                optimizer.add_param_group({"params": [parameters[name] for name in names or ()]})
            _allow_adding_again(runtime, optimizer)


def _allow_adding_again(runtime: Runtime, optimizer: Any) -> None:
    """The hook that added a group may be heard again on the way in, and torch refuses a parameter the second time."""
    optimizer.add_param_group = partial(_add_unless_there, optimizer, optimizer.add_param_group)
    for signal in ("train_batch.completed", "teardown.ready"):
        runtime.on(
            signal, lambda _: vars(optimizer).pop("add_param_group", None), once=True, durable=True, this_run=True
        )


def _add_unless_there(optimizer: Any, add: Callable[[dict[str, Any]], None], param_group: dict[str, Any]) -> None:
    given = param_group["params"]
    param_group["params"] = given = [given] if isinstance(given, Tensor) else list(given)
    wanted = [id(each[1] if isinstance(each, tuple) else each) for each in given]
    if not any(wanted == list(map(id, group["params"])) for group in optimizer.param_groups):
        add(param_group)
