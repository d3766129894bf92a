"""Taking the fingerprint of a batch, from what is on the host."""

from __future__ import annotations

import ctypes
from array import array
from itertools import islice
from typing import Any
from zlib import crc32

from torch import Tensor
from torch.utils._pytree import tree_iter

from stepwell.history.format import GENERATORS, Batch
from stepwell_runtime.api import BatchEvent, Runtime

#: A generator's position and first words are at the front of its state, and change with every draw.
_FIRST_BYTES = 256
_FIRST_LEAVES = 4


class Fingerprints:
    """Call `begin` at `train_batch.ready` before the batch is moved, and `end` at `processed` before the end hooks."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._begun: tuple[int, int, int, int] | None = None
        self._states: list[Any] = [None] * len(GENERATORS)
        self._checksums = [0] * len(GENERATORS)

    def begin(self, event: BatchEvent) -> None:
        runtime = self._runtime
        self._begun = runtime.global_step, runtime.current_epoch, event.batch_idx, _of_samples(event) & 0xFFFF

    def end(self, event: BatchEvent) -> tuple[Batch, Tensor | None] | None:
        """The fingerprint, and the loss if that is on a device. `None` for a batch that an earlier process began."""
        begun, self._begun = self._begun, None
        if begun is None:
            return None
        step, epoch, batch_idx, samples = begun
        loss = outputs.get("loss") if isinstance(outputs := event.outputs, dict) else outputs
        if not isinstance(loss, Tensor) or loss.numel() != 1 or loss.is_complex() or loss.is_meta:
            loss = None
        value = loss.item() if loss is not None and loss.is_cpu else None
        batch = Batch(step, epoch, batch_idx, self._runtime.global_step - step, value, samples, self.generators())
        return batch, None if loss is None or loss.is_cpu else loss.detach()

    def generators(self) -> tuple[int, ...]:
        states, known = self._runtime.generators.read(), self._states
        for at, name in enumerate(GENERATORS):
            if (state := states.get(name)) is not known[at]:  # One that hasn't moved is often the same object.
                known[at], self._checksums[at] = state, _of_state(state) & 0xFFFF
        return tuple(self._checksums)


def _of_state(state: Any) -> int:
    if isinstance(state, Tensor):
        return _of_tensor(state)
    if isinstance(state, dict | tuple):
        return crc32(array("q", map(_of_state, state.values() if isinstance(state, dict) else state)))
    return crc32(state if isinstance(state, bytes) else repr(state).encode())


def _of_tensor(tensor: Tensor) -> int:
    return crc32((ctypes.c_char * min(tensor.nbytes, _FIRST_BYTES)).from_address(tensor.data_ptr()))


def _of_samples(event: BatchEvent) -> int:
    if (indices := event.sample_indices) is not None:
        try:
            return crc32(array("q", indices))
        except (TypeError, OverflowError):  # Several loaders, or keys that aren't numbers.
            return _of_leaves(indices, None)
    return _of_leaves(event.batch, _FIRST_LEAVES)


def _of_leaves(tree: Any, most: int | None) -> int:
    """A stream has no indices, so its first values stand for them."""
    flat = type(tree) in (list, tuple) and set(map(type, tree)) == {Tensor}
    checksum = 0
    for leaf in islice(tree if flat else tree_iter(dict(tree) if hasattr(tree, "keys") else tree), most):
        if type(leaf) is Tensor:
            if leaf.is_cpu and not (leaf.is_sparse or leaf.is_nested) and _is_dense(leaf):
                checksum = crc32(_of_tensor(leaf).to_bytes(4, "little"), checksum)
        elif isinstance(leaf, str | int | float):
            checksum = crc32(ascii(leaf)[:_FIRST_BYTES].encode(), checksum)
    return checksum


def _is_dense(tensor: Tensor) -> bool:
    """Whether its first bytes are its own values."""
    try:
        return tensor.is_contiguous() and tensor.data_ptr() != 0
    except RuntimeError:  # Such as a compressed layout.
        return False
