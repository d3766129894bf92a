"""Checkpoint files: writing one, and reading one only after checking that it's whole."""

from __future__ import annotations

import os
import pickle
import warnings
import zipfile
from collections.abc import Callable
from functools import partial
from typing import Any, BinaryIO

import torch

from stepwell import storage
from stepwell.checkpoints import live
from stepwell.checkpoints.format import lightning, mapping, sharded, summary
from stepwell.checkpoints.format.codec import Decoder, Encoder
from stepwell.checkpoints.format.host_memory import HostMemory
from stepwell.checkpoints.format.pickled import unwrap
from stepwell.storage.retries import watched
from stepwell_runtime.api import MisconfigurationException, Runtime

#: The key of our own header in a checkpoint, and the version of the format that this release writes.
HEADER = "stepwell"
FORMAT = 1
#: Where a checkpoint whose "state_dict" has the weights of a validation keeps those that training goes on from.
TRAINED = "trained_state_dict"
#: Where it has the type and the digest of each frozen weight that its "state_dict" goes without.
FROZEN = "frozen_weights"

_ZIP_MAGIC = b"PK\x03\x04"
_PICKLE_MAGIC = b"\x80"
_DOS_FOLDER_BIT = 0x10


class CheckpointError(MisconfigurationException):
    """A file can't be used as a checkpoint: it is damaged, of a newer format, for another model, or none at all."""


def encode(
    checkpoint: dict[str, Any],
    copy: bool,
    runtime: Runtime | None = None,
    quiet: bool = False,
    memory: HostMemory | None = None,
) -> dict[str, Any]:
    """`checkpoint` as it will be stored. With `copy`, training can go on while that is written.

    `quiet` is for a file that the user didn't ask for, and that is always unpickled.
    """
    encoder = Encoder(copy, objects=dict if runtime is None else partial(live.objects_of, runtime), memory=memory)
    encoded: dict[str, Any] = encoder.encode(checkpoint)
    lightning.simplify_hyperparameters(encoded)
    if encoder.pickled and not quiet:
        warnings.warn(
            f"These values aren't plain data, and will be loaded only with weights_only=False: "
            f"{', '.join(encoder.pickled)}. Save tensors, numbers, text, lists and dicts instead, or allow "
            "their classes with torch.serialization.add_safe_globals.",
            stacklevel=1,
        )
    if encoder.left_out and not quiet:
        warnings.warn(f"These values can't be saved, and are left out: {', '.join(encoder.left_out)}.", stacklevel=1)
    return encoded


def write(encoded: dict[str, Any], path: str, allowed: Callable[[], bool] | None = None) -> bool:
    """Whether it was written: `allowed` is asked at the last moment, and may leave everything as it was."""
    replacement = sharded.Replacement(path, by_folder=False)
    try:
        replacement.begin()
        written = storage.write(path, partial(summary.save, encoded), allowed)
    except Exception as error:
        replacement.undo()
        # torch's writer hides a failed write behind an error of its own.
        cause = error.__context__ if isinstance(error, RuntimeError) and error.__context__ else error
        reason = getattr(cause, "strerror", None) or f"{type(cause).__name__}: {cause}"
        message = f"The checkpoint {path} could not be written: {reason}. Earlier checkpoints are untouched."
        number = getattr(cause, "errno", None)
        raise (OSError(message) if number is None else OSError(number, message)) from error
    (replacement.finish if written else replacement.undo)()
    return written


def load_checkpoint(
    path: str | os.PathLike[str] | BinaryIO, map_location: Any = None, weights_only: bool = True
) -> dict[str, Any]:
    """Reads a checkpoint from a path, an fsspec or http(s) URL, or an open file, after checking that it's whole.

    Tensors are loaded to the CPU unless `map_location` says otherwise. No code from the file is run, unless
    `weights_only` is false.
    """
    checkpoint, _ = read(_first_part(path), map_location, weights_only)
    if left_out := unwrap(checkpoint)[1]:
        warnings.warn(f"In {path}, {describe_left_out(left_out)}.", stacklevel=2)
    return checkpoint


def read_for_owner(path: Any, map_location: Any, weights_only: bool) -> dict[str, Any]:
    """As `load_checkpoint`, for a caller that will tie the objects in it to those of a module or a data module."""
    checkpoint, left_out = read(_first_part(path), map_location, weights_only)
    if left_out:
        warnings.warn(f"In {path}, {describe_left_out(left_out)}.", stacklevel=3)
    return checkpoint


def _first_part(path: Any) -> Any:
    is_path = isinstance(path, str | os.PathLike)
    return next(iter(storage.shared_files_in(storage.normalize(path))), path) if is_path else path


def merge_checkpoint(folder: str | os.PathLike[str], path: str | os.PathLike[str]) -> None:
    """Writes the sharded checkpoint in `folder` to `path` as one ordinary file. All of it must fit in memory."""
    write(_read_path(folder, None, weights_only=True, verify=True), storage.normalize(path))


def describe_left_out(left_out: list[str]) -> str:
    return (
        f"{', '.join(left_out)} can't be loaded without running code (if you trust it, pass weights_only=False, or "
        "allow its classes with torch.serialization.add_safe_globals)"
    )


def read(path: Any, map_location: Any = None, weights_only: bool = True) -> tuple[dict[str, Any], list[str]]:
    """The checkpoint, with a `Pickled` for each object, and the places of those that weren't allowed to be loaded."""
    weights_only = weights_only is not False  # None is Lightning's default, and must not run code.
    if hasattr(path, "read") and not isinstance(path, os.PathLike):
        with watched(path) as file:
            stored = _read(file, repr(path), map_location, weights_only, verify=True)
    else:
        stored = _read_path(path, map_location, weights_only, verify=True)
    lightning.restore_hyperparameters(stored)
    if HEADER not in stored:
        lightning.rename_states(stored)
    decoder = Decoder(unpickle=not weights_only)
    return decoder.decode(stored), decoder.left_out


