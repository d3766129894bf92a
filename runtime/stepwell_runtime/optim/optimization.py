"""A run's optimizers and schedulers, and the calls into the module that work them."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import accumulate
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.optim import Optimizer

from stepwell_runtime.errors import MisconfigurationException
from stepwell_runtime.optim import config, guards
from stepwell_runtime.optim.tracked import TrackedOptimizer
from stepwell_runtime.optim.weighting import Weighting
from stepwell_runtime.signatures import overridden, positional_names, step_caller

if TYPE_CHECKING:
    from stepwell_runtime.runtime import Runtime

#: Further parameters of Lightning 1.5's `optimizer_step`, which an override may still require.
_OLD_FLAGS = ("on_tpu", "using_native_amp", "using_lbfgs")
_ONE_TURN = range(1)
_TORN_MANUAL_STEP = "a manual step was cut short after one of its optimizers had stepped"


class Optimization:
    """`trainer.optimization`: what `configure_optimizers` returned, and how far the optimizers have got."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self.optimizers: list[Optimizer] = []
        self.schedulers: list[config.SchedulerConfig] = []
        self.frequencies: list[int] = []
        #: The number of batches in an accumulation window, in this epoch.
        self.window = 1
        #: The optimizers, by index, whose gradients hold earlier batches of an open window.
        self.accumulating: set[int] = set()
        #: The optimizers, by index, that have stepped in this batch.
        self.stepped: list[int] = []
        self.weighting = Weighting(runtime)
        #: Set while a manual step only accumulates, so that several processes needn't share its gradients yet.
        self.local_gradients = False
        #: Set during the update of a window whose last batch was skipped, or never came.
        self.closing_window = False
        #: Set while the gradients of an open window also hold some, but not all, of the parts of a batch.
        self.partly_added = False
        #: Set when a user's own loop has stepped an optimizer, until the machine "update" has said so.
        self.stepped_outside_a_batch = False
        self._tracked: dict[int, TrackedOptimizer] = {}
        self._step_hooks: list[Any] = []
        #: The module's methods, during a `fit`.
        self.calls: Any = None

    def configure(self) -> None:
        """Makes the optimizers and schedulers anew, by calling the module's `configure_optimizers`."""
        module = self._runtime.module
        self.optimizers, self.schedulers, self.frequencies = config.read(module.configure_optimizers())
        self.accumulating.clear()
        self.weighting.begin({})
        self._tracked.clear()
        for each in self.schedulers if module.automatic_optimization else ():
            if each.reduce_on_plateau and each.monitor is None:
                raise MisconfigurationException(
                    f"{type(each.scheduler).__name__} needs a metric to watch. Return it as "
                    "{'scheduler': scheduler, 'monitor': 'val_loss'}, with the name of a value that you log."
                )
        if self.frequencies:
            self._check_frequencies()
        self.calls = ModuleCalls(module, len(self.optimizers))
        if not all(loop.is_built_in for _, loop in self._runtime.fit_loop.walk()):
            # A user's loop may step the optimizers themselves, and not their wrappers.
            hooked = [each for each in self.optimizers if hasattr(each, "_optimizer_step_pre_hooks")]
            self._step_hooks += [each.register_step_pre_hook(self._before_step) for each in hooked]

    def _before_step(self, *_: Any) -> None:
        if not self._runtime.bus.machines["optimizer_step"].is_open:
            self.note_own_step()

    def note_own_step(self) -> None:
        """User code has stepped an optimizer. No repeat could undo that, so the state is torn until the next commit."""
        bus = self._runtime.bus
        handler_between_units = bus.current is not None and bus.resume_state.unit is None
        bus.resume_state.torn = None if handler_between_units else _TORN_MANUAL_STEP
        if bus.current is None and not any(machine.kind == "batch" for machine in bus.open_machines):
            self.stepped_outside_a_batch = True

    def _check_frequencies(self) -> None:
        schedule = self._runtime.accumulate_grad_batches
        for window in schedule.values() if isinstance(schedule, dict) else [schedule]:
            stepping = {self.turns(window * count - 1)[0] for count in range(1, sum(self.frequencies) + 1)}
            if len(stepping) < len(self.optimizers):
                raise MisconfigurationException(
                    f"With accumulate_grad_batches={window} and the frequencies {self.frequencies}, no window ends "
                    "in some optimizer's turn, so it would never step. Make the frequencies multiples of the window."
                )

    def tracked(self, index: int) -> TrackedOptimizer:
        """The wrapper of `optimizers[index]`, as that is now: a callback may have replaced it."""
        tracked = self._tracked.get(index)
        if tracked is None or tracked.optimizer is not self.optimizers[index]:
            tracked = self._tracked[index] = TrackedOptimizer(self.optimizers[index], self._runtime, index)
        return tracked

    def turns(self, batch_idx: int) -> range:
        """The optimizers, by index, that run on this batch. Without any, the step still gets one turn."""
        if not self.frequencies:
            return range(len(self.optimizers)) if len(self.optimizers) > 1 else _ONE_TURN
        place = batch_idx % sum(self.frequencies)
        index = sum(place >= end for end in accumulate(self.frequencies))
        return range(index, index + 1)

    @contextmanager
    def without_training_step(self) -> Iterator[None]:
        """Inside, an optimizer's turn makes its update from the gradients that are there."""
        self.closing_window = True
        try:
            yield
        finally:
            self.closing_window = False

    def manual_backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        fields, backward = self._runtime.fields, self._runtime.bus.machines["backward"]
        fields.loss = loss
        self.calls = self.calls or ModuleCalls(self._runtime.module, len(self.optimizers))
        backward.begin(lambda: self.calls.backward(fields.loss, None, None, *args, **kwargs))
        fields.loss = loss.detach()
        backward.finish()

    def clip(self, optimizer: Optimizer, value: float | None, algorithm: str | None) -> None:
        """Clips, after the signal "clip" has given loss scaling the chance to unscale."""
        fields, signal = self._runtime.fields, self._runtime.bus.signal("clip")
        optimizer = optimizer.optimizer if isinstance(optimizer, TrackedOptimizer) else optimizer
        if signal.listeners and optimizer in self.optimizers:
            fields.optimizer, fields.optimizer_idx = optimizer, self.optimizers.index(optimizer)
            signal.announce(fields)
        guards.clip(optimizer, value, algorithm)

    def end_run(self) -> None:
        self.calls, self.stepped_outside_a_batch, self.partly_added = None, False, False
        self._tracked.clear()
        while self._step_hooks:
            self._step_hooks.pop().remove()

    def position(self) -> dict[str, Any]:
        weights = {index: float(total) for index, total in self.weighting.totals.items()}
        return {"accumulating": sorted(self.accumulating), "stepped": list(self.stepped), "weights": weights}

    def seek(self, position: dict[str, Any]) -> None:
        self.accumulating, self.stepped = set(position["accumulating"]), list(position["stepped"])
        self.weighting.begin(dict(position.get("weights", {})))
        self.stepped_outside_a_batch = self.partly_added = False

    def __getstate__(self) -> dict[str, Any]:
        # A scheduler may hold a lambda, and the next `fit` makes all of them anew.
        return {**self.__dict__, "schedulers": [], "_tracked": {}, "_step_hooks": [], "calls": None}


