"""A clock that goes off at the same batch on all ranks."""

from __future__ import annotations

import math
from typing import Any

from stepwell_runtime.api import Runtime


class SaveTimer:
    """The ranks' clocks differ, so one that is past the time calls a meeting, and it is_due from then on."""

    def __init__(self) -> None:
        self._due = math.inf
        #: Its name on the ballot, in a run with several ranks.
        self._key: str | None = None
        self._past = self._called = self._agreed = False

    def subscribe(self, trainer: Runtime, key: str) -> None:
        self._key, self._called = key if trainer.world_size > 1 else None, False
        if self._key is not None:
            trainer.on("vote", self._vote, durable=True, this_run=True)
            trainer.on("voted", self._count, durable=True, this_run=True)

    def set(self, due: float) -> None:
        self._due, self._past, self._agreed = due, False, False

    def is_due(self, trainer: Runtime, now: float) -> bool:
        self._past = now >= self._due
        if self._key is None:
            return self._past
        if self._past and not (self._called or self._agreed):
            self._called = True
            trainer.ranks.call_meeting()
        return self._agreed

    def _vote(self, event: Any) -> None:
        if self._past:
            event.ballot[self._key] = True

    def _count(self, event: Any) -> None:
        self._called = False
        self._agreed = self._agreed or any(self._key in each for each in event.ballots)
