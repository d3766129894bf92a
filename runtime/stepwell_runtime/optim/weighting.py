"""Steps that return "loss_weight": an update has the gradient of the weighted mean over its window and all ranks.

After each batch the gradients are those of the weighted mean so far: the earlier ones shrink to their share, and the
batch adds its own. So they stay as large as an ordinary batch's, which float16 needs, and nothing waits for the device.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from numbers import Real
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from stepwell_runtime.errors import MisconfigurationException

if TYPE_CHECKING:
    from stepwell_runtime.runtime import Runtime

KEY = "loss_weight"


def loss_weight_of(output: Any, device: torch.device) -> Tensor | None:
    """The "loss_weight" in a step's `output`, checked, as a scalar on `device` that counts exactly."""
    weight = output.get(KEY) if hasattr(output, "get") else None
    if weight is None:
        return None
    one_value = isinstance(weight, Tensor) and weight.numel() == 1 and not weight.is_complex()
    if one_value and not weight.is_cpu:  # To look at it would wait for the device.
        return weight.detach().reshape(()).to(device, exact_type(device))  # type: ignore[no-any-return]
    value = weight.item() if one_value else weight
    if not (isinstance(value, Real) and 0 <= float(value) < math.inf):
        raise MisconfigurationException(
            f"The step returned {KEY}={weight!r:.80}. Give one finite number from 0, such as the count of the tokens "
            "that the loss is a mean over."
        )
    return torch.full((), float(value), dtype=exact_type(device), device=device)


def weighted_mean(losses: list[Tensor], weights: list[Any]) -> dict[str, Any]:
    """The outputs of a batch, from those of its parts."""
    weighted, total = sum(loss * weight for loss, weight in zip(losses, weights, strict=True)), sum(weights)
    return {"loss": weighted / (total + (total == 0)), KEY: total}


def exact_type(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64


class Weighting:
    """`optimization.weighting`. The loop calls `weigh` if a step has returned a weight, or if this is `active`."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self.active = False
        #: For each optimizer with an open window, the sum of the weights behind its gradients.
        self.totals: dict[int, Tensor | float] = {}
        #: For each optimizer, whether the ranks have found that its steps return weights.
        self._agreed: dict[int, bool] = {}

    def begin(self, totals: dict[int, Tensor | float]) -> None:
        self.totals, self._agreed = totals, {}
        self.active = bool(totals) or self._runtime.world_size > 1

    def keep(self, index: int, total: Tensor | None) -> None:
        """Notes what an optimizer's window weighs after a batch, or with `None` that it has ended."""
        self.totals.pop(index, None)
        if total is not None:
            self.totals[index] = total

    def weigh(self, output: dict[str, Any] | None, before: Tensor | float | None) -> tuple[Tensor, Tensor] | None:
        """Makes room in the gradients for a step's `output`, which follows batches that weigh `before`.

        Returns what to multiply the step's loss by, and the window's weight with it. `None` if there are no weights.
        """
        runtime = self._runtime
        ranks, device, index = runtime.ranks, runtime.module.device, runtime.fields.optimizer_idx
        weight = loss_weight_of(output, device)
        if weight is None and not self.active:
            return None
        weighted = weight is not None or before is not None
        if ranks.world_size > 1:
            weighted = self._agree(index, None if output is None and not weighted else weighted)
        if output is not None and weighted != (weight is not None):
            raise _mixed()
        if not weighted:
            return None
        self.active = True
        if weight is None:
            weight = torch.zeros((), dtype=exact_type(device), device=device)
        total = weight + (0.0 if before is None else before)
        # The ranks average their gradients for an update, and sharded ones do for every batch.
        if ranks.world_size > 1 and (runtime.fields.updating or ranks.shards_weights):
            total = ranks.sum(total.clone()) / ranks.world_size
        divisor = total.clamp(min=torch.finfo(total.dtype).tiny)
        within_window = index in runtime.optimization.accumulating
        if before is not None:
            runtime.optimization.partly_added = within_window
            _multiply(self._gradients(), before / divisor)
        elif within_window and any(each.norm() for each in self._gradients() if type(each) is Tensor):
            raise _mixed()
        return weight / divisor, total

    def without_gradient(self, loss: Tensor, backward: Callable[[], None]) -> None:
        """Goes backward from a mean over nothing, whose gradient may be 0 / 0. Other ranks wait for this pass."""
        # FSDP computes with stand-ins for the parameters, and reentrant checkpointing hides some from the graph.
        leaves = {*_leaves(loss), *(each for each in self._parameters() if each.requires_grad)}
        hooks = [each.register_hook(torch.zeros_like) for each in leaves]
        try:
            backward()
        finally:
            for hook in hooks:
                hook.remove()

    def _agree(self, index: int, weighted: bool | None) -> bool:
        """The ranks ask each other once in an epoch, since one whose step returns `None` must still join the sum."""
        if index not in self._agreed:
            said = set(self._runtime.ranks.exchange(weighted, f"whether the step returns {KEY}")) - {None}
            if len(said) > 1:
                raise _mixed()
            if not said:
                return False
            self._agreed[index] = bool(said.pop())
            self.active = any(self._agreed.values()) or len(self._agreed) < len(self._runtime.optimizers)
        return self._agreed[index]

    def _parameters(self) -> list[Tensor]:
        return [each for group in self._runtime.fields.optimizer.param_groups for each in group["params"]]

    def _gradients(self) -> list[Tensor]:
        return [each.grad for each in self._parameters() if each.grad is not None]


def _leaves(loss: Tensor) -> list[Tensor]:
    seen, waiting = set(), [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [each for each, _ in node.next_functions]
    return [node.variable for node in seen if hasattr(node, "variable")]


@torch.no_grad()
def _multiply(gradients: list[Tensor], factor: Tensor) -> None:
    if gradients:
        torch._foreach_mul_(gradients, factor if gradients[0].element_size() > 4 else factor.float())


def _mixed() -> MisconfigurationException:
    return MisconfigurationException(
        f"Some training steps returned {KEY} and others didn't, so their losses can't be averaged. Return it from "
        "every step on every rank, or from none."
    )