class ModuleCalls:
    """The module's optimization methods, each adapted from the form of Lightning 1.5 or 2.x to the fuller one."""

    def __init__(self, module: Any, optimizers: int) -> None:
        several = optimizers > 1 and module.automatic_optimization
        self.training_step = step_caller(module, "training_step", "optimizer_idx", several)
        #: `None` unless the module has its own, since the default only calls the optimizer. So too `zero_grad`.
        self.optimizer_step = _optimizer_step(module.optimizer_step) if overridden(module, "optimizer_step") else None
        clears = overridden(module, "optimizer_zero_grad")
        self.zero_grad = _without(module.optimizer_zero_grad, 3, unless_takes=4) if clears else None
        self.scheduler_step = _without(_own_or_default(module, "lr_scheduler_step"), 1, unless_takes=3)
        self.backward = backward = _own_or_default(module, "backward")
        self.own_backward = overridden(module, "backward")
        if len(positional_names(backward)[0]) < 3:
            self.backward = partial(_backward, backward, len(positional_names(backward)[0]) == 2)


def _own_or_default(module: Any, name: str) -> Callable[..., Any]:
    """`None` turns an override off, but training can't do without the work."""
    from stepwell_runtime.module import Module

    method: Callable[..., Any] | None = getattr(module, name)
    return getattr(Module, name).__get__(module) if method is None else method


def _without(method: Callable[..., Any], index: int, unless_takes: int) -> Callable[..., Any]:
    """`method`, called without the argument at `index` (the optimizer's index) unless it names one for it."""
    if len(positional_names(method)[0]) >= unless_takes:
        return method
    return lambda *args: method(*args[:index], *args[index + 1 :])


def _backward(method: Any, takes_optimizer: bool, loss: Tensor, optimizer: Any, _: Any, *args: Any, **kw: Any) -> None:
    if takes_optimizer:
        method(loss, optimizer, *args, **kw)
    else:
        method(loss, *args, **kw)


def _optimizer_step(method: Callable[..., Any]) -> Callable[..., Any]:
    names, takes_more = positional_names(method)
    if len(names) == 4 and not (takes_more or "idx" in names[3]):
        return _without(method, 3, unless_takes=5)
    if len(names) < 5 and not takes_more:
        raise MisconfigurationException(
            f"optimizer_step({', '.join(names)}) has no place for the closure. "
            "Take (epoch, batch_idx, optimizer, optimizer_idx, closure), or the same without optimizer_idx."
        )
    required = [name for name in _OLD_FLAGS if name in names and _is_required(method, name)]
    return partial(method, **dict.fromkeys(required, False)) if required else method


def _is_required(method: Callable[..., Any], name: str) -> bool:
    return inspect.signature(method).parameters[name].default is inspect.Parameter.empty
