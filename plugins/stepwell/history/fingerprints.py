"""Taking the fingerprint of a batch, from what is on the host."""

from __future__ import annotations

import ctypes
from array import array
from itertools import islice
from typing import Any
from zlib import crc32

from torch import Tensor
from torch.utils._pytree import tree_iter

from stepwell.history.format import Batch
from stepwell_runtime.api import Runtime

#: A generator's position and first words are at the front of its state, and change with every draw.
_FIRST_BYTES = 256
_FIRST_LEAVES = 4


class Fingerprints:
    """Call `begin` at `train_batch.ready` before the batch is moved, and `end` at `processed` before the end hooks."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._begun: tuple[int, int, int, int] | None = None
        #: The states of Python's and NumPy's generators, which stay the same objects until they move, and their sums.
        self._python = self._numpy = None
        self._python_sum = self._numpy_sum = 0

    def begin(self) -> None:
        runtime = self._runtime
        fields = runtime.fields
        indices = fields.sample_indices
        samples = _of_samples(indices() if callable(indices) else indices, fields.batch)
        self._begun = runtime.global_step, runtime.current_epoch, fields.batch_idx, samples & 0xFFFF

    def end(self) -> tuple[Batch, Tensor | None] | None:
        """The fingerprint, and the loss if that is on a device. `None` for a batch that an earlier process began."""
        begun, self._begun, runtime = self._begun, None, self._runtime
        if begun is None:
            return None
        step, epoch, batch_idx, samples = begun
        loss = outputs.get("loss") if isinstance(outputs := runtime.fields.outputs, dict) else outputs
        value = unread = None
        if isinstance(loss, Tensor) and loss.numel() == 1 and not loss.is_complex():
            if loss.is_cpu:
                value = loss.item()
            elif not loss.is_meta:
                unread = loss.detach()
        return Batch(step, epoch, batch_idx, runtime.global_step - step, value, samples, self.generators()), unread

    def generators(self) -> tuple[int, ...]:
        """In the order of `format.GENERATORS`."""
        states = self._runtime.generators.read()
        if (state := states["python"]) is not self._python:
            self._python, self._python_sum = state, _of_state(state) & 0xFFFF
        if (state := states.get("numpy")) is not self._numpy:
            self._numpy, self._numpy_sum = state, _of_state(state) & 0xFFFF
        device = _of_state(states["device"]) & 0xFFFF if "device" in states else 0
        return _of_tensor(states["torch"]) & 0xFFFF, self._python_sum, self._numpy_sum, device


def _of_state(state: Any) -> int:
    if isinstance(state, Tensor):
        return _of_tensor(state)
    if isinstance(state, dict | tuple):
        return crc32(array("q", map(_of_state, state.values() if isinstance(state, dict) else state)))
    return crc32(state if isinstance(state, bytes) else repr(state).encode())


def _of_tensor(tensor: Tensor) -> int:
    return crc32((ctypes.c_char * min(tensor.nbytes, _FIRST_BYTES)).from_address(tensor.data_ptr()))


def _of_samples(indices: Any, batch: Any) -> int:
    if indices is not None:
        try:
            return crc32(array("q", indices))
        except (TypeError, OverflowError):  # Several loaders, or keys that aren't numbers.
            return _of_leaves(indices, None)
    return _of_leaves(batch, _FIRST_LEAVES)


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
