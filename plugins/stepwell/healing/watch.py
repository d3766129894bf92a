"""Keeps each step's losses on their device, and finds the first bad one when it is asked to."""

from __future__ import annotations

import math
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import LBFGS

from stepwell.checkpoints import soundness
from stepwell.events import BackwardEvent, BatchEvent, ClosureEvent
from stepwell.healing.spikes import LossHistory
from stepwell.orders import Slot
from stepwell.plugin import Runtime, fixed_name
from stepwell.strategies import LossScaling

#: A training batch: its epoch and its index.
Place = tuple[int, int]

#: What a fault shows in, causes before effects.
LOSS, SPIKE, GRADIENT, STATE = range(4)
#: Stands for a gradient, where the readings of losses have their number.
_NO_LOSS = -1
_BAD_GRADIENT = "A gradient held nan or inf."


@dataclass
class Fault:
    place: Place
    symptom: int
    #: `global_step` as the batch began.
    step: int
    detail: str
    ranks: list[int] = field(default_factory=list)
    sample_indices: Any = None
    recurred: bool = False

    @property
    def kind(self) -> str:
        return "loss_spike" if self.symptom == SPIKE else "non_finite"


class Watch:
    """One rank's view. Only `read` and `check_state` wait for the device."""

    def __init__(self, runtime: Runtime, spike_factor: float | None) -> None:
        self._runtime, self._spike_factor = runtime, spike_factor
        #: Whether reading costs no wait, for a device or for other ranks.
        self.reads_at_once = self._thorough = False
        self._subscriptions: list[Any] = []
        #: The batches at which the loss is known to move to a new level.
        self.new_levels: set[Place] = set()
        self.fault: Fault | None = None
        #: The last batch, with its step, and whether an update was due in it.
        self.last: tuple[Place, int] = (0, 0), 0
        self.updating = False
        self._histories: dict[int, LossHistory] = {}
        self._automatic = self._scaled = self._searches = self._checks_state = False
        self.release()

    def release(self) -> None:
        self._samples: dict[int, Tensor | None] = {}
        self._in_batch: list[tuple[int, Tensor]] = []
        #: Where nobody hears of the gradients, a sample of the last two updates', which is looked at after a fault.
        self._updates: list[tuple[Place, int, Tensor | None]] = []
        self._losses_in_batch = self._first_step = 0
        self._unread: list[tuple[Place, int, int, float, list[tuple[int, Tensor]]]] = []

    def begin(self) -> None:
        runtime = self._runtime
        self._automatic = runtime.module.automatic_optimization
        self._scaled = runtime.find_plugin(LossScaling) is not None
        # A line search tries steps that are far too long on purpose.
        self._searches = any(isinstance(each, LBFGS) for each in runtime.optimizers)
        # A model that begins with an inf, as in a mask, means to have it.
        self._checks_state = self._non_finite_state() is None
        self.reads_at_once = runtime.world_size == 1 and runtime.module.device.type == "cpu"
        self.fault = None

    def subscribe(self, thorough: bool) -> None:
        """Hears as little as will do, since every handler costs a healthy step. `thorough` sees all gradients."""
        runtime, self._thorough = self._runtime, thorough
        self._unsubscribe()
        on = partial(runtime.on, durable=True, this_run=True)
        # With one loss to a batch, the outputs have it. A loop of the user's may make several, or other outputs.
        plain = self._automatic and len(runtime.optimizers) == 1 and not self._searches
        plain = plain and all(loop.is_built_in for _, loop in runtime.fit_loop.walk())
        if not plain:
            self._subscriptions.append(on("backward.ready", self.note_loss, order=Slot.BEFORE_PLACE))
        if thorough or not (plain and self.reads_at_once):
            self._subscriptions.append(on("closure.processed", self.note_gradients, order=Slot.AGREE + 1))

    def _unsubscribe(self) -> None:
        while self._subscriptions:
            self._subscriptions.pop().remove()

    def end(self) -> None:
        self._unsubscribe()
        self.release()

    # On each batch.

    @fixed_name("RollBack._note_loss")
    def note_loss(self, event: BackwardEvent) -> None:
        if not self._losses_in_batch:
            self._first_step = self._runtime.global_step
        elif self._searches:
            return
        loss = event.loss.detach()
        number = event.optimizer_idx if self._automatic else self._losses_in_batch
        self._in_batch.append((number, loss.mean() if loss.dim() else loss))
        self._losses_in_batch += 1

    @fixed_name("RollBack._note_gradients")
    def note_gradients(self, event: ClosureEvent) -> None:
        self.updating = updating = event.updating
        # Scaled gradients overflow now and then, and their update is vetoed.
        if event.skip_update or self._searches or event.optimizer is None:
            return
        if self._thorough and (updating or not self._scaled):
            gradients = [each.grad for group in event.optimizer.param_groups for each in group["params"]]
        elif updating:
            gradients = [self._sample_gradient(event.optimizer_idx)]
        else:
            return
        for gradient in gradients:
            if (values := soundness.values_of(gradient)) is not None and not values.is_complex():
                self._in_batch.append((_NO_LOSS, values.sum(dtype=torch.float32)))

    def _sample_gradient(self, index: int) -> Tensor | None:
        sample = self._samples.get(index)
        if sample is None or (gradient := sample.grad) is None:
            groups = self._runtime.optimizers[index].param_groups
            candidates = (each for group in groups for each in group["params"] if each.grad is not None)
            sample = self._samples[index] = soundness.telltale(candidates)
            return None if sample is None else sample.grad
        return gradient

    def end_batch(self, event: BatchEvent) -> None:
        runtime, outputs = self._runtime, event.outputs
        stepped = self._automatic and bool(runtime.optimization.stepped)
        if not self._losses_in_batch:
            self._first_step = runtime.global_step - stepped
            if type(outputs) is dict and isinstance(loss := outputs.get("loss"), Tensor):
                self._in_batch.insert(0, (0, loss.float().mean() if loss.ndim else loss))
        self.last = (runtime.current_epoch, event.batch_idx), self._first_step
        if stepped and not self._subscriptions:
            self._updates = [*self._updates[-1:], (*self.last, self._sample_gradient(0))]
        rate = runtime.optimizers[0].param_groups[0].get("lr") if runtime.optimizers else None
        rate = rate if isinstance(rate, float) else 0.0  # One that is a tensor may be on the device.
        self._unread.append((*self.last, runtime.optimization.window, rate, self._in_batch))
        self._in_batch, self._losses_in_batch = [], 0

    # Looking.

    def read(self) -> Fault | None:
        """The first fault so far."""
        unread, self._unread = self._unread, []
        values = iter(_on_host([tensor for *_, readings in unread for _, tensor in readings]))
        for place, step, window, rate, readings in unread:
            if place in self.new_levels:
                self._histories = {}
            for number, _ in readings:
                if self.fault is None and (found := self._judge(number, next(values) * window)):
                    self.fault = self._traced(Fault(place, found[0], step, found[1]))
            for history in self._histories.values():
                history.note_rate(rate)
        return self.fault

    def _traced(self, fault: Fault) -> Fault:
        """`fault`, or the bad gradient that led to it."""
        # A gradient that is zeroed in place holds only the latest values.
        for place, step, gradient in {id(each[2]): each for each in self._updates}.values():
            values = soundness.values_of(gradient)
            if (place, GRADIENT) < (fault.place, fault.symptom) and values is not None and not values.isfinite().all():
                return Fault(place, GRADIENT, step, _BAD_GRADIENT)
        return fault

    def _judge(self, number: int, value: float) -> tuple[int, str] | None:
        if number == _NO_LOSS:
            return None if math.isfinite(value) else (GRADIENT, _BAD_GRADIENT)
        if not math.isfinite(value):
            return LOSS, f"The loss was {value}."
        if self._spike_factor is not None:
            history = self._histories.get(number) or self._histories.setdefault(number, LossHistory())
            if history.is_spike(value, self._spike_factor):
                return SPIKE, f"The loss jumped from about {history.level:.4g} to {value:.4g}."
            history.add(value)
        return None

    def check_state(self) -> Fault | None:
        """Like `read`, but it also looks at the weights, the norms' statistics and the optimizers."""
        if self.read() is None and self._checks_state and (name := self._non_finite_state()):
            self.fault = self._traced(Fault(self.last[0], STATE, self.last[1], f"{name} held nan or inf."))
        return self.fault

    def _non_finite_state(self) -> str | None:
        # Other optimizers than torch's may keep an inf on purpose.
        optimizers = [each for each in self._runtime.optimizers if type(each).__module__.startswith("torch.")]
        return soundness.non_finite_now(self._runtime.module, optimizers)

    def state_dict(self) -> dict[str, Any]:
        histories = {number: asdict(each) for number, each in self._histories.items()}
        return {"histories": histories, "fault": self.fault and asdict(self.fault)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._histories = {number: LossHistory(**each) for number, each in state["histories"].items()}
        self.fault = state["fault"] and Fault(**state["fault"])
        self.release()


def _on_host(scalars: list[Tensor]) -> list[float]:
    """With one wait, however many there are."""
    device = next((each.device for each in scalars if not each.is_cpu), None)
    if device is None:
        return [each.item() for each in scalars]
    return torch.stack([each.to(device) for each in scalars]).cpu().tolist()
