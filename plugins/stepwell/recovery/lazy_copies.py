"""Copies of large buffers that take no time and no memory until somebody writes, by torch's copy-on-write.

torch gives a tensor memory of its own before it hands out a pointer that can be written through. So this also sees
what `_version` misses, such as BatchNorm's kernels and writes through `.data`.
"""

from __future__ import annotations

import inspect
import weakref
from contextlib import suppress
from functools import cached_property

import torch
from torch import Tensor, nn

from stepwell_runtime.api import add_note

#: Copying less takes under a millisecond.
LARGE_BYTES = 8 << 20
_RESIZING = frozenset({"resize_", "resize_as_"})


class LazyCopies:
    """Copies the buffers of `module`. One that has been written to is copied at once from then on.

    That first write moves it to another address, and it must not move on every step.
    """

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._shared: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def copy(self, buffer: Tensor) -> Tensor:
        if _is_large(buffer) and (torch._C._is_cow_tensor(buffer) or self._may_share(buffer)):  # type: ignore[attr-defined]
            try:
                copy = torch._lazy_clone(buffer.detach())
            except RuntimeError:
                pass  # Its memory isn't torch's own.
            else:
                self._shared.add(buffer.untyped_storage())
                return copy
        return buffer.detach().clone()

    def release(self) -> None:
        """Makes the buffers ordinary tensors again, which costs nothing once their copies are gone."""
        for storage in self._shared:
            with suppress(RuntimeError):  # It was ruined by a resize, which its next use will say.
                storage.data_ptr()
        self._shared.clear()

    def _may_share(self, buffer: Tensor) -> bool:
        if not hasattr(torch._C, "_storage_Use_Count"):  # torch 2.6 has it only when built for CUDA.
            return False
        storage = buffer.untyped_storage()
        # A write through a NumPy array or a DLPack capsule would go unseen. Each holds the tensor or its storage.
        holders = buffer._use_count(), torch._C._storage_Use_Count(storage._cdata)  # type: ignore[attr-defined]
        # One that can't be resized, such as one from `torch.load`, may have no allocator to make the copy with.
        return storage not in self._shared and holders == (1, 2) and storage.resizable() and not self._resizes

    @cached_property
    def _resizes(self) -> bool:
        """Whether a layer may grow a buffer in place. In torch 2.13 that ruins one whose memory is shared."""
        classes = {base for layer in self._module.modules() for base in type(layer).__mro__}
        methods = (inspect.unwrap(each) for cls in classes for each in vars(cls).values() if inspect.isfunction(each))
        return any(_RESIZING.intersection(each.__code__.co_names) for each in methods if inspect.isfunction(each))


def explain(error: BaseException | None) -> None:
    """Adds the way out to torch's error for a buffer that was grown by code outside the module's classes."""
    if isinstance(error, RuntimeError) and "COW.cpp" in str(error):
        add_note(
            error,
            f"A buffer of {LARGE_BYTES >> 20} MB or more shares its memory with its restore point, and this torch "
            "can't grow such a tensor in place. Assign a new tensor to the buffer, or call resize_ in a method of "
            "the module.",
        )


def is_unchanged(buffer: Tensor, copy: Tensor) -> bool:
    """Whether `copy` is a lazy one of `buffer`, and neither has been written to."""
    return _is_large(buffer) and _is_large(copy) and _place(buffer) == _place(copy)


def _place(tensor: Tensor) -> tuple[object, ...]:
    address = torch._C._data_address(tensor)  # type: ignore[attr-defined]  # `data_ptr` would count as a write.
    return address, tensor.storage_offset(), tensor.shape, tensor.dtype


def _is_large(tensor: Tensor) -> bool:
    # Not on a GPU: a CUDA graph keeps the addresses of its tensors, and nothing shows that one was captured.
    plain = type(tensor) is Tensor and tensor.is_cpu and tensor.layout is torch.strided
    return plain and tensor.nbytes >= LARGE_BYTES and tensor.is_contiguous() and not tensor.is_quantized