def peek(path: str, weights_only: bool = True) -> dict[str, Any]:
    """The checkpoint without its tensors' values, undecoded and unverified, which is quick even if it's large."""
    return _read_path(path, "meta", weights_only is not False, verify=False)


def skim(path: str, weights_only: bool = True) -> dict[str, Any]:
    """At least the parts of the checkpoint that a search goes by. Only a file without a summary is unpickled."""
    found = summary.parse(storage.tail(path, summary.MOST_BYTES))
    return found if found is not None and found[HEADER].get("format") == FORMAT else peek(path, weights_only)


def _read_path(path: Any, map_location: Any, weights_only: bool, verify: bool) -> dict[str, Any]:
    if not isinstance(path, str | os.PathLike):
        raise MisconfigurationException(f"{path!r} doesn't name a checkpoint. Give a path or a URL.")
    path = storage.normalize(path)
    if sharded.is_sharded(path):
        return _read_folder(path, map_location, weights_only, verify)
    mapped = mapping.loader_for(path) if map_location is None else None
    try:
        return storage.read(path, lambda file: _read(file, path, map_location, weights_only, verify, mapped))
    except FileNotFoundError as error:
        raise FileNotFoundError(f"There is no checkpoint at {path}.") from error
    except IsADirectoryError:
        raise CheckpointError(f"{path} is a folder. Give the path of a checkpoint file in it.") from None


def _read_folder(path: str, map_location: Any, weights_only: bool, verify: bool) -> dict[str, Any]:
    if not sharded.is_whole(path):
        raise CheckpointError(f"{path} isn't whole: its save didn't finish. Use an earlier checkpoint.")
    index = _read_path(storage.join(path, sharded.INDEX), map_location, weights_only, verify)
    listing = index.pop(sharded.KEY, None)
    version = listing.get("format") if isinstance(listing, dict) else None
    if version != sharded.FORMAT:
        raise CheckpointError(
            f"The shards of {path} have format {version}, and this Stepwell reads {sharded.FORMAT}. Upgrade Stepwell."
        )
    device = map_location.get("cpu") if isinstance(map_location, dict) else map_location
    try:
        pieces = sharded.Pieces(path, listing)
        return sharded.filled(index, pieces, "cpu" if callable(device) else device or "cpu") if verify else index
    except sharded.Damage as error:
        raise CheckpointError(f"{path} is damaged: {error}. Use an earlier checkpoint.") from None


def _read(
    file: BinaryIO,
    name: str,
    map_location: Any,
    weights_only: bool,
    verify: bool,
    mapped: Callable[[], Any] | None = None,
) -> dict[str, Any]:
    start = file.read(len(_ZIP_MAGIC))
    if not start.startswith((_ZIP_MAGIC, _PICKLE_MAGIC)):
        found = "it is empty" if not start else "it doesn't begin as a file from torch.save does"
        raise CheckpointError(f"{name} is damaged, or not a checkpoint: {found}.")
    if verify and start == _ZIP_MAGIC:
        _verify(file, name)
    file.seek(0)
    try:
        stored = (mapped and mapped()) or torch.load(
            file, map_location=map_location or "cpu", weights_only=weights_only
        )
    except Exception as error:
        if isinstance(error, pickle.UnpicklingError) and "GLOBAL" in str(error):
            raise CheckpointError(
                f"{name} holds objects that can't be loaded without running code from the file. "
                "If you trust it, pass weights_only=False."
            ) from error
        reason = str(error).partition("\n")[0]
        raise CheckpointError(f"{name} is damaged, or not a checkpoint: {type(error).__name__}: {reason}") from error
    if not isinstance(stored, dict) or "state_dict" not in stored:
        raise CheckpointError(
            f"{name} is a torch file, but not a checkpoint: it has no 'state_dict'. "
            "If it holds bare weights, use module.load_state_dict(torch.load(path))."
        )
    header = stored.get(HEADER, {"format": FORMAT})
    version = header.get("format") if isinstance(header, dict) else None
    if not isinstance(version, int):
        raise CheckpointError(f"{name} is damaged: its header has no format version.")
    if version > FORMAT:
        raise CheckpointError(
            f"{name} has format {version}, which is newer than this Stepwell's format {FORMAT}. Upgrade Stepwell."
        )
    return stored


def _verify(file: BinaryIO, name: str) -> None:
    """torch doesn't look at the checksums that it writes, and would return wrong numbers silently."""
    try:
        with zipfile.ZipFile(file) as archive:
            if archive.comment.startswith(summary.MARK) and summary.parse(archive.comment) is None:
                raise ValueError("the summary at its end isn't whole")
            entries = archive.infolist()
            # torch's reader takes an entry with this bit for a folder, and leaves its tensor unfilled.
            bad = next((each.filename for each in entries if each.external_attr & _DOS_FOLDER_BIT), None)
            # All checksums are zero if the writer had turned them off with set_crc32_options.
            if bad is None and any(each.CRC for each in entries):
                bad = archive.testzip()
    except Exception as error:
        raise CheckpointError(f"{name} is damaged or cut short: {error}. Use an earlier checkpoint.") from error
    if bad is not None:
        raise CheckpointError(f"{name} is damaged: the checksum of {bad} is wrong. Use an earlier checkpoint.")
