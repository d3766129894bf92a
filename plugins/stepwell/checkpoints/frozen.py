"""Checkpoints without the frozen weights, which hold a digest of each in its place."""

from __future__ import annotations

import ctypes
import hashlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from stepwell.checkpoints.events import CheckpointEvent
from stepwell.checkpoints.format import sharded
from stepwell.checkpoints.format.files import FROZEN, CheckpointError
from stepwell.checkpoints.names import uncompiled
from stepwell.orders import Slot
from stepwell_runtime.api import Event, Runtime

_ROW_BYTES, _ROWS_AT_ONCE = 16384, 1024


class SaveTrainedOnly:
    """Leaves out of checkpoint files each parameter that is frozen, and is still as the script made it.

    Loading takes those from the module, and refuses a module in which they have other values.
    """

    def __init__(self) -> None:
        self._module: nn.Module | None = None
        #: Of the parameters that were frozen when this module's first run began, before a checkpoint was loaded.
        self._digests: dict[str, tuple[torch.dtype, str]] = {}

    def attach(self, runtime: Runtime) -> None:
        runtime.machine("checkpoint", CheckpointEvent)
        runtime.on("place.completed", self._note, order=Slot.BEFORE_PLACE, durable=True)
        runtime.on("checkpoint.processed", self._leave_out, order=Slot.AGREE, durable=True)

    def _note(self, event: Event) -> None:
        if event.module is not self._module:
            self._digests, self._module = _digests(event.module, event.module.state_dict()), event.module

    def _leave_out(self, event: CheckpointEvent) -> None:
        # A point in memory stays whole, so that a rewind can undo the training of a layer that was unfrozen since.
        if event.path is None or event.module is not self._module:
            return
        weights = event.checkpoint["state_dict"]
        # Frozen isn't enough: a layer may have been trained earlier, or be a teacher that follows its student.
        same = _digests(event.module, weights).items() & self._digests.items()
        event.checkpoint[FROZEN] = left_out = {**event.checkpoint.get(FROZEN, {}), **dict(sorted(same))}
        for key in [key for key in weights if uncompiled(key) in left_out]:
            del weights[key]


def left_out_weights(own: Mapping[str, Any], checkpoint: Mapping[str, Any], path: str) -> dict[str, Tensor]:
    """Those of a module's weights `own` that `checkpoint` has only a digest of. Raises if any doesn't match."""
    digests = checkpoint.get(FROZEN, {})
    keys = {uncompiled(key): key for key in own} if digests else {}
    for name, (dtype, expected) in digests.items():
        if not _is_dense(tensor := own.get(keys.get(name, ""))) or digest(tensor, dtype) != expected:
            raise CheckpointError(
                f"{path} holds only the weights that were trained, and this module's {name} isn't the frozen one that "
                "they were trained with. Load it into a newly built module, with the same base weights and precision."
            )
    return {keys[name]: own[keys[name]] for name in digests}


def _digests(module: nn.Module, weights: Mapping[str, Any]) -> dict[str, tuple[torch.dtype, str]]:
    frozen = (name for name, each in module.named_parameters(remove_duplicate=False) if not each.requires_grad)
    found = {name: weights[name] for name in frozen if _is_dense(weights.get(name))}
    return {uncompiled(name): (each.dtype, digest(each, each.dtype)) for name, each in found.items()}


def _is_dense(value: Any) -> bool:
    if not (type(value) is Tensor or sharded.is_distributed(value)):
        return False
    return value.layout is torch.strided and not (value.is_meta or value.is_quantized)


def digest(weight: Any, dtype: torch.dtype) -> str:
    """SHA-256 of the sums of the rows and columns of the weight's bytes. For a sharded weight it is a collective.

    The device adds them up, exactly, so that a save on the way out of a preemption needn't fetch a whole model.
    """
    whole = weight.full_tensor() if sharded.is_distributed(weight) else weight
    values = whole.detach().to(dtype).contiguous().flatten()
    data = (values.clone() if values.storage_offset() else values).view(torch.uint8)
    end = len(data) - len(data) % _ROW_BYTES
    blocks = data[:end].view(-1, _ROW_BYTES).view(torch.int32).split(_ROWS_AT_ONCE) if end else ()
    sums = [block.sum(dimension).view(torch.uint8) for block in blocks for dimension in (0, 1)]
    summary = torch.cat([*sums, data[end:]]).cpu()
    shape = repr(tuple(weight.shape)).encode()
    return hashlib.sha256(shape + ctypes.string_at(summary.data_ptr(), len(summary))).hexdigest()[:32]
