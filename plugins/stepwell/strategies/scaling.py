"""Loss scaling, which keeps small float16 gradients from becoming zero."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import LBFGS, Optimizer

from stepwell_runtime.api import (
    BackwardEvent,
    ClosureEvent,
    Event,
    MisconfigurationException,
    OptimizerEvent,
    Order,
    Runtime,
    fixed_name,
    limits,
    with_real_gradient,
)

_FORMAT = 1


class _State(NamedTuple):
    """All that changes. `GradScaler` keeps this on the device and by `id()`, and can't save it within a step."""

    scale: float
    #: The batches with an update since the scale last grew or an overflow was seen.
    good_batches: int = 0
    #: The optimizers, by index, that haven't stepped yet: those already unscaled, and those that overflowed.
    unscaled: tuple[int, ...] = ()
    overflowed: tuple[int, ...] = ()
    #: The optimizers whose gradients were checked in this batch, and whether any of them overflowed.
    checked: tuple[int, ...] = ()
    found_inf: bool = False


class _Probe:
    """An optimizer whose step only reports that it was taken: `GradScaler` has no other way to tell its verdict."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.param_groups = [{"params": [with_real_gradient(each) for each in _parameters(optimizer)]}]

    def step(self) -> bool:
        return True


class LossScaling:
    """Scales the loss as `torch.amp.GradScaler` does, and vetoes each update whose gradients overflowed."""

    def __init__(
        self,
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
    ) -> None:
        if not (0 < init_scale < math.inf and 1 < growth_factor < math.inf and 0 < backoff_factor < 1):
            raise MisconfigurationException(
                f"{init_scale=}, {growth_factor=} and {backoff_factor=} can't scale a loss. "
                "Give a scale above 0, a growth above 1, and a backoff between 0 and 1."
            )
        self.growth_factor = growth_factor
        self.backoff_factor = backoff_factor
        self.growth_interval = limits.whole_number("growth_interval", growth_interval, 1)
        self._state = _State(_float32(init_scale))
        self._scaler: Any = None

    @property
    def scale(self) -> float:
        """What the loss is multiplied by now."""
        return self._state.scale

    def attach(self, runtime: Runtime) -> None:
        on = partial(runtime.on, order=Order.PLACE, durable=True)
        on("configure_optimizers.completed", self._check_optimizers)
        on("backward.ready", self._scale_loss)
        on("clip", self._unscale)
        on("closure.processed", self._decide)
        on("zero_grad.processed", self._forget)
        on("optimizer_step.processed", self._forget)
        # An update may also come without a batch, or after the last.
        for machine in ("train_batch", "skip", "update", "train_epoch"):
            on(f"{machine}.processed", self._update_scale)
        on("teardown.completed", self._release)

    def state_dict(self) -> dict[str, Any]:
        return _saved(self._state)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state.get("format") != _FORMAT:
            raise MisconfigurationException(
                f"The saved loss scale has format {state.get('format')!r}, and this version of Stepwell reads "
                f"{_FORMAT}. Resume with the version that wrote it."
            )
        self._state, self._scaler = _State(*(state[name] for name in _State._fields)), None

    def freeze_state(self) -> Callable[[], dict[str, Any]]:
        return partial(_saved, self._state)

    def _check_optimizers(self, event: Event) -> None:
        for optimizer in event.trainer.optimizers:
            if isinstance(optimizer, LBFGS):
                raise MisconfigurationException(
                    "LBFGS can't be used with precision=16: it runs the closure many times in one update, which "
                    "an overflow would leave half done. Give precision='bf16' or 32."
                )
            if any(each.requires_grad and each.dtype is torch.float16 for each in _parameters(optimizer)):
                raise MisconfigurationException(
                    "precision=16 needs float32 weights to update, and some of the optimizer's are float16. "
                    "Call module.float(), or give precision='16-true'."
                )

    def _scaler_on(self, device: torch.device) -> Any:
        if self._scaler is None:
            self._scaler = torch.amp.GradScaler(device.type, init_scale=self.scale)
            self._scaler.scale(torch.zeros((), device=device))  # It makes its tensors on first use.
        return self._scaler

    @fixed_name("{cls}._scale_loss")
    def _scale_loss(self, event: BackwardEvent) -> None:
        if unscaled := self._state.unscaled:
            # A manual step has clipped these gradients, and now adds to them.
            _multiply(_gradients(event.trainer.optimizers[index] for index in unscaled), self.scale)
            self._state = self._state._replace(unscaled=())
        event.loss = self._scaler_on(event.loss.device).scale(event.loss)

    def _unscale(self, event: OptimizerEvent) -> None:
        state = self._state
        index = event.optimizer_idx
        if index in state.unscaled or not (gradients := _gradients([event.optimizer])):
            return
        scaler = self._scaler_on(next(iter(gradients)).device)
        overflow = not scaler.step(_Probe(event.optimizer))
        scaler.update(state.scale)  # Only makes it forget the probe.
        self._state = state._replace(
            unscaled=(*state.unscaled, index),
            overflowed=(*state.overflowed, index) if overflow else state.overflowed,
            checked=(*state.checked, index),
            found_inf=state.found_inf or overflow,
        )

    @fixed_name("{cls}._decide")
    def _decide(self, event: ClosureEvent) -> None:
        if event.updating and event.optimizer is not None:
            self._unscale(event)
            if event.optimizer_idx in self._state.overflowed:
                event.skip_update = True

    @fixed_name("{cls}._forget")
    def _forget(self, event: OptimizerEvent) -> None:
        state = self._state
        index = event.optimizer_idx
        if state.unscaled or state.overflowed:
            self._state = state._replace(
                unscaled=tuple(each for each in state.unscaled if each != index),
                overflowed=tuple(each for each in state.overflowed if each != index),
            )

    @fixed_name("{cls}._update_scale")
    def _update_scale(self, event: Event) -> None:
        state = self._state
        if not state.checked:
            return
        scale = state.scale
        good_batches = state.good_batches + 1
        if state.found_inf:
            scale = _float32(scale * self.backoff_factor)
            good_batches = 0
        elif good_batches >= self.growth_interval:
            grown = _float32(scale * self.growth_factor)
            scale = grown if math.isfinite(grown) else scale
            good_batches = 0
        if scale == 0:
            raise FloatingPointError(
                "The gradients hold nan or inf at every loss scale, so no update can be made. "
                "Look for the cause with detect_anomaly=True, or give precision='bf16'."
            )
        if scale != state.scale:
            # An optimizer that is still accumulating will go on, and be unscaled, with the new scale.
            optimizers = event.trainer.optimizers
            _multiply(_gradients(optimizers) - _gradients(optimizers[at] for at in state.checked), scale / state.scale)
            self._scaler = None
        self._state = state._replace(scale=scale, good_batches=good_batches, checked=(), found_inf=False)

    def _release(self, event: Event) -> None:
        self._scaler = None


def _saved(state: _State) -> dict[str, Any]:
    return {"format": _FORMAT, **state._asdict()}


def _float32(value: float) -> float:
    return float(torch.tensor(value, dtype=torch.float64, device="cpu").float())


def _parameters(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _gradients(optimizers: Iterable[Optimizer]) -> set[Tensor]:
    return {each.grad for optimizer in optimizers for each in _parameters(optimizer) if each.grad is not None}


@torch.no_grad()
def _multiply(gradients: set[Tensor], factor: float) -> None:
    for gradient in gradients:
        gradient.mul_(factor)
