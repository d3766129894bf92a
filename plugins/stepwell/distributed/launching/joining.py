"""Noticing a rank that dies after the roll call, while torch makes the groups and would wait for it in silence.

No connection between the ranks exists yet, so each counts up a key in the store, and watches the count of the nearest
rank before it that is still joining.
"""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Any

import torch.distributed as dist

from stepwell.distributed.launching.environment import Placement
from stepwell.distributed.launching.store import Store
from stepwell_runtime.api import DeadlockDetectedException

_BEAT_SECONDS = 0.5
_JOINED = 1 << 40
_FAILURE = "joining/failure"


class Joining:
    """One rank's watch. `check` raises if a rank is known to have ended."""

    def __init__(self, placement: Placement, store: Store, link_timeout: float, check: Callable[[], None]) -> None:
        self._rank, self._size = placement.rank, placement.world_size
        self._store, self._link_timeout, self._check = store, link_timeout, check
        self._watched = (self._rank - 1) % self._size
        self._count = self._silent_beats = 0

    def watch(self, groups: Future[Any]) -> None:
        """Returns when `groups` is done. If it fails or can't end, this raises, and so do the other ranks."""
        try:
            while not wait([groups], _BEAT_SECONDS).done:
                self._beat()
            if groups.exception() is not None:
                self._look_for_a_failure()  # which this one only follows from
                self._tell(f"Rank {self._rank} could not connect to the others: {groups.exception()}")
            else:
                self._store.add(f"joining/{self._rank}", _JOINED)
        except DeadlockDetectedException as error:
            self._tell(str(error))
            raise
        except dist.DistError as error:
            raise DeadlockDetectedException(
                f"Rank {self._rank} lost the store while the ranks were joining. Rank 0, or the launcher that serves "
                "the store, has ended or is frozen: see its output."
            ) from error
        groups.result()

    def _beat(self) -> None:
        self._look_for_a_failure()
        self._store.add(f"joining/{self._rank}", 1)
        while (count := self._store.add(f"joining/{self._watched}", 0)) >= _JOINED:
            self._watched, self._silent_beats = (self._watched - 1) % self._size, 0
        self._count, self._silent_beats = count, self._silent_beats + 1 if count == self._count else 0
        if self._silent_beats * _BEAT_SECONDS > self._link_timeout:
            raise DeadlockDetectedException(
                f"Rank {self._watched} has been silent for {self._link_timeout:g} seconds while the ranks were "
                "joining: it was killed or is frozen. If it is only slow, give the strategy a longer link_timeout."
            )

    def _look_for_a_failure(self) -> None:
        if self._store.check([_FAILURE]):
            raise DeadlockDetectedException(self._store.get(_FAILURE).decode())
        self._check()

    def _tell(self, text: str) -> None:
        with suppress(dist.DistError):
            self._store.compare_set(_FAILURE, "", text)
