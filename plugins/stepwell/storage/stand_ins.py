"""Replacing a file on a mount that can't rename.

A kill during an overwrite leaves neither the old contents nor the new. So the new ones are first written to a hidden
*stand-in* beside the file, whose name says how long it is when whole. Readers take a whole one for the file.
"""

from __future__ import annotations

import errno
import os
import re
import shutil
from collections.abc import Callable
from contextlib import suppress
from typing import BinaryIO, NamedTuple

from stepwell.storage import mounts

_NAME = re.compile(r"\.stepwell-new-(?P<serial>[0-9]{1,18})-(?P<size>[0-9]{1,18})-(?P<name>.+)", re.DOTALL)
_COPY_BYTES = 8 << 20


class _StandIn(NamedTuple):
    serial: int
    size: int
    path: str

    def is_whole(self) -> bool:
        try:
            return os.stat(self.path).st_size == self.size
        except FileNotFoundError:
            return False


def _among(folder: str, names: list[str]) -> dict[str, list[_StandIn]]:
    """By the name that they stand for, the latest first."""
    found: dict[str, list[_StandIn]] = {}
    for each in filter(None, map(_NAME.fullmatch, names)):
        stand_in = _StandIn(int(each["serial"]), int(each["size"]), os.path.join(folder, each[0]))
        found[each["name"]] = sorted([stand_in, *found.get(each["name"], ())], reverse=True)
    return found


def _of(path: str) -> list[_StandIn]:
    if mounts.surely_renames(os.path.dirname(path)):
        return []
    folder, name = os.path.split(os.path.abspath(path))
    try:
        return _among(folder, os.listdir(folder)).get(name, [])
    except (FileNotFoundError, NotADirectoryError):
        return []


def resolved(path: str) -> str:
    """Where the contents of the local file `path` are."""
    return next((each.path for each in _of(path) if each.is_whole()), path)


def as_seen(folder: str, names: list[str]) -> list[str]:
    """`names`, with the files that are stood in for in the place of their stand-ins."""
    whole = (name for name, found in _among(folder, names).items() if any(each.is_whole() for each in found))
    return list({*(name for name in names if not _NAME.fullmatch(name)), *whole})


def remove(path: str) -> None:
    """Removes the stand-ins of `path`, the latest last."""
    for each in reversed(_of(path)):
        with suppress(FileNotFoundError):
            os.remove(each.path)


def put(source: BinaryIO, path: str, allowed: Callable[[], bool]) -> bool:
    """Makes `path` hold all of `source`, if that is `allowed`."""
    folder, name = os.path.split(path)
    earlier = _of(path)
    if not allowed():
        return False
    if os.path.isdir(path):
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), path)
    if not (earlier or os.path.exists(path)):
        _create(source, path)
        return True
    serial, size = earlier[0].serial + 1 if earlier else 1, source.seek(0, os.SEEK_END)
    _create(source, os.path.join(folder, f".stepwell-new-{serial}-{size}-{name}"))
    try:
        with suppress(FileNotFoundError):
            os.remove(path)  # Overwriting would need one more permission.
        _create(source, path)
        remove(path)
    except PermissionError as error:
        reason = "this mount can neither rename nor remove files. Mount it with --allow-delete, or give a URL"
        raise PermissionError(error.errno, reason, path) from error
    return True


def _create(source: BinaryIO, path: str) -> None:
    source.seek(0)
    file = open(path, "xb")  # noqa: SIM115
    try:
        with file:
            shutil.copyfileobj(source, file, _COPY_BYTES)
            file.flush()
            os.fsync(file.fileno())  # This is what completes the upload, and reports its failure.
    except BaseException:
        with suppress(OSError):
            os.remove(path)
        raise
