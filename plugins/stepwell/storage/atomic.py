"""Writing a file so that it is either whole or not there."""

from __future__ import annotations

import os
import re
import secrets
import shutil
import socket
import tempfile
import time
import weakref
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO

from stepwell.storage import mounts, stand_ins
from stepwell.storage.files import files_in, folders_in, reading, remove, remove_folder
from stepwell.storage.paths import is_local, locate

_TEMPORARY = re.compile(r"\.stepwell-(?P<host>[0-9a-f]{8})-(?P<pid>\d{1,9})-[0-9a-f]+\.tmp")
#: A temporary file of another machine is taken for abandoned once it hasn't changed for this long.
_ABANDONED_SECONDS = 24 * 3600
#: Stores in which an upload appears whole or not at all, and a rename would be a copy.
_OBJECT_STORES = {"s3", "s3a", "gs", "gcs", "az", "abfs", "abfss", "oss", "memory"}

_being_written: set[str] = set()


def write(path: str, fill: Callable[[BinaryIO], object], allowed: Callable[[], bool] | None = None) -> bool:
    """Makes `path` hold what `fill` writes. If anything fails, or the process dies, what was there stays.

    It also stays, and the result is false, if `allowed` says no. That is asked when only the last step is left.
    On a mount that can't rename, a kill can leave the beginning of a file whose name was new.
    """
    allowed = allowed or (lambda: True)
    if is_local(path):
        path = os.path.realpath(path)
        writer = _write_locally if mounts.renames(os.path.dirname(path)) else _write_without_renaming
        return writer(path, fill, allowed)
    system, inner = locate(path)
    # An fsspec file that is closed by an exception still commits what it has, so the upload is of a finished file.
    with tempfile.TemporaryDirectory() as staging:
        staged = os.path.join(staging, "upload")
        with open(staged, "wb") as file:
            fill(file)
        if path.partition("://")[0] in _OBJECT_STORES:
            if written := allowed():
                system.put_file(staged, inner)
            return written
        folder = inner.rpartition("/")[0]
        system.makedirs(folder, exist_ok=True)
        beside = f"{folder}/{_temporary_name()}"
        try:
            system.put_file(staged, beside)
            if written := allowed():
                system.mv(beside, inner)
            else:
                system.rm_file(beside)
        except BaseException:
            with suppress(Exception):
                system.rm_file(beside)
            raise
        return written


def write_bytes(path: str, data: bytes) -> None:
    write(path, lambda file: file.write(data))


def copy(path: str, target: str) -> None:
    with reading(path) as source:
        write(target, lambda file: shutil.copyfileobj(source, file))


@contextmanager
def creating(path: str) -> Iterator[BinaryIO]:
    """A new file that is written in place, from start to end. For those that count only once an index names them."""
    if is_local(path):
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(path, "xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        return
    system, inner = locate(path)
    if path.partition("://")[0] not in _OBJECT_STORES:
        system.makedirs(inner.rpartition("/")[0], exist_ok=True)
    with system.open(inner, "wb") as file:
        yield file


def move(path: str, target: str) -> None:
    """Renames a local file or folder to a name that is free. Few mounts of buckets can do that for a folder."""
    try:
        os.rename(path, target)
    except OSError:
        if not (mounts.is_bucket(os.path.dirname(path)) and os.path.exists(path)):
            raise
        _copy_all(path, target)
        if os.path.isdir(path):
            remove_folder(path, with_contents=True)
        else:
            remove(path)


def _copy_all(path: str, target: str) -> None:
    if not os.path.isdir(path):
        copy(path, target)
        return
    for each in (*folders_in(path), *files_in(path)):  # So an index comes after the pieces that it lists.
        _copy_all(each, os.path.join(target, os.path.basename(each)))


def duplicate(path: str, target: str) -> None:
    """Gives the file at `path` a second name, which must be free."""
    if not is_local(path):
        system, inner = locate(path)
        system.cp_file(inner, locate(target)[1])
        return
    try:
        os.link(path, target)
    except FileExistsError:
        raise
    except OSError:
        copy(path, target)


class Spare:
    """A second, temporary name for a local file, which lasts as long as this object. A kill leaves it to be cleared."""

    def __init__(self, path: str) -> None:
        name = _temporary_name()
        self._path, self._spare = path, os.path.join(os.path.dirname(path), name)
        _being_written.add(name)
        weakref.finalize(self, _drop_spare, self._spare)
        duplicate(path, self._spare)

    def put_back(self) -> None:
        """Makes the path hold that file again."""
        if not os.path.exists(self._spare):
            return
        if mounts.is_bucket(os.path.dirname(self._path)):
            copy(self._spare, self._path)
        else:
            another = Spare(self._spare)
            os.replace(another._spare, self._path)


def _drop_spare(path: str) -> None:
    _being_written.discard(os.path.basename(path))
    with suppress(OSError):
        os.remove(path)


def clear_abandoned(folder: str) -> None:
    """Removes the temporary files that killed writers have left in a local `folder`."""
    for path in files_in(folder) if is_local(folder) else ():
        if not path.endswith(".tmp"):
            continue
        found = _TEMPORARY.fullmatch(os.path.basename(path))
        with suppress(OSError):
            if found and found[0] not in _being_written and _is_abandoned(path, found["host"], int(found["pid"])):
                os.remove(path)


def _is_abandoned(path: str, host: str, pid: int) -> bool:
    if host == _host() and os.name == "posix":
        if pid == os.getpid():  # A restarted container hands out the same ids again.
            return True
        try:
            os.kill(pid, 0)
        except ProcessLookupError:
            return True
    return time.time() - os.path.getmtime(path) > _ABANDONED_SECONDS


def _host() -> str:
    return f"{zlib.crc32(socket.gethostname().encode()):08x}"


def _temporary_name() -> str:
    return f".stepwell-{_host()}-{os.getpid()}-{secrets.token_hex(4)}.tmp"


def _write_without_renaming(path: str, fill: Callable[[BinaryIO], object], allowed: Callable[[], bool]) -> bool:
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with tempfile.TemporaryFile() as staged:
        fill(staged)
        return stand_ins.put(staged, path, allowed)


def _write_locally(path: str, fill: Callable[[BinaryIO], object], allowed: Callable[[], bool]) -> bool:
    folder, name = os.path.dirname(path), _temporary_name()
    beside = os.path.join(folder, name)
    os.makedirs(folder, exist_ok=True)
    _being_written.add(name)
    try:
        with open(beside, "xb") as file:
            fill(file)
            file.flush()
            os.fsync(file.fileno())
        if not allowed():
            remove(beside)
            return False
        os.replace(beside, path)
    except BaseException:
        with suppress(OSError):
            os.remove(beside)
        raise
    finally:
        _being_written.discard(name)
    # The rename is on disk only once the folder is. Not every system can flush a folder.
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    return True
