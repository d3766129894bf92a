"""Making room for a save after a run has used up the device's memory or the host's."""

from __future__ import annotations

import errno
import gc
import traceback
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from stepwell.checkpoints import soundness
from stepwell_runtime.api import Runtime, map_tensors

#: torch raises a plain RuntimeError for the host and for MPS.
_SAYINGS = ("out of memory", "can't allocate memory", "not enough memory", "bad_alloc")


def ran_out(error: BaseException) -> bool:
    """Whether `error`, or one that it was raised from, is for want of memory."""
    if isinstance(error, MemoryError | torch.OutOfMemoryError) or getattr(error, "errno", None) == errno.ENOMEM:
        return True
    said = isinstance(error, RuntimeError) and any(each in str(error) for each in _SAYINGS)
    return said or (error.__cause__ is not None and ran_out(error.__cause__))


def release(runtime: Runtime, *exceptions: BaseException | None) -> None:
    """Lets go of a failed step's batch and activations. Its traceback keeps its lines, but loses its variables."""
    seen: set[int] = set()
    for exception in exceptions:
        for each in _chain(exception, seen):
            traceback.clear_frames(each.__traceback__)
    runtime.fields.batch = runtime.fields.outputs = runtime.fields.loss = None
    gc.collect()


def _chain(exception: BaseException | None, seen: set[int]) -> Iterator[BaseException]:
    if exception is not None and id(exception) not in seen:
        seen.add(id(exception))
        yield exception
        yield from _chain(exception.__cause__, seen)
        yield from _chain(exception.__context__, seen)


def non_finite_in(module: nn.Module, checkpoint: Mapping[str, Any]) -> str | None:
    """Names what holds nan or inf in `checkpoint`. If the device has no room to look, the host does."""
    try:
        return soundness.non_finite_in(module, checkpoint)
    except RuntimeError as error:
        if not ran_out(error):
            raise
    checked = {key: checkpoint[key] for key in ("state_dict", "optimizer_states")}
    return soundness.non_finite_in(module, map_tensors(torch.Tensor.cpu, checked))
