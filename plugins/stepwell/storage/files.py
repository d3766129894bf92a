"""Listing, reading and removing files, local or through fsspec."""

from __future__ import annotations

import errno
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from stat import S_ISDIR
from typing import Any, BinaryIO, TypeVar

from stepwell.storage import stand_ins
from stepwell.storage.paths import is_local, is_web, join, locate
from stepwell.storage.retries import retried, watched

_Result = TypeVar("_Result")

#: Ends the name of the file that holds what all ranks share.
SHARED = ".shared.ckpt"

_DOWNLOAD_TIMEOUT_SECONDS = 60
_NO_SUCH_NAME = (errno.ENAMETOOLONG, errno.ELOOP, errno.EINVAL)
#: What the stores of fsspec call the things that change when a file is replaced.
_STAMPED = ("size", "ETag", "etag", "generation", "mtime", "LastModified", "last_modified", "created")


def exists(path: str) -> bool:
    """False only if the store says so. `os.path.exists` and fsspec's own are false for any error."""
    return retried(path, partial(_exists, path))


def _exists(path: str) -> bool:
    try:
        if is_local(path):
            _at_contents(os.stat, path)
        else:
            system, inner = locate(path)
            system.info(inner)
    except OSError as error:
        if isinstance(error, FileNotFoundError | NotADirectoryError) or error.errno in _NO_SUCH_NAME:
            return False
        raise
    return True


def _at_contents(call: Callable[[str], _Result], path: str) -> _Result:
    if (stand_in := stand_ins.resolved(path)) != path:
        with suppress(FileNotFoundError):  # Its writer has just finished.
            return call(stand_in)
    return call(path)


def size(path: str) -> int:
    """0 if there is no such file."""

    def ask() -> int:
        if is_local(path):
            return _at_contents(os.stat, path).st_size
        system, inner = locate(path)
        return int(system.size(inner))

    try:
        return retried(path, ask)
    except FileNotFoundError:
        return 0


def files_in(folder: str) -> list[str]:
    """The full paths of the files in `folder`, sorted. Empty if there is no such folder."""
    return retried(folder, partial(_entries, folder, folders=False))


def folders_in(folder: str) -> list[str]:
    return retried(folder, partial(_entries, folder, folders=True))


def stamp(path: str) -> Any:
    """A value that changes when the file at `path` is replaced. `None` for a folder."""
    if is_local(path):
        found = os.stat(path)
        return None if S_ISDIR(found.st_mode) else (found.st_ino, found.st_mtime_ns, found.st_size)
    system, inner = locate(path)
    return _stamp_from(retried(path, partial(system.info, inner)))


def stamps_in(folder: str, wanted: Callable[[str], bool]) -> dict[str, Any]:
    """The `stamp` of each path in `folder` that is `wanted`. A store is asked once."""
    found = {}
    with suppress(FileNotFoundError, NotADirectoryError):
        if is_local(folder):
            for path in filter(wanted, (join(folder, name) for name in os.listdir(folder))):
                with suppress(FileNotFoundError):
                    found[path] = stamp(path)
        else:
            system, inner = locate(folder)
            for each in retried(folder, partial(system.ls, inner, detail=True)):
                if wanted(path := join(folder, each["name"].rstrip("/").rpartition("/")[2])):
                    found[path] = _stamp_from(each)
    return found


def _stamp_from(info: dict[str, Any]) -> Any:
    return None if info["type"] == "directory" else tuple(info.get(key) for key in _STAMPED)


def shared_files_in(path: str) -> list[str]:
    """If `path` is a folder into which several ranks have saved, rank 0's file of each save, the latest first."""
    if is_web(path):
        return []
    return [each for each in reversed(files_in(path)) if each.endswith(SHARED) and each != path]


def remove(path: str) -> None:
    with suppress(FileNotFoundError):
        if is_local(path):
            stand_ins.remove(path)
            os.remove(path)
        else:
            system, inner = locate(path)
            system.rm_file(inner)


def remove_folder(path: str, with_contents: bool) -> None:
    """Removes as much as it can. Without `with_contents`, a folder that isn't empty stays."""
    with suppress(Exception):  # The errors of a store need not be OSErrors.
        if is_local(path):
            (shutil.rmtree if with_contents else os.rmdir)(path)
        else:
            system, inner = locate(path)
            if with_contents or not system.ls(inner):
                system.rm(inner, recursive=True)


def read(path: str, use: Callable[[BinaryIO], _Result]) -> _Result:
    """What `use` makes of the open file. If the store fails, it begins again, and in the end an `OSError` is raised."""

    def attempt() -> _Result:
        with reading(path) as file, watched(file) as watcher:
            return use(watcher)

    return retried(path, attempt)


def tail(path: str, size: int) -> bytes:
    """The last `size` bytes of a file, or none if they can't be had at the first try."""
    try:
        if not is_local(path):
            system, inner = locate(path)
            return bytes(system.cat_file(inner, start=-size))
        descriptor = _at_contents(lambda found: os.open(found, os.O_RDONLY | getattr(os, "O_BINARY", 0)), path)
        try:
            os.lseek(descriptor, max(os.lseek(descriptor, 0, os.SEEK_END) - size, 0), os.SEEK_SET)
            return os.read(descriptor, size)
        finally:
            os.close(descriptor)
    except Exception:  # The errors of a store need not be OSErrors.
        return b""


@contextmanager
def reading(path: str) -> Iterator[BinaryIO]:
    """The file at `path`, or at an http(s) URL, open for reading and seeking."""
    if is_local(path):
        with _at_contents(lambda found: open(found, "rb"), path) as file:
            yield file
    elif is_web(path):
        with tempfile.TemporaryFile() as download:
            _download(path, download)
            yield download
    else:
        from stepwell.storage.read_ahead import limit_read_ahead

        system, inner = locate(path)
        with system.open(inner, "rb") as file:
            limit_read_ahead(file)
            yield file


def _entries(folder: str, folders: bool) -> list[str]:
    try:
        if is_local(folder):
            with os.scandir(folder) as entries:
                names = [entry.name for entry in entries if entry.is_dir() == folders]
            names = stand_ins.as_seen(folder, names)
        else:
            system, inner = locate(folder)
            listed = [each for each in system.ls(inner, detail=True) if (each["type"] == "directory") == folders]
            # Asked for a file, fsspec lists that file.
            paths = (path for each in listed if (path := each["name"].strip("/")) != inner.strip("/"))
            names = [path.rpartition("/")[2] for path in paths]
    except (FileNotFoundError, NotADirectoryError):
        return []
    return [join(folder, name) for name in sorted(names)]


def _download(url: str, file: BinaryIO) -> None:
    import urllib.error
    import urllib.request

    try:
        with urllib.request.urlopen(url, timeout=_DOWNLOAD_TIMEOUT_SECONDS) as response:
            shutil.copyfileobj(response, file)
            if response.length:  # Reading in pieces takes a closed connection for the end.
                raise ConnectionError(f"{url} broke off, with {response.length} bytes to go.")
    except urllib.error.HTTPError as error:
        kind = FileNotFoundError if error.code in (404, 410) else OSError
        raise kind(f"{url} answered {error.code} {error.reason}.") from None
    except urllib.error.URLError as error:
        raise OSError(f"{url} could not be reached: {error.reason}") from None
    file.seek(0)
