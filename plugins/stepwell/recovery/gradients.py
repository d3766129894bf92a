"""The gradients that a resume needs: those that have been accumulated, and not yet used."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from typing import Any

from torch import Tensor

from stepwell.checkpoints.format import sharded
from stepwell_runtime.api import Event, OptimizerEvent, Order, Runtime, fixed_name

#: For each optimizer, by index, the gradient of each of its parameters.
Gradients = dict[int, list[Tensor | None]]


def _parameters(optimizer: Any) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def gradients_of(runtime: Runtime, indices: Iterable[int]) -> Gradients:
    optimizers = runtime.optimizers
    return {at: [each.grad for each in _parameters(optimizers[at])] for at in indices if at < len(optimizers)}


def copy_of(gradients: Gradients) -> Gradients:
    return {at: [None if each is None else each.detach().clone() for each in found] for at, found in gradients.items()}


def put_back(runtime: Runtime, gradients: Gradients) -> None:
    """Sets the saved gradients, and clears all others."""
    for optimizer in runtime.optimizers:
        for parameter in _parameters(optimizer):
            parameter.grad = None
    for index, saved in gradients.items():
        for parameter, gradient in zip(_parameters(runtime.optimizers[index]), saved, strict=True):
            if gradient is not None:
                parameter.grad = sharded.like(gradient, parameter).to(parameter.device, parameter.dtype, copy=True)


class ManualGradients:
    """Under manual optimization only the step knows when it accumulates, so this watches what it does.

    Gradients that an earlier batch left unused are copied before this batch's first backward pass adds to them.
    A step that clears its gradients each time costs no copy.
    """

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._unused = set(range(len(runtime.optimizers)))
        self._before_backward: Gradients | None = None
        on = partial(runtime.on, order=Order.PLACE, durable=True, this_run=True)
        on("backward.started", self._keep)
        on("zero_grad.processed", self._used)
        on("optimizer_step.processed", self._used)
        on("manual_optimization.processed", self._forget)

    def start_over(self) -> None:
        self._unused, self._before_backward = set(range(len(self._runtime.optimizers))), None

    def forget(self) -> None:
        self._before_backward = None

    def at_start_of_unit(self, repeating: bool) -> Gradients:
        if repeating and self._before_backward is not None:
            return self._before_backward
        return gradients_of(self._runtime, range(len(self._runtime.optimizers)))

    @fixed_name("ManualGradients._keep")
    def _keep(self, event: Event) -> None:
        if self._before_backward is None:
            self._before_backward = copy_of(gradients_of(self._runtime, self._unused))
        self._unused = set(range(len(self._runtime.optimizers)))

    @fixed_name("ManualGradients._used")
    def _used(self, event: OptimizerEvent) -> None:
        self._unused.discard(event.optimizer_idx)

    @fixed_name("ManualGradients._forget")
    def _forget(self, event: Event) -> None:
        self.forget()
