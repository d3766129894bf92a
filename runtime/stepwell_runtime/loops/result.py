"""What a `training_step` returned, checked and freed of its graph."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from stepwell_runtime.errors import MisconfigurationException


class ClosureResult:
    """`closure_loss` is the tensor to go backward from, and `loss` a detached copy of it.

    Without `copy`, `loss` shares the tensor's memory, which saves the device a kernel on every step.
    """

    def __init__(self, closure_loss: Tensor | None, extra: dict[str, Any] | None = None, copy: bool = True) -> None:
        self.closure_loss = closure_loss
        self.loss = None if closure_loss is None else closure_loss.detach().clone() if copy else closure_loss.detach()
        self.extra = extra or {}

    @classmethod
    def from_training_step_output(cls, output: Any, normalize: int = 1, copy: bool = True) -> ClosureResult:
        """Reads a tensor, a dict with "loss", or `None`, and divides the loss by `normalize`."""
        loss, extra = output, None
        if not isinstance(output, Tensor):
            if output is None:
                return cls(None)
            loss = output.get("loss") if isinstance(output, Mapping) else None
            if not isinstance(loss, Tensor):
                found = f"a dict with the keys {list(output)}" if isinstance(output, Mapping) else repr(output)
                raise MisconfigurationException(
                    f"training_step returned {found}. Return the loss as a tensor, a dict with that tensor under "
                    "'loss', or None to skip the batch."
                )
            extra = {key: detached(value) for key, value in output.items() if key != "loss"}
        return cls(loss if normalize == 1 else loss / normalize, extra, copy)

    def asdict(self) -> dict[str, Any]:
        return {"loss": self.loss, **self.extra}


def read_loss(output: Any, normalize: int) -> tuple[Tensor | None, dict[str, Any] | None]:
    """The tensor to go backward from, and the outputs for the hooks, whose loss shares its memory."""
    if type(output) is Tensor and normalize == 1:
        return output, {"loss": output.detach()}
    result = ClosureResult.from_training_step_output(output, normalize, copy=False)
    return result.closure_loss, None if result.loss is None else result.asdict()


def detached(value: Any) -> Any:
    """`value` with its tensors detached, so that keeping it keeps no graph."""
    if isinstance(value, Tensor):
        return value.detach()
    if type(value) is dict:
        return {key: detached(each) for key, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)(detached(each) for each in value)
    return value
