"""The store at which the ranks meet, and the roll call that precedes their process groups.

torch's own rendezvous waits for a missing rank in silence, and after a restart by torchrun it dials the addresses of
the dead attempt, which are still in the store. Here rank 0 makes up a prefix, and hands it to each rank in answer to a
word that the rank has made up. torchrun's count of restarts wouldn't do: each machine keeps its own.
"""

from __future__ import annotations

import logging
import secrets
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from stepwell.distributed.launching.environment import LOOPBACK, Placement
from stepwell.distributed.launching.store import Store
from stepwell_runtime.api import DeadlockDetectedException, MisconfigurationException

log = logging.getLogger("stepwell")

_TELL_EVERY_SECONDS = 30.0
_LONGEST_PAUSE_SECONDS = 0.2
_DIAL_SECONDS = 2.0
_NAMED_IN_ERRORS = 8
_ABSENT = "absent"
_stores: Any = dist  # Its type hints don't export the stores.

#: The stores that this process serves, by port. Other ranks may come to one at any time, so it stays open.
served: dict[int, Any] = {}


def listen(placement: Placement) -> socket.socket:
    """The store's socket. It stays bound from the moment that its port is chosen, so nobody can take that."""
    everywhere = placement.address != LOOPBACK
    both = everywhere and socket.has_dualstack_ipv6()
    try:
        return socket.create_server(
            ("" if everywhere else LOOPBACK, placement.port),
            family=socket.AF_INET6 if both else socket.AF_INET,
            backlog=socket.SOMAXCONN,
            dualstack_ipv6=both,
        )
    except (OSError, OverflowError) as error:
        raise MisconfigurationException(
            f"Rank 0 can't listen on port {placement.port}: {error}. Set MASTER_PORT to a free one, on every machine."
        ) from None


def serve(listener: socket.socket, timeout: timedelta) -> int:
    """Makes `listener` the job's store, and returns its port."""
    port: int = listener.getsockname()[1]
    options: dict[str, Any] = {"wait_for_workers": False, "master_listen_fd": listener.detach()}
    # In torch 2.6 only the server without libuv takes a bound socket. By 2.9 both do.
    options["use_libuv"] = torch.__version__ >= "2.9"
    served[port] = _stores.TCPStore(LOOPBACK, port, None, True, timeout, **options)
    return port


def listed(ranks: list[int]) -> str:
    return ", ".join(map(str, ranks[:_NAMED_IN_ERRORS])) + ", ..." * (len(ranks) > _NAMED_IN_ERRORS)


class RollCall:
    """Waits for all ranks. `check` is called meanwhile, and raises if one is known never to come."""

    def __init__(self, placement: Placement, timeout: timedelta, check: Callable[[], None]) -> None:
        self._placement = replace(placement, attempt="")
        self._timeout = timeout
        self._check = check
        self._began = self._told = time.monotonic()
        self.store: Any = None

    def hold(self, keys: dict[str, str]) -> Placement:
        """The placement, with the prefix that all ranks have agreed on. By then each rank's `keys` are in the store."""
        placement = self._placement
        while not self._is_served():
            self._pause(f"the store at {placement.address}:{placement.port}")
        try:
            self.store = Store(placement, self._timeout)
            for key, value in keys.items():
                self.store.set(key, value)
            return replace(placement, attempt=self._answer() if placement.rank else self._call())
        except dist.DistError as error:
            self._check()
            raise DeadlockDetectedException(
                f"Rank {placement.rank} lost the store at {placement.address}:{placement.port} before all ranks had "
                "joined. Rank 0 has probably ended, or is frozen: see its output."
            ) from error

    def _is_served(self) -> bool:
        # torch's client would retry by itself, with nobody looking after the children meanwhile.
        with (
            suppress(OSError),
            socket.create_connection((self._placement.address, self._placement.port), _DIAL_SECONDS),
        ):
            return True
        return False

    def _call(self) -> str:
        store = self.store
        attempt = secrets.token_hex(8)
        missing = list(range(1, self._placement.world_size))
        while missing := [rank for rank in missing if not store.check([f"{attempt}/{rank}"])]:
            for rank in missing:
                if store.check([f"word/{rank}"]):
                    store.set(f"prefix/{store.get(f'word/{rank}').decode()}", attempt)
            self._pause(f"rank(s) {listed(missing)} of {self._placement.world_size}")
        store.set(f"{attempt}/complete", "")
        return attempt

    def _answer(self) -> str:
        store = self.store
        rank = self._placement.rank
        word = secrets.token_hex(8)
        store.set(f"word/{rank}", word)
        while not store.check([f"prefix/{word}"]):
            self._pause("rank 0")
        attempt: str = store.get(f"prefix/{word}").decode()
        store.set(f"{attempt}/{rank}", "")
        while not store.check([f"{attempt}/complete"]):
            self._pause("the ranks that rank 0 names")
        return attempt

    def _pause(self, awaited: str) -> None:
        now = time.monotonic()
        placement = self._placement
        try:
            self._check()
        except DeadlockDetectedException as error:
            if self.store is not None:
                with suppress(dist.DistError):
                    self.store.set(_ABSENT, str(error))
            raise
        if self.store is not None and self.store.check([_ABSENT]):
            raise DeadlockDetectedException(self.store.get(_ABSENT).decode())
        waited = f"Rank {placement.rank} has waited {now - self._began:.0f} seconds for {awaited}"
        if now - self._began > self._timeout.total_seconds():
            raise DeadlockDetectedException(
                f"{waited}, and gives up. Start every rank, with the same MASTER_ADDR and MASTER_PORT, and have all "
                "of them call the trainer. If they are only slow, give the strategy a longer timeout."
            )
        if now - self._told > _TELL_EVERY_SECONDS and placement.local_rank == 0:
            self._told = now
            log.warning("%s.", waited)
        time.sleep(min(0.002 + (now - self._began) / 50, _LONGEST_PAUSE_SECONDS))
