"""Step values with `sync_dist=True`, which wait for the end of their batch and are reduced in one go."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from stepwell.metrics import ranks
from stepwell.metrics.ledger import Sum, plain_sums, reduced, weighted
from stepwell.metrics.routes import Route
from stepwell.metrics.values import Scalar
from stepwell.orders import Slot
from stepwell_runtime.api import Event, Order, Runtime, fixed_name

_BALLOT = "step values"


class SyncedSteps:
    """Serves one run with several ranks. Until a rank logs such a value, the ranks meet only on a stage's first batch.

    A step's values travel in the meeting that precedes the batch's end hooks. If those hooks log some too, the ballots
    say so, and all ranks exchange once more after them.
    """

    def __init__(self, trainer: Runtime, record: Callable[[Route, Scalar], None]) -> None:
        self._trainer = trainer
        self._record = record
        self._waiting: dict[str, Sum] = {}
        self._meets_each_batch = False
        #: The machine of the batch whose step is under way, and that of the one whose step is over.
        self._stepping: Any = None
        self._ending: Any = None
        #: The machines that have had a batch, and those in whose end hooks this rank has logged.
        self._seen: set[str] = set()
        self._late: set[str] = set()
        self._first = self._again = False
        on = partial(trainer.on, durable=True, this_run=True)
        on("vote", self._vote)
        on("voted", self._count, order=Order.PLACE)
        on("going_back", self._forget_batch)
        for stage in ("train", "validation", "test"):
            on(f"{stage}_batch.ready", self._begin_batch, order=Slot.BEFORE_PLACE)
            on(f"{stage}_batch.processed", self._end_step, order=Slot.BEFORE_PLACE)
            on(f"{stage}_batch.completed", self._end_batch, order=Slot.BEFORE_DECIDE)

    def add(self, way: Route, value: Scalar, weight: int) -> None:
        self._waiting[way.slot] = (way, weighted(way, value, weight), weight, None)
        if self._ending is not None:
            self._late.add(self._ending.name)
        self._keep_meeting()

    def reduce_now(self) -> None:
        """A collective, for what can't wait until the step is over."""
        self._take(ranks.pool(self._trainer.ranks, self._waiting, _BALLOT))

    def _keep_meeting(self) -> None:
        if not self._meets_each_batch:
            self._meets_each_batch = True
            self._trainer.ranks.call_meeting(standing=True)

    @fixed_name("SyncedSteps._begin_batch")
    def _begin_batch(self, event: Event) -> None:
        self._waiting, self._stepping, self._ending = {}, self._trainer.machine(event.machine), None
        self._first = event.machine not in self._seen
        if self._first:
            # A call from only some ranks would come too late for the batch in which they first log.
            self._seen.add(event.machine)
            self._trainer.ranks.call_meeting()

    def _vote(self, event: Any) -> None:
        if self._stepping is not None and self._stepping.state == "processed":
            event.ballot[_BALLOT] = plain_sums(self._waiting), self._first or self._stepping.name in self._late

    def _count(self, event: Any) -> None:
        ballots = [each[_BALLOT] for each in event.ballots if _BALLOT in each]
        if ballots:
            self._again = any(late for _, late in ballots)
            self._take(ranks.combined(plain for plain, _ in ballots))

    @fixed_name("SyncedSteps._end_step")
    def _end_step(self, event: Event) -> None:
        self._stepping, self._ending = None, self._stepping

    @fixed_name("SyncedSteps._end_batch")
    def _end_batch(self, event: Event) -> None:
        if self._again:
            self._again = False
            self.reduce_now()

    def _forget_batch(self, event: Event) -> None:
        """A rank that has failed may have left out an exchange that the others had begun."""
        self._waiting, self._stepping, self._ending, self._again = {}, None, None, False

    def _take(self, sums: dict[str, Sum]) -> None:
        self._waiting = {}
        for way, total, weight, _ in sums.values():
            self._record(way, reduced(way, total, weight))
        if sums:
            self._keep_meeting()
