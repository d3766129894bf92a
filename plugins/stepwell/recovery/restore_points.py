"""Restore points: what a unit of work can change, as it was when the unit began. Weights are never copied."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from stepwell.checkpoints.contents import stateful_plugins
from stepwell.checkpoints.format.pickled import Held, is_scheduler
from stepwell.orders import Slot
from stepwell.recovery.buffers import Buffers
from stepwell.recovery.gradients import Gradients, ManualGradients, gradients_of
from stepwell.recovery.reentry import stateful_callbacks
from stepwell.recovery.unfreezing import Switches
from stepwell_runtime.api import (
    FIRST_UNIT,
    Event,
    GeneratorStates,
    OptimizerLoop,
    Position,
    RestorePointEvent,
    Runtime,
    SchedulerEvent,
    TrainingEpochLoop,
    fixed_name,
)

_SAMPLED_WEIGHTS = 16
_SAMPLED_VALUES = 8


@dataclass
class RestorePoint:
    """A position, and the state that goes with it wherever that isn't the live one."""

    position: Position
    generators: GeneratorStates
    buffers: dict[str, Tensor] = field(default_factory=dict)
    plugins: dict[str, Callable[[], Any]] = field(default_factory=dict)
    callbacks: dict[str, Any] = field(default_factory=dict)
    gradients: Gradients = field(default_factory=dict)
    #: The states of the schedulers and the learning rates, if a scheduler's step was cut short.
    schedulers: tuple[list[Any], list[list[Any]]] | None = None
    switches: dict[str, bool] = field(default_factory=dict)
    #: A few values of some weights, from before the open validation's hooks put others in their place.
    samples: dict[str, Tensor] = field(default_factory=dict)

    def torn(self, weights: dict[str, Any]) -> str | None:
        """Why `weights` and this point are no state that training could go on from, if so."""
        # Looked at again, since `on_save_checkpoint` may have put the trained ones into the file.
        if replaced := _replaced(self.samples, weights):
            return f"a hook had replaced the weights for a validation, among them {next(iter(replaced))}"
        torn: str | None = self.position["torn"]
        return torn


