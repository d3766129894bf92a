"""A sharded checkpoint: a folder with the tensors that Distributed Checkpoint wrote, and an index that is written last.

The index is an ordinary checkpoint, in which a name stands for each sharded tensor. It also lists where each piece of
those lies, with a checksum, so that reading needs no other process, nor Distributed Checkpoint's pickled metadata.
"""

from __future__ import annotations

import copy
import io
import os
import re
import secrets
import sys
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any, BinaryIO

import torch
from torch import Tensor

from stepwell import storage

INDEX = "index.pt"
#: The key of the list of pieces in the index, and the version of its format that this release writes.
KEY = "shards"
FORMAT = 1
#: `{STAND_IN: name}` takes the place of a sharded tensor in the index.
STAND_IN = "__sharded__"

#: Each save has a folder of its own for its pieces, so the save that it replaces is whole until the index is.
_PIECES = re.compile(r"shards-[0-9a-f]+")


class Damage(Exception):
    """A piece isn't what the index says."""


def pieces_name(save_id: str) -> str:
    return f"shards-{save_id}"


def is_whole(path: str) -> bool:
    return not storage.is_web(path) and storage.exists(storage.join(path, INDEX))


def is_sharded(path: str) -> bool:
    """Whether `path` is the folder of a sharded checkpoint, even a half-written one."""
    return is_whole(path) or (not storage.is_web(path) and bool(_pieces_in(path)))


def checkpoints_in(folder: str) -> list[str]:
    """The files in `folder`, and the whole sharded checkpoints."""
    return sorted([*storage.files_in(folder), *filter(_is_a_checkpoint, storage.folders_in(folder))])


def _is_a_checkpoint(folder: str) -> bool:
    try:
        return is_whole(folder)
    except PermissionError:
        if folder.endswith(".ckpt"):
            raise
        return False  # Somebody else's, such as lost+found.


def remove(path: str) -> None:
    """Removes a checkpoint of either kind. The index goes first, so that what a kill leaves isn't taken for whole."""
    if not is_sharded(path):
        storage.remove(path)
        return
    storage.remove(storage.join(path, INDEX))
    remove_pieces(path)
    storage.clear_abandoned(path)
    storage.remove_folder(path, with_contents=False)


def remove_pieces(path: str, keep: str | None = None) -> None:
    for folder in _pieces_in(path):
        if storage.split(folder)[1] != keep:
            storage.remove_folder(folder, with_contents=True)


def discard(path: str, name: str) -> None:
    """Removes the pieces of a save that failed, and its folder if there is nothing else."""
    storage.remove_folder(storage.join(path, name), with_contents=True)
    storage.remove_folder(path, with_contents=False)


class Replacement:
    """No rename puts a folder in a file's place, or the reverse. So the old save waits under another name."""

    def __init__(self, path: str, by_folder: bool) -> None:
        self._path = path
        self._by_folder = by_folder
        self._aside: str | None = None
        self.done = False

    def begin(self) -> None:
        path = self._path
        if storage.is_local(path) and (os.path.isfile(path) if self._by_folder else is_sharded(path)):
            stem, extension = os.path.splitext(path)
            storage.move(path, aside := f"{stem}.replaced-{secrets.token_hex(4)}{extension}")
            self._aside = aside

    def finish(self) -> None:
        self.done = True
        if self._aside is not None:
            remove(self._aside)

    def undo(self) -> None:
        if self._aside is not None:
            with suppress(OSError):
                storage.move(self._aside, self._path)


def _pieces_in(path: str) -> list[str]:
    return [each for each in storage.folders_in(path) if _PIECES.fullmatch(storage.split(each)[1])]


