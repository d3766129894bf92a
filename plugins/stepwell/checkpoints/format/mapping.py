"""Loading large weights piece by piece from a memory map of their file, so that the host never holds them twice."""

from __future__ import annotations

import ctypes
import mmap
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from stepwell import storage

#: A smaller file is simply read, and so is a smaller tensor.
LARGE_FILE_BYTES, _LARGE_BYTES = 32 << 20, 256 << 10
PIECE_BYTES = 8 << 20
_PLAIN = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device)

_allowed = ContextVar("allowed", default=False)
#: The tensors that lie in a file, each with the `_version` that it has until somebody changes it.
_mapped: Any = WeakIdKeyDictionary()


@contextmanager
def allowed(yes: bool) -> Iterator[None]:
    """For a caller who only copies the weights that are read meanwhile. Kept, they would depend on their file."""
    token = _allowed.set(yes)
    try:
        yield
    finally:
        _allowed.reset(token)


def loader_for(path: str) -> Callable[[], dict[str, Any] | None] | None:
    """What loads the file that is at `path` now, if it should be mapped. That returns `None` if it can't be."""
    # A bucket that fails a read must give an error, and through a map it would end the process.
    if _allowed.get() and sys.platform == "linux" and not storage.may_be_bucket(storage.split(path)[0]):
        with suppress(OSError):
            if storage.size(path) >= LARGE_FILE_BYTES:
                return partial(_load, path, storage.stamp(path))
    return None


def is_mapped(value: Any) -> bool:
    return isinstance(value, Tensor) and value in _mapped and _mapped[value] == value._version


def pieces(tensor: Tensor) -> Iterator[Tensor]:
    """`tensor` itself, or if it's mapped, flat pieces of it. Each leaves memory when the next is asked for."""
    return _pieces(tensor) if is_mapped(tensor) else iter([tensor])


def copy(source: Tensor, target: Tensor) -> None:
    """Copies a mapped tensor into a contiguous one of its size."""
    flat, start = target.view(-1), 0
    for piece in _pieces(source):
        flat[start : start + len(piece)].copy_(piece)
        start += len(piece)


def _pieces(tensor: Tensor) -> Iterator[Tensor]:
    madvise = ctypes.CDLL(None).madvise
    start = -(-tensor.data_ptr() // mmap.PAGESIZE) * mmap.PAGESIZE
    for piece in tensor.view(-1).split(PIECE_BYTES // tensor.element_size()):
        yield piece
        # From the tensor's start, since the kernel also maps the pages around one that is touched.
        length = (piece.data_ptr() + piece.nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE
        if length > 0:
            madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_DONTNEED)


def _load(path: str, stamp: Any) -> dict[str, Any] | None:
    """Only large weights stay in the map. All else, such as an optimizer's state, is taken over by its owner."""
    try:
        stored: dict[str, Any] = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        if storage.stamp(path) != stamp:  # It isn't the file whose checksums were verified.
            return None
        weights = stored["state_dict"]
        copied = {key: each for key, each in weights.items() if not _is_large_weight(key, each)}
        others = {id(each) for each in _tensors_in({**stored, "state_dict": copied})}
        sharing: dict[int, dict[int, Tensor]] = defaultdict(dict)
        for each in _tensors_in(stored):
            sharing[each.untyped_storage().data_ptr() if each.untyped_storage().nbytes() else id(each)][id(each)] = each
        for first, *rest in (each.values() for each in sharing.values()):
            if rest or id(first) in others:
                _move_to_memory([first, *rest])
            else:
                _mapped[first] = first._version
    except Exception:
        return None  # An ordinary load will say what is wrong, if anything is.
    return stored


def _is_large_weight(key: str, value: Any) -> bool:
    plain = type(value) is Tensor and not key.endswith("_extra_state")
    return plain and value.nbytes >= _LARGE_BYTES and value.is_contiguous()


def _move_to_memory(sharing: list[Tensor]) -> None:
    source = torch.empty(0, dtype=torch.uint8, device="cpu").set_(sharing[0].untyped_storage())
    copy(source, own := torch.empty_like(source))
    for each in sharing:
        each.set_(own.untyped_storage(), each.storage_offset(), each.shape, each.stride())


def _tensors_in(value: Any) -> Iterator[Tensor]:
    """Raises for anything in which a tensor could be hidden."""
    if type(value) is Tensor and value.layout is torch.strided and value.is_cpu and not value.is_quantized:
        yield value
    elif isinstance(value, dict | list | tuple | set):
        parts = [*value, *value.values()] if isinstance(value, dict) else list(value)
        for each in (*parts, *getattr(value, "__dict__", {}).values()):
            if not isinstance(each, _PLAIN):
                yield from _tensors_in(each)
    else:
        raise TypeError(type(value))
