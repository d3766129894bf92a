"""The sockets that torch opens for a rank: room for them, and options that torch has no argument for."""

from __future__ import annotations

import logging
import os
import socket
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from stepwell.distributed.launching.environment import Placement
from stepwell_runtime.api import MisconfigurationException

log = logging.getLogger("stepwell")

_PROBES = 3
_STORE_CONNECTIONS = 3
#: For loaders, logs, checkpoints and NCCL.
_SPARE_FILES = 256

#: A socket's descriptor and its inode, which tells it from a later one with the same descriptor.
Socket = tuple[int, int]


def per_rank(placement: Placement, backend: str) -> int:
    """How many sockets this process holds for each rank of the job. A gloo group connects every pair of ranks."""
    serves = placement.rank == 0 and not placement.launchers_store
    return 2 + ("gloo" in backend) + _STORE_CONNECTIONS * serves


def make_room(placement: Placement, backend: str) -> None:
    """Raises this process's limit on open files if the job needs that, or says why it can't."""
    if sys.platform == "win32":
        return
    import resource

    size, each = placement.world_size, per_rank(placement, backend)
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY:
        return
    # The launcher's limit is the one that this process has inherited. It holds a connection of its own for each rank.
    if placement.launchers_store and placement.rank == 0 and soft < (theirs := (_STORE_CONNECTIONS + 1) * size):
        log.warning(
            "The launcher's store needs about %d open files for %d ranks, and the limit is %d. If the ranks can't "
            "join, run `ulimit -n %d` before the launcher.",
            *(theirs, size, soft, theirs + _SPARE_FILES),
        )
    certain = len(_descriptors()) + each * size
    wanted = certain + _SPARE_FILES
    if soft >= wanted:
        return
    with suppress(OSError, ValueError):
        limit = wanted + soft if hard == resource.RLIM_INFINITY else min(wanted + soft, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
        soft = limit
    if soft < wanted:
        advice = (
            f"Rank {placement.rank} needs about {wanted} open files, {each} for each of {size} ranks and some to "
            f"spare, and may have only {soft}. Have the hard limit (`ulimit -Hn`) raised to at least {wanted}."
        )
        if soft < certain:
            raise MisconfigurationException(advice)
        log.warning("%s", advice)


@contextmanager
def opened() -> Iterator[set[Socket]]:
    """A set that afterwards holds the sockets which were opened inside."""
    before, new = _sockets(), set[Socket]()
    yield new
    new |= _sockets() - before


def leading_to(port: int, sockets: set[Socket]) -> set[Socket]:
    """Those that are connected to `port`."""
    return {each for each, _, peer in _connections(sockets) if peer[1:2] == (port,)}


def keep_alive(sockets: set[Socket], seconds: float) -> None:
    """Makes these connections fail once their peer's machine has been silent for `seconds`.

    Heartbeats sent from Python would also stop when a healthy rank holds the interpreter's lock, or is suspended.
    """
    interval = max(1, round(seconds / (_PROBES + 1)))
    options = {
        "TCP_KEEPIDLE": interval,
        "TCP_KEEPALIVE": interval,
        "TCP_KEEPINTVL": interval,
        "TCP_KEEPCNT": _PROBES,
        "TCP_USER_TIMEOUT": round(seconds * 1000),
    }
    for _, connection, _ in _connections(sockets):
        with suppress(OSError):
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for name in options.keys() & vars(socket).keys():
                connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), options[name])


def shut_down(sockets: set[Socket]) -> None:
    """Makes whatever waits on these connections fail. Closing them is left to their owner."""
    for _, connection, _ in _connections(sockets):
        with suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)


def _connections(sockets: set[Socket]) -> Iterator[tuple[Socket, socket.socket, tuple[object, ...]]]:
    """Each with its peer's address. Listeners are left out: they would pass options on to other groups."""
    for descriptor, inode in sockets:
        with suppress(OSError):
            if os.fstat(descriptor).st_ino == inode:
                with socket.socket(fileno=os.dup(descriptor)) as connection:
                    yield (descriptor, inode), connection, connection.getpeername()


def _descriptors() -> list[int]:
    return list(map(int, os.listdir("/dev/fd"))) if os.path.isdir("/dev/fd") else []


def _sockets() -> set[Socket]:
    found = set()
    for descriptor in _descriptors():
        with suppress(OSError):
            if stat.S_ISSOCK((status := os.fstat(descriptor)).st_mode):
                found.add((descriptor, status.st_ino))
    return found
