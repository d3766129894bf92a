"""A connection to the job's store on which no call waits for ever.

torch's client applies its timeout only to waiting for a key. For the server's answer it waits without limit, which a
frozen server never gives, and meanwhile Python hears no signal.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from datetime import timedelta
from functools import partial
from typing import Any

import torch.distributed as dist

from stepwell.distributed.launching import sockets
from stepwell.distributed.launching.environment import Placement

_POLL_SECONDS = 0.1
_stores: Any = dist  # Its type hints don't export the stores.


class Store:
    """Has the methods of torch's store. One that gets no answer within `timeout` raises, and ends the connection."""

    def __init__(self, placement: Placement, timeout: timedelta, prefix: str = "") -> None:
        self._where = f"{placement.address}:{placement.port}"
        self._seconds = timeout.total_seconds()
        self.sockets: set[sockets.Socket] = set()
        with sockets.opened() as new:
            self._client = self._call(_stores.TCPStore, placement.address, placement.port, None, False, timeout)
        self.sockets = sockets.leading_to(placement.port, new)
        self.use_prefix(prefix)

    def use_prefix(self, prefix: str) -> None:
        #: torch's own object: for its process groups, and for a thread that is meant to wait until `close`.
        self.unbounded: Any = _stores.PrefixStore(f"stepwell/{prefix}", self._client)

    def close(self) -> None:
        """Makes every call fail, whether it has begun or not."""
        sockets.shut_down(self.sockets)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return partial(self._call, getattr(vars(self).get("unbounded"), name))

    def _call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        outcome = in_a_thread(partial(function, *arguments))
        # Counted, and not read from a clock, so that time in which this process was suspended too doesn't count.
        for _ in range(round(self._seconds / _POLL_SECONDS) + 1):
            if wait([outcome], _POLL_SECONDS).done:
                return outcome.result()
        self.close()
        raise dist.DistStoreError(f"Timed out after {self._seconds:g} seconds, waiting for the store at {self._where}")


def in_a_thread(call: Callable[[], Any]) -> Future[Any]:
    """The outcome of a call that may never return. An executor's thread would be waited for at exit."""
    outcome: Future[Any] = Future()

    def attempt() -> None:
        try:
            outcome.set_result(call())
        except BaseException as error:
            outcome.set_exception(error)

    try:
        threading.Thread(target=attempt, name="stepwell-store", daemon=True).start()
    except RuntimeError:
        attempt()  # It has no bound then, but otherwise no rank would get to save.
    return outcome