class RestorePoints:
    """Keeps the restore points of one `fit`, and picks the one to resume from.

    The *near* point is that of the present unit, and is taken on every batch. Two *far* points lie further back,
    and so have a position of their own: the start of the validation, and that of the accumulation window.
    """

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._switches = Switches(runtime)
        #: The parameters that had no values yet when the present unit began.
        self._lazy = list(filter(is_lazy, runtime.module.parameters()))
        self.buffers = Buffers(torch.nn.Module())
        self._plugins = stateful_plugins(runtime)
        self.changing_plugins = {key: each for key, each in self._plugins.items() if hasattr(each, "freeze_state")}
        self._freezers = [(key, plugin.freeze_state) for key, plugin in self.changing_plugins.items()]
        self._near: tuple[GeneratorStates, dict[str, Callable[[], Any]]] | None = None
        self._validation: RestorePoint | None = None
        self._window: RestorePoint | None = None
        self._steps_before_window = 0
        self._ranks = runtime.world_size
        self._has_epochs = runtime.has_loop(TrainingEpochLoop)
        self._schedulers: tuple[list[Any], list[list[Any]]] | None = None
        automatic = runtime.module.automatic_optimization and runtime.has_loop(OptimizerLoop)
        self._manual = None if automatic else ManualGradients(runtime)
        on = partial(runtime.on, order=Slot.RECOVER, durable=True, this_run=True)
        on("restore_point", self._begin_unit)
        on("sanity_check.ready", self._take_near)
        on(
            "validation.ready", self._sample_weights, order=Slot.BEFORE_USER
        )  # WeightAveraging looks after its own swap.
        on("validation.completed", self._forget_validation)
        on("scheduler_step.started", self._keep_schedulers)

    def begin(self, switches: dict[str, bool]) -> None:
        """The state has been loaded, at the start of the run or for a rewind."""
        self.release()
        self.buffers = Buffers(self._runtime.module)
        self._switches.load(switches)
        if self._manual is not None:
            self._manual.start_over()

    def pick(self, position: Position) -> RestorePoint:
        """The latest point from which a run at `position` can go on exactly. If there is none, one that is torn."""
        point = copy.copy(self._pick(position))
        point.switches = self._switches.changed(position)
        if self._validation is not None:
            live = dict(self._runtime.module.named_parameters())
            point.samples = _replaced(self._validation.samples, live)
        if position["unit"] not in (None, FIRST_UNIT) and not all(map(is_lazy, self._lazy)):
            point.position = {**position, "torn": "lazy layers had drawn their weights in a step that was cut short"}
        return point

    def _pick(self, position: Position) -> RestorePoint:
        runtime = self._runtime
        passes = {entry["machine"]: entry for entry in position["open"]}
        # Ranks hold different gradients inside a window, and may be at different batches of it.
        unshared = self._ranks > 1 and position["optimization"]["accumulating"]
        if unshared and self._window is not None and self._steps_before_window == self._steps():
            return self._window
        if self._validation is not None and self._repeats_validation(passes.get("validation")):
            point = copy.copy(self._validation)
            point.gradients = self._gradients(point.position, repeating=False)
            return point
        in_window = runtime.fields.optimizer_idx in position["optimization"]["accumulating"]
        half_added = runtime.optimization.partly_added or _cut_in_its_work(passes.get("backward"))
        if in_window and self._manual is None and half_added:
            if self._window is not None and self._steps_before_window == self._steps():
                return self._window
            torn = "a backward pass was cut short inside an accumulation window, after another optimizer had stepped"
            position = {**position, "torn": torn}
        repeating = position["unit"] is not None
        point = RestorePoint(position, runtime.generators.read(), gradients=self._gradients(position, repeating))
        if repeating and self._near is not None and not position.get("unit_is_new"):
            point.generators, point.plugins = self._near
            point.buffers = self.buffers.kept()
        if _cut_in_its_work(passes.get("scheduler_step")):
            point.schedulers = self._schedulers
        return point

    def arrived(self, position: Position, gradients: Gradients) -> None:
        """A resume has got to `position`. If that is inside a window, it stands in for the window's start."""
        if position["optimization"]["accumulating"]:
            self._keep_window(position).gradients = gradients

    def release(self) -> None:
        """Lets go of the batches' outputs and the copies, since a machine remembers who heard its last signal."""
        self._near = self._validation = self._window = self._schedulers = None
        self.buffers.release()
        self.buffers = Buffers(torch.nn.Module())

    def _begin_unit(self, event: RestorePointEvent) -> None:
        runtime = self._runtime
        unit, self._schedulers = event.unit, None  # A step that is cut before they are kept has changed nothing.
        if unit == "train_epoch.advance":
            if runtime.optimization.window > 1 and not runtime.optimization.accumulating:
                self._keep_window(runtime.position())
        elif unit == "validation":
            self._validation = self._far(runtime.position())
        elif self._has_epochs and not runtime.bus.machines["train_epoch"].is_open:
            self.buffers = Buffers(runtime.module, self.buffers)  # Layers may have come or gone.
            if not runtime.optimization.accumulating:
                self._keep_window(runtime.position())
        self._take_near(event)

    @fixed_name("Points._sample_weights")
    def _sample_weights(self, event: Event) -> None:
        hooked = not all(each.durable for each in self._runtime.bus.subscribers("validation.ready"))
        if hooked and self._validation is not None:
            self._validation.samples = _samples_of(self._runtime.module)

    @fixed_name("Points._forget_validation")
    def _forget_validation(self, event: Event) -> None:
        self._validation = None

    def _take_near(self, event: Event) -> None:
        self.buffers.keep()
        self._near = self._runtime.generators.read(), {key: freeze() for key, freeze in self._freezers}
        if self._manual is not None:
            self._manual.forget()
        if self._lazy:
            self._lazy = list(filter(is_lazy, self._lazy))

    def _keep_window(self, position: Position) -> RestorePoint:
        self._window, self._steps_before_window = self._far(position), self._steps()
        return self._window

    def _far(self, position: Position) -> RestorePoint:
        """Going back this far repeats end hooks too, so the states of all plugins and callbacks go with it."""
        runtime = self._runtime
        plugins = {key: freeze() for key, freeze in self._freezers}
        for key in self._plugins.keys() - plugins.keys():
            plugins[key] = partial(_outline, _outline(self._plugins[key].state_dict()))
        found = {key: each.state_dict() for key, each in stateful_callbacks(runtime).items()}
        states = {key: _outline(state) for key, state in found.items() if state}
        return RestorePoint(position, runtime.generators.read(), self.buffers.copy(), plugins, states)

    @fixed_name("Points._keep_schedulers")
    def _keep_schedulers(self, event: SchedulerEvent) -> None:
        runtime = self._runtime
        states = [_outline(config.scheduler.state_dict()) for config in runtime.lr_scheduler_configs]
        self._schedulers = states, [[group["lr"] for group in each.param_groups] for each in runtime.optimizers]

    def _gradients(self, position: Position, repeating: bool) -> Gradients:
        if self._manual is not None:
            return self._manual.at_start_of_unit(repeating)
        return gradients_of(self._runtime, position["optimization"]["accumulating"])

    def _steps(self) -> int:
        return self._runtime.bus.machines["optimizer_step"].total.processed

    def _repeats_validation(self, cut: dict[str, Any] | None) -> bool:
        """Whether somebody who is yet to hear of the validation's end may have collected what no checkpoint holds."""
        if cut is None or cut["reached"] == "completed":
            return False
        if self._ranks > 1 or (cut["reached"] == "processed" and not cut["durable"]):
            return True
        ends = ("completed",) if cut["reached"] == "processed" else ("processed", "completed")
        return not all(each.durable for end in ends for each in self._runtime.bus.subscribers(f"validation.{end}"))


