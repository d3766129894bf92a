"""A worker's place in its stream, as bytes that cost nothing to keep and run no code when they are loaded."""

from __future__ import annotations

import hashlib
import sys
from typing import Any, NamedTuple, TypedDict

import msgpack
import torch

_TUPLE, _INTEGER, _ARRAY, _SCALAR, _TENSOR, _BLOB, _BLOB_KEY = range(7)


class Blob:
    """A large part of a state that seldom changes. Copies of the state share it, and a worker sends it only once."""

    def __init__(self, data: bytes) -> None:
        self.data, self.key = data, hashlib.sha256(data).hexdigest()[:16]

    def __deepcopy__(self, memo: Any) -> Blob:
        return self


class Bookmark(NamedTuple):
    """Leads back to a worker's last batch. Checkpoints store it as a plain tuple."""

    #: The stream's state and the generators before the batch, packed, and the blobs that those refer to.
    state: bytes
    blobs: dict[str, bytes]
    #: The loader's batch size, the batch's digest, and a checksum of the generators after it.
    size: int
    digest: int
    generators: int
    #: Why the state won't lead back, if that is known.
    obstacle: str | None


class Place(TypedDict):
    """Each worker's last bookmark, and the worker that gave the last batch. It is never edited."""

    bookmarks: list[tuple[Any, ...] | None]
    worker: int


class Delivery(NamedTuple):
    """What a worker sends. Its bookmark has empty bytes for the blobs that the one before had too."""

    batch: Any
    worker: int
    bookmark: tuple[Any, ...] | None
    #: Without a bookmark there is no batch, and this says whether the worker has found its place.
    arrived: bool = True


def pack(value: Any, blobs: dict[str, bytes] | None = None) -> bytes:
    """Raises a `TypeError` for what wouldn't come back as it is. With `blobs`, each `Blob` goes there instead."""

    def extension(each: Any) -> msgpack.ExtType:
        kind, numpy = type(each), sys.modules["numpy"]
        if kind is Blob and blobs is not None:
            blobs[each.key] = each.data
            return msgpack.ExtType(_BLOB_KEY, each.key.encode())
        if kind is Blob:
            return msgpack.ExtType(_BLOB, each.data)
        if kind is tuple:
            return msgpack.ExtType(_TUPLE, pack(list(each), blobs))
        if kind is int:  # One of more than 64 bits, as in NumPy's generators.
            return msgpack.ExtType(_INTEGER, hex(each).encode())
        code = _TENSOR if kind is torch.Tensor else _ARRAY if kind is numpy.ndarray else _SCALAR
        if code == _TENSOR and not each.requires_grad:
            each = each.numpy()
        if (isinstance(each, numpy.generic) or type(each) is numpy.ndarray) and each.dtype.kind in "biufc":
            return msgpack.ExtType(code, pack([each.dtype.str, list(each.shape), each.tobytes()]))
        raise TypeError(f"A {kind.__name__} isn't plain data.")

    return bytes(msgpack.packb(value, default=extension, strict_types=True))


def unpack(data: bytes, blobs: dict[str, bytes] | None = None) -> Any:
    def extension(code: int, inner: bytes) -> Any:
        if code in (_BLOB, _BLOB_KEY):
            return Blob(inner if code == _BLOB else (blobs or {})[inner.decode()])
        if code == _TUPLE:
            return tuple(unpack(inner, blobs))
        if code == _INTEGER:
            return int(inner, 16)
        dtype, shape, values = unpack(inner)
        array = sys.modules["numpy"].frombuffer(values, dtype).reshape(shape).copy()
        return torch.from_numpy(array) if code == _TENSOR else array if code == _ARRAY else array[()]

    return msgpack.unpackb(data, ext_hook=extension, strict_map_key=False)
