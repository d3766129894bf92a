"""This process's membership of a job: its process groups and its connections to the store."""

from __future__ import annotations

import atexit
import os
import secrets
import socket
import stat
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from itertools import count
from typing import Any

import torch
import torch.distributed as dist

from stepwell.distributed.launching.environment import Placement
from stepwell.distributed.launching.launch import assemble
from stepwell.distributed.launching.rendezvous import connect

#: For waits that only a peer, or a failure, may end.
FOREVER = timedelta(days=20)
_UNUSED_TAG = 0x5E11
_PROBES = 3

# torch's default group belongs to the process, so this does too.
_current: Group | None = None
_generations = count()


class Group:
    """Three groups of the same ranks: torch's default for tensors, `control` for objects, and the idle `lifeline`."""

    def __init__(self, placement: Placement, backend: str, timeout: timedelta, link_timeout: float) -> None:
        self.placement = placement
        self.rank = placement.rank
        self.size = placement.world_size
        self.timeout = timeout
        self.broken = False
        self.runs = 0
        self._pid = os.getpid()
        self._owns_default = not dist.is_initialized()
        prefix = str(next(_generations))
        with _watched_by_the_kernel(link_timeout):
            # A connection serves one call at a time, so each thread has its own.
            self.store, self.listeners_store, self.lifelines_store = (
                _within(prefix, connect(placement, timeout)) for _ in range(3)
            )
        if self._owns_default:
            store = _within("groups", self.store)
            dist.init_process_group(backend, store=store, rank=self.rank, world_size=self.size, timeout=timeout)
        self.default: Any = dist.group.WORLD
        self._backend = dist.get_backend()
        self.control: Any = dist.new_group(backend="gloo", timeout=timeout)
        with _watched_by_the_kernel(link_timeout):
            self.lifeline: Any = dist.new_group(backend="gloo", timeout=timeout)
        proposed = f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{secrets.token_hex(4)}"
        self.job_id: str = self.store.compare_set("job", "", proposed).decode()

    def abort(self) -> None:
        """Makes every collective of these groups fail, here and on the peers, whether it has begun or not."""
        self.broken = True
        for group in (self.lifeline, self.control, *([self.default] if "gloo" in self._backend else [])):
            # gloo has no abort, but closes all of a group's connections when a receive times out.
            for peer in set(range(self.size)) - {self.rank}:
                with suppress(RuntimeError):
                    group.recv([torch.zeros(1)], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))
        if "nccl" in self._backend:
            with suppress(RuntimeError):
                self.default._get_backend(torch.device("cuda")).abort()

    def close(self) -> None:
        global _current
        if _current is not self:
            return
        _current, was_broken, self.broken = None, self.broken, True
        atexit.unregister(self.close)
        if os.getpid() == self._pid and dist.group.WORLD is self.default:
            for group in [None] if self._owns_default or was_broken else [self.lifeline, self.control]:
                dist.destroy_process_group(group)
        self.default = self.control = self.lifeline = None


def join(placement: Placement, backend: str, timeout: timedelta, link_timeout: float) -> Group:
    """The job's groups. They are kept from run to run, since scripts use them in between, until one fails."""
    global _current
    if _current is not None and (_current.broken or dist.group.WORLD is not _current.default):
        _current.close()
    if _current is None:
        _current = Group(assemble(placement, timeout), backend, timeout, link_timeout)
        atexit.register(_current.close)
    return _current


def _within(prefix: str, store: Any) -> Any:
    return dist.PrefixStore(prefix, store)  # type: ignore[attr-defined]


@contextmanager
def _watched_by_the_kernel(seconds: float) -> Iterator[None]:
    """The connections that are opened inside fail once their peer's machine has been silent for `seconds`.

    Heartbeats sent from Python would also stop when a healthy rank holds the interpreter's lock, or is suspended.
    """
    before = _sockets()
    yield
    interval = max(1, round(seconds / (_PROBES + 1)))
    options = {
        "TCP_KEEPIDLE": interval,
        "TCP_KEEPALIVE": interval,
        "TCP_KEEPINTVL": interval,
        "TCP_KEEPCNT": _PROBES,
        "TCP_USER_TIMEOUT": round(seconds * 1000),
    }
    for descriptor, _ in _sockets() - before:
        with suppress(OSError), socket.socket(fileno=os.dup(descriptor)) as connection:
            connection.getpeername()  # Not a listener, which would pass the options on to the other groups.
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for name in options.keys() & vars(socket).keys():
                connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), options[name])


def _sockets() -> set[tuple[int, int]]:
    found = set()
    for name in os.listdir("/dev/fd") if os.path.isdir("/dev/fd") else ():
        with suppress(OSError):
            if stat.S_ISSOCK((status := os.fstat(int(name))).st_mode):
                found.add((int(name), status.st_ino))
    return found
