"""How the ranks of a run agree on stopping and going back, and on whatever subscribers put to the vote.

*Gates* are places that all ranks pass in the same order. Passing one costs a count. A rank that wants a meeting waits
at its gate and makes a call; the others reply with the next gate that they will come to, and all meet at the furthest.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch.distributed as dist

from stepwell.distributed.launching.group import Group
from stepwell.distributed.sync.exchange import exchange
from stepwell.distributed.sync.failure_detector import PATIENCE_SECONDS, FailureDetector
from stepwell.distributed.sync.wakeup import Wakeup
from stepwell.orders import Slot
from stepwell_runtime.api import (
    STEP_ENDS,
    DeadlockDetectedException,
    Event,
    LeavingEvent,
    LoaderEvent,
    Order,
    Rewind,
    Runtime,
    fixed_name,
)

#: A rank that has waited this long for the others asks where they are, and again at such intervals.
ASK_AFTER_SECONDS = 3.0
_POLL_SECONDS = 0.1
_TRAINING = ("train_batch", "skip", "update")
_EVALUATIONS = ("validation", "test", "predict")


class Consensus:
    """Lives for one run."""

    def __init__(self, runtime: Runtime, group: Group, detector: FailureDetector) -> None:
        self._runtime, self._resume = runtime, runtime.bus.resume_state
        self.wanted = self.each_batch_wanted = False
        #: Whether the run is being suspended by agreement.
        self.suspended = False
        #: The batches that all ranks know are to be skipped.
        self.shared_skips: frozenset[tuple[int, int]] = frozenset()
        self.after_batch: Callable[[], None] | None = None
        self._meets_each_batch = self._stop_agreed = self._suspension_agreed = self._rewind_agreed = False
        self._in_step = False
        self._common_batches: float = 0
        self._lock = threading.RLock()
        self._decided = threading.Condition(self._lock)
        self.begin(group, detector)
        self._on = on = partial(runtime.on, durable=True, this_run=True)
        on("leaving", self._permit, order=Order.PLACE)
        on("forward.ready", self._fall_into_step, once=True, order=Slot.SYNC)
        on("train_batch.processed", self._after_work, order=Slot.SYNC, name_only=True)
        for name in STEP_ENDS:
            on(name, self._after_batch, order=Slot.AGREE, name_only=True)
        on("going_back", self._fall_out_of_step)
        for name in ("train.started", "train_epoch.started", "train_epoch.completed", "train.completed"):
            on(name, self._at_a_turn, order=Slot.AGREE)
        for stage in _EVALUATIONS:
            on(f"{stage}_loader.started", self._count_batches, order=Slot.SYNC)
            on(f"{stage}_batch.processed", self._after_work, order=Slot.SYNC, name_only=True)
            on(f"{stage}_batch.completed", self._after_batch, order=Slot.AGREE, name_only=True)
            on(f"{stage}.completed", self._at_a_turn, order=Slot.AGREE)

    def begin(self, group: Group, detector: FailureDetector) -> None:
        """Counts from zero, on connections that all ranks have just made."""
        self._group, self.detector = group, detector
        #: The collectives on gradients that this rank has begun. The strategy counts them.
        self.reductions = 0
        self._exchanges = self._gates = self._asked = 0
        self._deciding = False
        self._due: set[int] = set()
        self._replies: list[Any] = []
        self._wakeup = Wakeup(group, self._reply, self._conclude)

    def exchange(self, value: Any, label: str) -> list[Any]:
        self.detector.check()
        self._exchanges, self._asked = self._exchanges + 1, 0
        return exchange(self._group, value, label, partial(self._while_waiting, label))

    def close(self, orderly: bool) -> None:
        self._wakeup.close(self._group.timeout.total_seconds() if orderly else PATIENCE_SECONDS)

    def break_off(self, reason: str) -> None:
        """Ends the collectives that wait for this rank, once the others have finished all that it has."""
        own, pause = self._progress(), 0.001
        while self.detector.note is None and not (self._replies and min(each[3] for each in self._replies) >= own):
            time.sleep(pause := min(2 * pause, ASK_AFTER_SECONDS))
            number = self._wakeup.count
            self._wakeup.call(number)
            with self._lock:
                self._await_replies(number)
        self.detector.break_off(reason)

    def _progress(self) -> list[int]:
        return [self._gates, self._runtime.bus.machines["optimizer_step"].total.processed, self.reductions]

    # Gates.

    @fixed_name("Meetings._fall_into_step")
    def _fall_into_step(self, event: Event) -> None:
        """After a failure, some ranks may have a batch to finish that the others have finished. That has no gates."""
        self._in_step = True

    def _fall_out_of_step(self, event: Event) -> None:
        if self._in_step:
            self._on("forward.ready", self._fall_into_step, once=True, order=Slot.SYNC)
        self._in_step = self._stop_agreed = self._rewind_agreed = False

    @fixed_name("Meetings._count_batches")
    def _count_batches(self, event: LoaderEvent) -> None:
        feed = self._runtime.data.feeds[event.stage][event.dataloader_idx]
        feed.measure()
        sure = feed.length and feed.length_is_sure
        self._common_batches = min(self.exchange(feed.size if sure else 0, event.name))

    def _is_gate(self, event: Event) -> bool:
        self.detector.check()
        return self._in_step and (event.machine in _TRAINING or self._runtime.fields.batch_idx < self._common_batches)

    @fixed_name("Meetings._after_work")
    def _after_work(self, event: Event) -> None:
        if self._is_gate(event):
            self._pass(event, self._meets_each_batch)

    @fixed_name("Meetings._after_batch")
    def _after_batch(self, event: Event) -> None:
        if self._is_gate(event):
            self._pass(event, False)
            if self.after_batch is not None:
                self.after_batch()

    @fixed_name("Meetings._at_a_turn")
    def _at_a_turn(self, event: Event) -> None:
        self._pass(event, True)

    def _pass(self, event: Event, meeting: bool) -> None:
        runtime = self._runtime
        wanted = self.wanted or (self.each_batch_wanted and not self._meets_each_batch)
        wanted = wanted or (runtime.suspension is not None and not self._suspension_agreed)
        wanted = wanted or (runtime.should_stop and not self._stop_agreed and event.machine in _TRAINING)
        wanted = wanted or (self._resume.rewind is not None and not self._rewind_agreed)
        wanted = wanted or runtime.skips is not self.shared_skips
        with self._lock:
            if not (meeting or wanted or self._deciding or self._due):
                self._gates += 1
                return
            number, asking = self._wakeup.count, wanted and not (meeting or self._deciding or self._due)
        if asking:
            self._wakeup.call(number)
        with self._lock:
            if not self._await_replies(number if asking else None):
                self.detector.check()
            self._gates += 1
            meeting = meeting or self._gates in self._due
            self._due.discard(self._gates)
        if meeting:
            self.meet(event.name)

    def _await_replies(self, number: int | None) -> bool:
        """With the lock held: waits for an open call to end, and for that of `number`. False if a rank fails first."""
        seconds, waits = self._group.timeout.total_seconds(), 0
        while self._deciding or self._wakeup.count == number:
            if self.detector.note is not None:
                return False
            if waits * _POLL_SECONDS > seconds:
                raise dist.DistError(f"Timed out after {seconds:g} seconds, waiting for the other ranks to answer")
            waits += not self._decided.wait(_POLL_SECONDS)
        return True

    def _reply(self) -> list[Any]:
        with self._lock:
            self._deciding = True
            return [self._gates + 1, self._exchanges, self.reductions, self._progress()]

    def _conclude(self, replies: list[Any]) -> None:
        with self._lock:
            self._due.add(max(gate for gate, *_ in replies))
            self._deciding, self._replies = False, replies
            self._decided.notify_all()

    def _while_waiting(self, label: str, seconds: float) -> None:
        self.detector.check()
        for rank, (_, exchanges, reductions, _) in enumerate(self._replies):
            if exchanges < self._exchanges and reductions > self.reductions:
                raise DeadlockDetectedException(
                    f"Rank {self._group.rank} waits at {label!r} while rank {rank} waits for its gradients. "
                    "All ranks must call all_gather, broadcast and barrier, and cut an epoch short, not only some."
                )
        if seconds > (self._asked + 1) * ASK_AFTER_SECONDS:
            self._asked += 1
            self._wakeup.call(self._wakeup.count)

    # A meeting.

    def meet(self, where: str) -> None:
        runtime, self.wanted = self._runtime, False
        ballot = runtime.bus.send("vote", ballot={}).ballot
        suspension = runtime.suspension
        own = {"stop": runtime.should_stop, "standing": self.each_batch_wanted, "suspend": suspension is not None}
        own["rewind"] = self._resume.rewind is not None
        ballots = self.exchange({**ballot, **own, "skips": runtime.skips - self.shared_skips}, where)
        stop, self._meets_each_batch, suspend, self._rewind_agreed = (any(each[key] for each in ballots) for key in own)
        self.share_skips(each["skips"] for each in ballots)
        if self._rewind_agreed and self._resume.rewind is None:
            self._resume.rewind = Rewind(None)  # The point is chosen when all have left their loops.
        if stop:
            runtime.should_stop = True
        self._stop_agreed = stop
        runtime.bus.send("voted", ballot=ballot, ballots=ballots)
        if suspend:
            runtime.suspend()
            self._suspension_agreed = True

    def share_skips(self, of_each_rank: Iterable[frozenset[tuple[int, int]]]) -> None:
        self._runtime.skips = self.shared_skips = self._runtime.skips.union(*of_each_rank)

    def _permit(self, event: LeavingEvent) -> None:
        if event.rewinding:
            event.granted = event.granted and self._rewind_agreed
        elif event.suspending:
            event.granted = self.suspended = event.granted and self._suspension_agreed
        else:
            event.granted = event.granted and self._stop_agreed
