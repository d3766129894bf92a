"""How one rank gets the attention of the others, who send and poll nothing as long as nobody wants it.

Each rank has a thread that is blocked on the store's next *call*. When a rank makes one, every thread replies with
where its training thread is, and all of them read all replies.
"""

from __future__ import annotations

import json
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from stepwell.distributed.launching.group import FOREVER, Group

_END = b"end"


class Wakeup:
    """Lives for one run. `reply` and `conclude` are called on its thread, once for each call."""

    def __init__(self, group: Group, reply: Callable[[], Any], conclude: Callable[[list[Any]], None]) -> None:
        self._group = group
        self._prefix = f"{group.runs}/call"
        self._reply = reply
        self._conclude = conclude
        #: How many calls have been concluded.
        self.count = 0
        self._thread = threading.Thread(target=self._listen, name="stepwell-calls", daemon=True)
        self._thread.start()

    def call(self, number: int) -> None:
        """Makes the call with this number, unless another rank has."""
        _settle(self._group.store, f"{self._prefix}/{number}", "reply")

    def close(self, seconds: float) -> None:
        """Ends the threads of all ranks, also those that wait for a reply which won't come."""
        store = self._group.store
        number = self.count
        with suppress(RuntimeError):
            while _settle(store, f"{self._prefix}/{number}", "end") != _END:
                _settle(store, f"{self._prefix}/{number}/all", "end")
                number += 1
        self._thread.join(seconds)

    def _listen(self) -> None:
        store = self._group.listeners_store.unbounded
        group = self._group

        def read(key: str) -> bytes:
            store.wait([key], FOREVER)
            return bytes(store.get(key))

        # If the store goes, so has a rank, and `FailureDetector` sees to that.
        with suppress(RuntimeError):
            while read(key := f"{self._prefix}/{self.count}") != _END:
                store.append(f"{key}/replies", json.dumps([group.rank, self._reply()]) + "\n")
                if store.add(f"{key}/count", 1) == group.size:
                    _settle(store, f"{key}/all", store.get(f"{key}/replies").decode())
                    store.delete_key(f"{key}/replies")
                if (replies := read(f"{key}/all")) == _END:
                    return
                self.count += 1
                self._conclude([reply for _, reply in sorted(map(json.loads, replies.splitlines()))])


def _settle(store: Any, key: str, proposed: str) -> bytes:
    """The key's value for good, which is `proposed` unless another rank came first."""
    value = bytes(store.compare_set(key, "", proposed))
    store.set(key, value)  # In torch's server without libuv, only this wakes those who wait for the key.
    return value
