"""The host memory that a checkpoint's tensors are written from."""

from __future__ import annotations

import ctypes
import mmap
import os
import sys
import tempfile
from collections import defaultdict
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

_LARGE_BYTES = 256 << 10
#: Linux's number, which conda's builds of Python don't name.
_MADV_FREE = 8


class HostMemory:
    """Copies tensors to the host, into the memory of the previous save where there is some.

    Training waits for the copy, and most of the time of one into new memory is page faults.
    """

    def __init__(self) -> None:
        self._in_use: list[mmap.mmap] = []
        self._spare: dict[int, list[mmap.mmap]] = {}

    def copy(self, tensor: Tensor) -> Tensor:
        size = tensor.nbytes
        if sys.platform != "linux" or size < _LARGE_BYTES or not tensor.is_contiguous() or tensor.is_quantized:
            return tensor.to("cpu", copy=True)
        if spare := self._spare.get(size):
            block = spare.pop()
        else:
            self._spare = {}  # The state has changed, and there must never be memory for two copies.
            block = _allocate(size, on_disk_too=tensor.device.type != "cpu")
        self._in_use.append(block)
        return torch.frombuffer(block, dtype=tensor.dtype).view(tensor.shape).copy_(tensor)

    def recycle(self) -> None:
        """For when the copies so far have been written, and nobody reads them any more."""
        blocks, self._in_use, spare = self._in_use, [], defaultdict(list)
        for block in blocks:
            # The kernel may take these pages back if memory runs short. Where it can't, they are given up now.
            with suppress(OSError):
                block.madvise(_MADV_FREE)
                spare[len(block)].append(block)
        self._spare = spare

    def release(self) -> None:
        self._in_use, self._spare = [], {}

    def __reduce__(self) -> tuple[Any, ...]:
        return HostMemory, ()


def _allocate(size: int, on_disk_too: bool) -> mmap.mmap:
    try:
        block = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    except OSError:
        if not on_disk_too:  # A tensor that is on the host can be written without a copy.
            raise
        with tempfile.TemporaryFile() as file:
            os.posix_fallocate(file.fileno(), 0, size)
            block = mmap.mmap(file.fileno(), size)
    with suppress(OSError):  # A kernel may be built without huge pages.
        block.madvise(mmap.MADV_HUGEPAGE)  # Copying 64 MB takes 7 ms of CPU time with this, and 40 ms without.
    return block


def is_copy_on_write(tensor: Tensor) -> bool:
    plain = type(tensor) is Tensor and tensor.is_cpu and tensor.layout is torch.strided
    return plain and torch._C._is_cow_tensor(tensor) and tensor.is_contiguous() and tensor.numel() > 0  # type: ignore[attr-defined]


def address_of(tensor: Tensor) -> int:
    """As `data_ptr`, which would make torch copy a tensor that is copy-on-write."""
    if not is_copy_on_write(tensor):
        return tensor.data_ptr()
    return int(torch._C._data_address(tensor) + tensor.storage_offset() * tensor.element_size())  # type: ignore[attr-defined]


def for_reading(tensor: Tensor) -> Tensor:
    """The values of a tensor that is copy-on-write, as one that `torch.save` can read without copying them."""
    memory: Any = (ctypes.c_char * tensor.nbytes).from_address(address_of(tensor))
    memory.owner = torch._lazy_clone(tensor)  # Keeps the memory as it is, even if `tensor` is written to.
    return torch.frombuffer(memory, dtype=tensor.dtype).view(tensor.shape)
