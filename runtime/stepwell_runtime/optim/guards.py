"""Two subscribers that `Runtime`'s flags turn on: gradient clipping, and the check for non-finite values."""

from __future__ import annotations

import warnings
from numbers import Real
from typing import TYPE_CHECKING, Any

import torch
from torch.optim import Optimizer

from stepwell_runtime.bus.events import BackwardEvent, BatchEvent, ClosureEvent
from stepwell_runtime.bus.subscription import Order, fixed_name
from stepwell_runtime.errors import MisconfigurationException
from stepwell_runtime.optim.gradients import stored_values, with_dense_gradient, with_real_gradient
from stepwell_runtime.signatures import overridden, positional_names

if TYPE_CHECKING:
    from stepwell_runtime.runtime import Runtime


def check_clipping(value: Any, algorithm: Any) -> None:
    if value is not None and (isinstance(value, bool) or not isinstance(value, Real) or not float(value) >= 0):
        raise MisconfigurationException(f"gradient_clip_val={value!r} is not allowed. Give a number from 0, or None.")
    if algorithm not in (None, "norm", "value"):
        raise MisconfigurationException(f"gradient_clip_algorithm={algorithm!r} is unknown. Give 'norm' or 'value'.")


def clip(optimizer: Optimizer, value: float | None, algorithm: str | None) -> None:
    if not value:
        return
    parameters = [with_dense_gradient(each) for group in optimizer.param_groups for each in group["params"]]
    if algorithm == "value":
        if any(parameter.grad is not None for parameter in parameters):
            torch.nn.utils.clip_grad_value_([with_real_gradient(each) for each in parameters], value)
    else:
        torch.nn.utils.clip_grad_norm_(parameters, value)


def subscribe(runtime: Runtime) -> None:
    """Subscribes, for this run, the guards that its flags ask for."""
    module = runtime.module
    if runtime.terminate_on_nan:
        runtime.on("backward.ready", _check_loss, order=Order.PLACE - 1, durable=True, this_run=True)
        runtime.on("train_batch.processed", _check_parameters, order=Order.PLACE, durable=True, this_run=True)
    if not module.automatic_optimization:
        if runtime.gradient_clip_val:
            warnings.warn(
                f"gradient_clip_val={runtime.gradient_clip_val} clips nothing under manual optimization until the "
                "step calls self.clip_gradients(optimizer).",
                stacklevel=1,
            )
    elif runtime.gradient_clip_val or overridden(module, "configure_gradient_clipping"):
        takes_index = "optimizer_idx" in positional_names(module.configure_gradient_clipping)[0]

        def clip_gradients(event: ClosureEvent) -> None:
            if event.updating and not event.skip_update and event.optimizer is not None:
                module.configure_gradient_clipping(
                    *(event.optimizer, event.optimizer_idx)[: 1 + takes_index],
                    gradient_clip_val=runtime.gradient_clip_val,
                    gradient_clip_algorithm=runtime.gradient_clip_algorithm,
                )

        runtime.on("closure.processed", clip_gradients, order=Order.DECIDE, name="clip_gradients", this_run=True)


@fixed_name("_check_loss")
def _check_loss(event: BackwardEvent) -> None:
    if not torch.isfinite(event.loss).all():
        raise ValueError(f"The loss is {event.loss.detach().tolist()} in batch {event.batch_idx} (terminate_on_nan).")


@fixed_name("_check_parameters")
def _check_parameters(event: BatchEvent) -> None:
    for name, parameter in event.module.named_parameters():
        if not torch.isfinite(stored_values(parameter.detach())).all():
            raise ValueError(f"The parameter {name} holds nan or inf after batch {event.batch_idx} (terminate_on_nan).")
