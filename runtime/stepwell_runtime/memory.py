"""Knowing when memory has run out, and getting back what a failed step still holds."""

from __future__ import annotations

import errno
import gc
import traceback
from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch

if TYPE_CHECKING:
    from stepwell_runtime.runtime import Runtime

#: torch raises a plain RuntimeError for the host, for MPS, and for CUDA's libraries.
_SAYINGS = ("out of memory", "can't allocate memory", "not enough memory", "bad_alloc", "_STATUS_ALLOC_FAILED")


def is_out_of_memory(error: BaseException) -> bool:
    """Whether `error`, or one that it was raised from, is for want of memory, on the host or on a device."""
    if isinstance(error, MemoryError | torch.OutOfMemoryError) or getattr(error, "errno", None) == errno.ENOMEM:
        return True
    said = isinstance(error, RuntimeError) and any(each in str(error) for each in _SAYINGS)
    return said or (error.__cause__ is not None and is_out_of_memory(error.__cause__))


def free_failed_step(runtime: Runtime, *exceptions: BaseException | None) -> None:
    """Frees the activations of the step that raised. Its traceback keeps its lines, but loses its variables."""
    seen: set[int] = set()
    for exception in exceptions:
        for each in _chain(exception, seen):
            traceback.clear_frames(each.__traceback__)
    runtime.fields.outputs = runtime.fields.loss = None
    gc.collect()


def _chain(exception: BaseException | None, seen: set[int]) -> Iterator[BaseException]:
    if exception is not None and id(exception) not in seen:
        seen.add(id(exception))
        yield exception
        yield from _chain(exception.__cause__, seen)
        yield from _chain(exception.__context__, seen)
