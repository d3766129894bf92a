"""Telling a bucket that is mounted as a folder from a disk.

Such a mount uploads a file when it's closed, and as a whole. Some, such as Mountpoint for S3, also have no rename.
"""

from __future__ import annotations

import errno
import os
import re
import secrets
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

from stepwell.storage.paths import is_local

TABLE = "/proc/self/mounts"
#: What mounts answer to a call that they don't have.
REFUSALS = (errno.ENOSYS, errno.EOPNOTSUPP, errno.EPERM, errno.EXDEV)

#: Programs that mount buckets, by the names that they have in the table, and whether they rename files.
_RENAMES = {
    "mountpoint-s3": False,
    **dict.fromkeys(("gcsfuse", "s3fs", "goofys", "geesefs", "blobfuse", "blobfuse2", "rclone", "ossfs"), True),
}
#: Types behind which there may be anything. Sandboxes and virtual machines pass the host's mounts on as the last two.
_SERVED = ("fuse", "9p", "virtiofs")


class _Mount(NamedTuple):
    point: str
    #: `None` for a program that isn't known.
    renames: bool | None


_tried: dict[str, bool] = {}


def may_be_bucket(folder: str) -> bool:
    """For readers, since it writes nothing to find out."""
    return not is_local(folder) or _mount_of(folder) is not None


def is_bucket(folder: str) -> bool:
    """Whether files in `folder` have to be written whole, and not appended to. That is so for any URL."""
    if not is_local(folder):
        return True
    mount = _mount_of(folder)
    return mount is not None and (mount.renames is not None or not renames(folder))


def surely_renames(folder: str) -> bool:
    """For readers: whether it's known, without trying, that the files in a local `folder` can be renamed."""
    mount = _mount_of(folder)
    return mount is None or bool(mount.renames or _tried.get(mount.point))


def renames(folder: str) -> bool:
    """Whether the files in a local `folder` can be renamed. A mount of an unknown kind is tried, once."""
    if (mount := _mount_of(folder)) is None:
        return True
    if mount.renames is not None:
        return mount.renames
    if mount.point not in _tried:
        with suppress(OSError):  # Then nothing can be written, which the write itself will say.
            _tried[mount.point] = _try_to_rename(os.path.abspath(folder))
    return _tried.get(mount.point, True)


def _try_to_rename(folder: str) -> bool:
    while not os.path.isdir(folder):
        folder = os.path.dirname(folder)
    path = os.path.join(folder, f".stepwell-{secrets.token_hex(4)}.probe")
    with open(path, "xb") as file:
        file.write(b"\n")  # An empty file is uploaded only some time after it's closed.
    try:
        os.rename(path, f"{path}d")
        path += "d"
    except OSError as error:
        if error.errno not in REFUSALS:
            raise
        return False
    finally:
        with suppress(OSError):
            os.remove(path)
    return True


def _mount_of(folder: str) -> _Mount | None:
    return _served_mount_of(os.path.abspath(folder))


@lru_cache(maxsize=256)
def _served_mount_of(folder: str) -> _Mount | None:
    inside, found = os.path.join(os.path.realpath(folder), ""), ("", "", "")
    with suppress(OSError), open(TABLE, "rb") as table:
        for line in table:
            source, point, kind = map(_unescaped, line.split(b" ")[:3])
            # A later mount hides an earlier one at the same place.
            if inside.startswith(os.path.join(point, "")) and len(point) >= len(found[0]):
                found = point, kind, source
    point, kind, source = found
    kind, _, program = kind.partition(".")
    return _Mount(point, _RENAMES.get(program, _RENAMES.get(source))) if kind in _SERVED else None


def _unescaped(field: bytes) -> str:
    return os.fsdecode(re.sub(rb"\\([0-3][0-7]{2})", lambda found: bytes([int(found[1], 8)]), field))
