"""This process's membership of a job: its process groups and its connections to the store."""

from __future__ import annotations

import atexit
import os
import secrets
import time
from concurrent.futures import wait
from contextlib import suppress
from datetime import timedelta
from functools import partial
from itertools import count
from typing import Any

import torch
import torch.distributed as dist

from stepwell.distributed.launching import sockets
from stepwell.distributed.launching.environment import Placement
from stepwell.distributed.launching.joining import Joining
from stepwell.distributed.launching.launch import assemble, check_children
from stepwell.distributed.launching.store import Store, in_a_thread

#: For waits that only a peer, or a failure, may end.
FOREVER = timedelta(days=20)
_UNUSED_TAG = 0x5E11
_GIVE_UP_SECONDS = 1.0

# torch's default group belongs to the process, so this does too.
_current: Group | None = None
_generations = count()


class Group:
    """Three groups of the same ranks: torch's default for tensors, `control` for objects, and the idle `lifeline`."""

    def __init__(
        self, placement: Placement, store: Store, backend: str, timeout: timedelta, link_timeout: float
    ) -> None:
        self.placement = placement
        self.rank = placement.rank
        self.size = placement.world_size
        self.timeout = timeout
        self.broken = False
        self.runs = 0
        self._pid = os.getpid()
        self._owns_default = not dist.is_initialized()
        self._prefix = f"{placement.attempt}/{next(_generations)}"
        # A connection serves one call at a time, so each thread has its own. This one has served the roll call.
        self.lifelines_store, self._connections = store, [store]
        store.use_prefix(self._prefix)
        sockets.keep_alive(store.sockets, link_timeout)
        gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else None
        groups = in_a_thread(partial(self._connect, backend, link_timeout, gpu))
        try:
            Joining(placement, store, link_timeout, check_children).watch(groups)
        except BaseException:
            self.leave_the_store()
            if wait([groups], _GIVE_UP_SECONDS).done and self._owns_default and dist.is_initialized():
                dist.destroy_process_group()
            raise

    def _connect(self, backend: str, link_timeout: float, gpu: int | None) -> None:
        if gpu is not None:
            torch.cuda.set_device(gpu)  # Each thread has its own current device.
        timeout = self.timeout
        self.store, self.listeners_store = (Store(self.placement, timeout, self._prefix) for _ in range(2))
        self._connections += [self.store, self.listeners_store]
        sockets.keep_alive(self.store.sockets | self.listeners_store.sockets, link_timeout)
        if self._owns_default:
            store = dist.PrefixStore("groups", self.store.unbounded)  # type: ignore[attr-defined]
            dist.init_process_group(backend, store=store, rank=self.rank, world_size=self.size, timeout=timeout)
        self.default: Any = dist.group.WORLD
        self._backend = dist.get_backend()
        self.control: Any = dist.new_group(backend="gloo", timeout=timeout)
        with sockets.opened() as new:
            self.lifeline: Any = dist.new_group(backend="gloo", timeout=timeout)
        sockets.keep_alive(new, link_timeout)
        proposed = f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{secrets.token_hex(4)}"
        self.job_id: str = self.store.compare_set("job", "", proposed).decode()

    def leave_the_store(self) -> None:
        """Makes every call to the store fail at once, whether it has begun or not."""
        for each in self._connections:
            each.close()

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
        if os.getpid() == self._pid and was_broken:
            self.leave_the_store()  # Or the store's server would hold two sets of connections when the ranks rejoin.
        self.default = self.control = self.lifeline = None


def join(placement: Placement, backend: str, timeout: timedelta, link_timeout: float) -> Group:
    """The job's groups. They are kept from run to run, since scripts use them in between, until one fails."""
    global _current
    if _current is not None and (_current.broken or dist.group.WORLD is not _current.default):
        _current.close()
    if _current is None:
        sockets.make_room(placement, backend)
        _current = Group(*assemble(placement, timeout), backend, timeout, link_timeout)
        atexit.register(_current.close)
    return _current