def _cut_in_its_work(cut: dict[str, Any] | None) -> bool:
    return cut is not None and cut["reached"] == "started" and cut["missed"] is None


def _samples_of(module: torch.nn.Module) -> dict[str, Tensor]:
    plain = (
        (name, each)
        for name, each in module.named_parameters()
        if type(each) is torch.nn.Parameter and not each.is_sparse
    )
    trained = [(name, each) for name, each in plain if each.requires_grad and each.is_floating_point()]
    return {name: _sample(each) for name, each in trained[:: max(1, len(trained) // _SAMPLED_WEIGHTS)]}


def _replaced(samples: dict[str, Tensor], weights: dict[str, Any]) -> dict[str, Tensor]:
    now = {name: _sample(weights[name]) for name in samples if isinstance(weights.get(name), Tensor)}
    return {name: samples[name] for name, each in now.items() if not torch.equal(each.cpu(), samples[name].cpu())}


def _sample(weight: Tensor) -> Tensor:
    return weight.detach().flatten()[:: max(1, weight.numel() // _SAMPLED_VALUES)].float().nan_to_num()


_SMALL_TENSOR = 1024


def _outline(state: Any, inside: tuple[Any, ...] = ()) -> Any:
    """A copy of the containers and the small tensors in `state`. Large ones, such as averaged weights, are shared."""
    if isinstance(state, bool | int | float | str | torch.nn.Parameter | None):
        return state
    if isinstance(state, Tensor):
        return state.detach().clone() if state.numel() <= _SMALL_TENSOR else state
    if isinstance(state, dict):
        copied = copy.copy(state)
        for key, value in state.items():
            copied[key] = _outline(value, inside)
        return copied
    if type(state) in (list, tuple):
        return type(state)([_outline(each, inside) for each in state])
    if is_scheduler(state) and state not in inside:
        return Held(state, _outline(state.state_dict(), (*inside, state)))
    return copy.copy(state) if isinstance(state, set | list) or hasattr(state, "maxlen") else state