class Pieces:
    """Reads tensors, or parts of them, from the folder at `path`. Each piece is checked as it's read."""

    def __init__(self, path: str, listing: dict[str, Any]) -> None:
        self._folder = storage.join(path, listing["folder"])
        self._tensors: dict[str, Any] = listing["tensors"]

    def shape(self, name: str) -> torch.Size:
        return torch.Size(self._tensors[name]["shape"])

    def read(self, name: str, rows: slice | None = None, check_all: bool = False) -> Tensor:
        """The tensor `name`, or only those of its `rows`. With `check_all`, the other rows' pieces are checked too."""
        entry = self._tensors[name]
        corner = [0] * len(entry["shape"])
        shape = list(entry["shape"])
        if rows is not None:
            corner[0], shape[0] = rows.start, rows.stop - rows.start
        result = torch.empty(shape, dtype=entry["dtype"], device="cpu")
        for piece in entry["pieces"]:
            low = list(map(max, corner, piece["corner"]))
            high = list(map(min, _end(corner, shape), _end(piece["corner"], piece["shape"])))
            if rows is None or all(first < last for first, last in zip(low, high, strict=True)):
                result[_box(low, high, corner)] = self._load(piece)[_box(low, high, piece["corner"])]
            elif check_all:
                self._bytes(piece)
        return result

    def _load(self, piece: dict[str, Any]) -> Tensor:
        loaded: Tensor = torch.load(io.BytesIO(self._bytes(piece)), map_location="cpu", weights_only=True)
        return loaded

    def _bytes(self, piece: dict[str, Any]) -> bytes:
        def read(file: BinaryIO) -> bytes:
            file.seek(piece["start"])
            return file.read(piece["length"])

        try:
            data = storage.read(storage.join(self._folder, piece["file"]), read)
        except FileNotFoundError:
            raise Damage(f"its file {piece['file']} is missing") from None
        if zlib.crc32(data) != piece["checksum"]:
            raise Damage(f"a checksum in {piece['file']} is wrong")
        return data


_reader: ContextVar[Callable[[Pieces, str], Tensor]] = ContextVar("reader", default=Pieces.read)


@contextmanager
def read_by(reader: Callable[[Pieces, str], Tensor]) -> Iterator[None]:
    """Inside, `reader` makes the sharded tensors of any checkpoint that is loaded. Otherwise they are read whole."""
    token = _reader.set(reader)
    try:
        yield
    finally:
        _reader.reset(token)


def filled(index: dict[str, Any], pieces: Pieces, device: torch.device | str = "cpu") -> dict[str, Any]:
    """`index`, with tensors in the place of their names."""
    tensors: dict[str, Tensor] = {}

    def tensor_for(stand_in: dict[str, str], _: str) -> Tensor:
        if (name := stand_in[STAND_IN]) not in tensors:
            found = _reader.get()(pieces, name)
            tensors[name] = found if is_distributed(found) else found.to(device)
        return tensors[name]

    result: dict[str, Any] = replaced(index, lambda each: type(each) is dict and STAND_IN in each, tensor_for)
    return result


def replaced(value: Any, matches: Callable[[Any], bool], change: Callable[[Any, str], Any], where: str = "") -> Any:
    """`value` with `change(item, its place)` for each item that `matches`. The containers around those are copies."""
    if matches(value):
        return change(value, where.removeprefix("/"))
    if not isinstance(value, dict) and type(value) not in (list, tuple):
        return value
    items = value.items() if isinstance(value, dict) else enumerate(value)
    nested = ((key, each) for key, each in items if not isinstance(each, int | float | str))
    changes = {
        key: new for key, each in nested if (new := replaced(each, matches, change, f"{where}/{key}")) is not each
    }
    if not changes:
        return value
    if not isinstance(value, dict):
        return type(value)(changes.get(at, each) for at, each in enumerate(value))
    result = copy.copy(value)
    result.update(changes)
    return result


def like(saved: Any, live: Any) -> Any:
    """`saved`, spread over the ranks as the tensor `live` of its shape is, or whole if that is."""
    if not (isinstance(saved, Tensor) and (is_distributed(saved) or is_distributed(live))):
        return saved
    if not isinstance(live, Tensor) or saved.shape != live.shape:
        return saved
    from torch.distributed.tensor import DTensor, Replicate

    if isinstance(saved, DTensor):
        if isinstance(live, DTensor) and (saved.device_mesh, saved.placements) == (live.device_mesh, live.placements):
            return saved
        saved = saved.full_tensor()
    if not isinstance(live, DTensor):
        return saved
    mesh = live.device_mesh
    return DTensor.from_local(saved, mesh, [Replicate()] * mesh.ndim).redistribute(mesh, live.placements)


def is_distributed(value: Any) -> bool:
    library = sys.modules.get("torch.distributed.tensor")  # Slow to import, and without it there are none.
    return library is not None and isinstance(value, library.DTensor)


def _end(corner: Sequence[int], shape: Sequence[int]) -> list[int]:
    return [start + size for start, size in zip(corner, shape, strict=True)]


def _box(low: Sequence[int], high: Sequence[int], origin: Sequence[int]) -> tuple[slice, ...]:
    return tuple(slice(first - at, last - at) for first, last, at in zip(low, high, origin, strict=True))
