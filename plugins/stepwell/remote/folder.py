"""The private folder that holds one socket for each of this user's live runs."""

from __future__ import annotations

import os
import re
import socket
import stat
import struct
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from stepwell.remote.protocol import RemoteError

_NAME = re.compile(r"(([1-9][0-9]{0,8})-[0-9a-f]+)\.sock")
#: An address holds 104 bytes on macOS and 108 on Linux.
_LONGEST_ADDRESS = 100
_ELSEWHERE = "set STEPWELL_RUNTIME_DIR to another folder"
_LINUX = sys.platform == "linux"


class RunAddress(NamedTuple):
    """Where a run listens. A process can hold several runs, so it's `id` that names one."""

    pid: int
    id: str
    path: str


def location() -> str:
    if not (hasattr(socket, "AF_UNIX") and hasattr(os, "geteuid")):
        raise RemoteError("This system has no Unix sockets.")
    if chosen := os.environ.get("STEPWELL_RUNTIME_DIR"):
        return os.path.abspath(os.path.expanduser(chosen))
    # Batch jobs and `su` inherit the variable without its folder, or with another user's.
    shared = os.environ.get("XDG_RUNTIME_DIR", "")
    with suppress(OSError):
        if os.path.isabs(shared) and os.stat(shared).st_uid == os.geteuid():
            return os.path.join(shared, "stepwell")
    return os.path.join(tempfile.gettempdir(), f"stepwell-{os.geteuid()}")


def check(folder: str) -> None:
    """Raises unless `folder` is a real folder that only this user can enter."""
    found = os.lstat(folder)
    if not stat.S_ISDIR(found.st_mode):
        kind = "a symbolic link" if stat.S_ISLNK(found.st_mode) else "a file"
        raise RemoteError(f"{folder} is {kind}, and sockets need a real folder. Remove it, or {_ELSEWHERE}.")
    if found.st_uid != os.geteuid():
        raise RemoteError(f"{folder} belongs to user {found.st_uid}, and must be your own. Please {_ELSEWHERE}.")
    if found.st_mode & 0o077:
        raise RemoteError(
            f"{folder} has mode {stat.S_IMODE(found.st_mode):o}, and must be closed to other users. "
            f"Run chmod 700 on it, or {_ELSEWHERE}."
        )


def new_address() -> RunAddress:
    """A name that no run has, in a checked folder from which dead processes' sockets are gone."""
    folder = location()
    with suppress(FileExistsError):
        os.makedirs(folder, 0o700)
    for run in listed(folder):
        if not _exists(run.pid):
            clear_if_stale(run)
    name = f"{os.getpid()}-{os.urandom(3).hex()}"
    return RunAddress(os.getpid(), name, os.path.join(folder, f"{name}.sock"))


def listed(folder: str) -> list[RunAddress]:
    """The sockets in `folder`, live or not, oldest first."""
    check(folder)
    found = []
    for name in os.listdir(folder):
        if match := _NAME.fullmatch(name):
            with suppress(FileNotFoundError):
                facts = os.lstat(path := os.path.join(folder, name))
                if stat.S_ISSOCK(facts.st_mode):
                    found.append((facts.st_mtime_ns, RunAddress(int(match[2]), match[1], path)))
    return [run for _, run in sorted(found)]


def clear_if_stale(run: RunAddress) -> bool:
    """Removes the socket if nobody listens on it. A PID alone can't tell: it may be reused, or a container's."""
    with socket.socket(socket.AF_UNIX) as probe, short(run.path) as address:
        probe.setblocking(False)
        try:
            probe.connect(address)
        except FileNotFoundError:
            return True
        except ConnectionRefusedError:
            # Other systems also refuse when a live socket's queue is full.
            if _LINUX or not _exists(run.pid):
                remove(run)
                return True
        except OSError:
            pass
    return False


def card_path(run: RunAddress) -> str:
    """The file in which a rank names its job."""
    return os.path.splitext(run.path)[0] + ".rank"


def remove(run: RunAddress) -> None:
    for path in (run.path, card_path(run)):
        with suppress(OSError):
            os.unlink(path)


@contextmanager
def short(path: str) -> Iterator[str]:
    """A name for `path` that fits into a socket's address."""
    if len(os.fsencode(path)) <= _LONGEST_ADDRESS:
        yield path
        return
    if not os.path.isdir("/proc/self/fd"):
        raise RemoteError(f"{path} is too long for a socket, at over {_LONGEST_ADDRESS} bytes. Please {_ELSEWHERE}.")
    folder, name = os.path.split(path)
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        yield f"/proc/self/fd/{descriptor}/{name}"
    finally:
        os.close(descriptor)


def is_own_user(connection: socket.socket) -> bool:
    """Whether the other end is this user's. Where the system doesn't say, the folder's mode is the guard."""
    if not _LINUX:
        return True
    layout = struct.Struct("iII")
    _, user, _ = layout.unpack(connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, layout.size))
    return bool(user == os.geteuid())


def _exists(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError as error:
        return not isinstance(error, ProcessLookupError)
    return True
