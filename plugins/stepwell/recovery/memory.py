"""Making room for a save after a run has used up the device's memory or the host's."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from stepwell.checkpoints import soundness
from stepwell_runtime.api import Runtime, free_failed_step, is_out_of_memory, map_tensors


def release(runtime: Runtime, *exceptions: BaseException | None) -> None:
    """Lets go of a failed step's batch and activations."""
    runtime.fields.batch = None
    free_failed_step(runtime, *exceptions)


def non_finite_in(module: nn.Module, checkpoint: Mapping[str, Any]) -> str | None:
    """Names what holds nan or inf in `checkpoint`. If the device has no room to look, the host does."""
    try:
        return soundness.non_finite_in(module, checkpoint)
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
    checked = {key: checkpoint[key] for key in ("state_dict", "optimizer_states")}
    return soundness.non_finite_in(module, map_tensors(torch.Tensor.cpu, checked))
