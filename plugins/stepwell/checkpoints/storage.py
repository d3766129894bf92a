"""Paths and files, local or through fsspec, and writing a file so that it's either whole or not there."""

from __future__ import annotations

import errno
import os
import re
import secrets
import shutil
import socket
import tempfile
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from stat import S_ISDIR
from typing import Any, BinaryIO, TypeVar

from stepwell.checkpoints.retries import retried, watched

_Result = TypeVar("_Result")

#: Ends the name of the file that holds what all ranks share.
SHARED = ".shared.ckpt"

_TEMPORARY = re.compile(r"\.stepwell-(?P<host>[0-9a-f]{8})-(?P<pid>\d{1,9})-[0-9a-f]+\.tmp")
#: A temporary file of another machine is taken for abandoned once it hasn't changed for this long.
_ABANDONED_SECONDS = 24 * 3600
#: Stores in which an upload appears whole or not at all, and a rename would be a copy.
_OBJECT_STORES = {"s3", "s3a", "gs", "gcs", "az", "abfs", "oss", "memory"}
_DOWNLOAD_TIMEOUT_SECONDS = 60
_NO_SUCH_NAME = (errno.ENAMETOOLONG, errno.ELOOP, errno.EINVAL)
#: What the stores of fsspec call the things that change when a file is replaced.
_STAMPED = ("size", "ETag", "etag", "generation", "mtime", "LastModified", "last_modified", "created")

_being_written: set[str] = set()


def is_local(path: str) -> bool:
    return "://" not in path


def is_web(path: str) -> bool:
    return path.startswith(("http://", "https://"))


def normalize(path: str | os.PathLike[str]) -> str:
    """An absolute local path, or a URL."""
    text = os.fspath(path).removeprefix("file://")
    return os.path.abspath(os.path.expanduser(text)) if is_local(text) else text


def join(folder: str, name: str) -> str:
    return os.path.join(folder, name) if is_local(folder) else f"{folder.rstrip('/')}/{name}"


def split(path: str) -> tuple[str, str]:
    """The folder and the name."""
    if is_local(path):
        return os.path.split(path)
    folder, _, name = path.rpartition("/")
    return folder, name


def exists(path: str) -> bool:
    """False only if the store says so. `os.path.exists` and fsspec's own are false for any error."""
    return retried(path, partial(_exists, path))


def _exists(path: str) -> bool:
    try:
        if is_local(path):
            os.stat(path)
        else:
            system, inner = _file_system(path)
            system.info(inner)
    except OSError as error:
        if isinstance(error, FileNotFoundError | NotADirectoryError) or error.errno in _NO_SUCH_NAME:
            return False
        raise
    return True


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
    system, inner = _file_system(path)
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
            system, inner = _file_system(folder)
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
            os.remove(path)
        else:
            system, inner = _file_system(path)
            system.rm_file(inner)


def remove_folder(path: str, with_contents: bool) -> None:
    """Removes as much as it can. Without `with_contents`, a folder that isn't empty stays."""
    with suppress(Exception):  # The errors of a store need not be OSErrors.
        if is_local(path):
            (shutil.rmtree if with_contents else os.rmdir)(path)
        else:
            system, inner = _file_system(path)
            if with_contents or not system.ls(inner):
                system.rm(inner, recursive=True)


def duplicate(path: str, copy: str) -> None:
    """Gives the file at `path` a second name, which must be free."""
    if not is_local(path):
        system, inner = _file_system(path)
        system.cp_file(inner, _file_system(copy)[1])
        return
    try:
        os.link(path, copy)
    except FileExistsError:
        raise
    except OSError:
        with open(path, "rb") as source:
            write(copy, lambda file: shutil.copyfileobj(source, file))


def read(path: str, use: Callable[[BinaryIO], _Result]) -> _Result:
    """What `use` makes of the open file. If the store fails, it begins again, and in the end an `OSError` is raised."""

    def attempt() -> _Result:
        with reading(path) as file, watched(file) as watcher:
            return use(watcher)

    return retried(path, attempt)


@contextmanager
def reading(path: str) -> Iterator[BinaryIO]:
    """The file at `path`, or at an http(s) URL, open for reading and seeking."""
    if is_local(path):
        with open(path, "rb") as file:
            yield file
    elif is_web(path):
        with tempfile.TemporaryFile() as download:
            _download(path, download)
            yield download
    else:
        system, inner = _file_system(path)
        with system.open(inner, "rb") as file:
            yield file


def write(path: str, fill: Callable[[BinaryIO], object], allowed: Callable[[], bool] | None = None) -> bool:
    """Makes `path` hold what `fill` writes. If anything fails, or the process dies, what was there stays.

    It also stays, and the result is false, if `allowed` says no. That is asked when only the last step is left.
    """
    allowed = allowed or (lambda: True)
    if is_local(path):
        return _write_locally(os.path.realpath(path), fill, allowed)
    system, inner = _file_system(path)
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


def clear_abandoned(folder: str) -> None:
    """Removes the temporary files that killed writers have left in a local `folder`."""
    for path in files_in(folder) if is_local(folder) else ():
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


def _entries(folder: str, folders: bool) -> list[str]:
    try:
        if is_local(folder):
            with os.scandir(folder) as entries:
                names = [entry.name for entry in entries if entry.is_dir() == folders]
        else:
            system, inner = _file_system(folder)
            listed = [each for each in system.ls(inner, detail=True) if (each["type"] == "directory") == folders]
            # Asked for a file, fsspec lists that file.
            paths = (path for each in listed if (path := each["name"].strip("/")) != inner.strip("/"))
            names = [path.rpartition("/")[2] for path in paths]
    except (FileNotFoundError, NotADirectoryError):
        return []
    return [join(folder, name) for name in sorted(names)]


def _file_system(url: str) -> tuple[Any, str]:
    import fsspec

    system, inner = fsspec.core.url_to_fs(url)
    system.invalidate_cache()  # Other processes write there too.
    return system, inner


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
