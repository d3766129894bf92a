"""How all ranks go back to the same point when one of them asks.

A request waits for a meeting, after which all ranks leave their loops at the same place. A rank whose batch has failed
can't come to a meeting, so it *breaks off*: it ends the collectives that the others wait in, and all connect anew.
"""

from __future__ import annotations

import copy
import os
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, cast
from weakref import WeakKeyDictionary

from stepwell import storage
from stepwell.checkpoints import Checkpoints, search
from stepwell.distributed.rank_point import RankPoint
from stepwell.distributed.sync.consensus import Consensus
from stepwell.orders import Slot
from stepwell_runtime.api import (
    Event,
    LeavingEvent,
    MisconfigurationException,
    Order,
    Rewind,
    RewindEvent,
    Runtime,
    SkipEvent,
)

if TYPE_CHECKING:
    from stepwell.distributed.base import Distributed


class Label(NamedTuple):
    """Names a point to the ranks that have captured their own at the same place."""

    place: tuple[Any, ...]
    #: How often the state had been restored, since a place that is passed again may have other weights.
    restores: int
    serial: int


class File(NamedTuple):
    path: str
    weights_only: bool


class CapturedPoints:
    """The points that this rank has captured, for as long as the user keeps them."""

    def __init__(self, runtime: Runtime) -> None:
        self.labels: WeakKeyDictionary[RankPoint, Label] = WeakKeyDictionary()
        self.restores = self._serial = 0
        #: Points are kept for a step longer, since another rank's request may be on its way. Each has its last step.
        self._lingering: dict[Label, tuple[RankPoint, int]] = {}
        runtime.on("capture", self._add, order=Order.REPORT, durable=True)

    def _add(self, event: RewindEvent) -> None:
        if isinstance(event.point, RankPoint):
            self._serial += 1
            label = self.labels[event.point] = Label(event.point.place, self.restores, self._serial)
            if event.trainer.running:
                self._lingering[label] = copy.copy(event.point), event.trainer.global_step

    def let_go(self, step: int | None) -> None:
        """Frees what the user dropped well before `step`, or with `None` all that was dropped."""
        if self._lingering:
            kept = set(self.labels.values())
            self._lingering = {
                label: (point, step if label in kept else last)
                for label, (point, last) in self._lingering.items()
                if step is not None and (label in kept or last <= step <= last + 1)
            }

    def find(self, wanted: Label) -> RankPoint | None:
        points = {label: point for label, (point, _) in self._lingering.items()}
        points.update({label: point for point, label in self.labels.items()})
        matching = [each for each in points if (each.place, each.restores) == (wanted.place, wanted.restores)]
        return points[min(matching, key=lambda each: abs(each.serial - wanted.serial))] if matching else None

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "labels": dict(self.labels), "_lingering": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, labels=WeakKeyDictionary(state["labels"]))


class Rewinds:
    """Lives for one `fit`."""

    def __init__(self, runtime: Runtime, strategy: Distributed, consensus: Consensus, captured: CapturedPoints) -> None:
        self._runtime, self._strategy, self._consensus, self._captured = runtime, strategy, consensus, captured
        self._resume = runtime.bus.resume_state
        #: What this rank has asked for since it last went back. It goes on meanwhile, and so may ask several times.
        self._requests: dict[Label | File, Any] = {}
        #: Why this rank is leaving its loops without a meeting, if it is.
        self._breaking_off: str | None = None
        self._reasons: list[str] = []
        consensus.after_batch = self._let_go
        on = partial(runtime.on, durable=True, this_run=True, order=Order.REPORT)
        on("rewind", self._note_request)
        on("leaving", self._note_agreement)
        on("interrupted", self._follow)
        on("skip.ready", self._check_shared, order=Slot.SYNC)
        on("going_back", self._choose)
        on("restore.completed", self._start_over)
        on("teardown.completed", self._end)

    # Asking.

    def _note_request(self, event: RewindEvent) -> None:
        point, interruption = event.point, self._resume.interruption
        failing = interruption is not None and not isinstance(interruption.exception, Rewind)
        if isinstance(point, RankPoint) and point.path is not None:
            self._requests[File(point.path, not point.trusted)] = None
        elif isinstance(point, str | os.PathLike):
            self._requests[File(storage.normalize(point), True)] = None
        elif not isinstance(point, RankPoint):
            raise MisconfigurationException(f"rewind can't go to {point!r}. Give a point from these ranks, or a path.")
        elif point.is_copy:  # Any other is the start of the failing batch, which each rank has for itself.
            self._requests[self._captured.labels.setdefault(point, Label(point.place, -1, 0))] = point
        if failing and interruption is not None:
            self._breaking_off = f"failed with {interruption.exception!r}"

    def _note_agreement(self, event: LeavingEvent) -> None:
        if event.rewinding and event.granted:
            self._breaking_off = None  # The exception was caught on its way out.

    def _check_shared(self, event: SkipEvent) -> None:
        """If no meeting came in time, the others are training on the batch. They can't update without this rank."""
        if (self._runtime.current_epoch, event.batch_idx) not in self._consensus.shared_skips:
            self._breaking_off = f"skipped batch {event.batch_idx}, which the others had begun"
            self._resume.rewind = Rewind(None)
            raise self._resume.rewind

    def _follow(self, event: Event) -> None:
        """What another rank causes by breaking off is no failure here."""
        assert self._resume.interruption is not None
        exception = self._resume.interruption.exception
        if self._consensus.detector.is_from_breaking_off(exception):
            self._resume.rewind = Rewind(None, instead_of=exception)

    # Going back.

    def _choose(self, event: RewindEvent) -> None:
        try:
            if self._breaking_off is not None:
                self._consensus.break_off(self._breaking_off)
            requests = self._share()
        except Exception as exception:
            if not self._consensus.detector.is_from_breaking_off(exception):
                raise
            self._strategy.rejoin()
            requests = self._share()
        event.point = self._earliest(requests) if requests else self._start_of_the_batch()

    def _share(self) -> list[Label | File]:
        own = list(self._requests), self._runtime.skips, self._breaking_off
        requests, skips, reasons = zip(*self._strategy.exchange(own, "going back"), strict=True)
        self._consensus.share_skips(skips)
        self._reasons = [f"Rank {rank} {reason}. " for rank, reason in enumerate(reasons) if reason]
        return list(dict.fromkeys(each for of_a_rank in requests for each in of_a_rank))

    def _earliest(self, requests: list[Label | File]) -> RankPoint:
        files = {each: self._read(each) for each in requests if isinstance(each, File)}
        places = [files[each].place if isinstance(each, File) else each.place for each in requests]
        # Rank 0 decides, since the ranks' parts of a file may differ in the details of their place.
        at = self._strategy.broadcast(min(range(len(requests)), key=places.__getitem__))
        chosen = requests[at]
        if isinstance(chosen, File):
            return files[chosen]
        point = self._requests.get(chosen) or self._captured.find(chosen)
        having = self._strategy.exchange(point is not None, "finding a point")
        if point is None or not all(having):
            raise MisconfigurationException(
                f"A rank asked to go back to its point at step {places[at][0]}, and rank {having.index(False)} has "
                "none from there. Call capture() on all ranks at the same place, and keep the point on all of them."
            )
        return point

    def _read(self, file: File) -> RankPoint:
        runtime = self._runtime
        checkpoints = runtime.find_plugin(Checkpoints)
        assert checkpoints is not None
        checkpoints.wait()  # Rank 0 may still be writing it.
        loaded = checkpoints.writers.find(partial(search.load, file.path), file.weights_only)
        assert loaded is not None
        return cast(RankPoint, checkpoints.point_from(loaded, file.weights_only))

    def _start_of_the_batch(self) -> RankPoint:
        point: RankPoint = self._runtime.capture()
        torn, states = zip(*self._strategy.exchange((point.torn, point.place[:-1]), "undoing a batch"), strict=True)
        if any(torn) or len(set(states)) > 1:
            why = next(filter(None, torn), "they were not at the same step")
            raise MisconfigurationException(
                f"{''.join(self._reasons[:1])}The ranks can't undo this batch, since {why}. Give rewind a point that "
                "all ranks have captured."
            )
        return point

    def _let_go(self) -> None:
        if self._resume.rewind is None:
            self._captured.let_go(self._runtime.global_step)

    def _start_over(self, event: Event) -> None:
        self._requests, self._breaking_off = {}, None
        self._captured.restores += 1

    def _end(self, event: Event) -> None:
        self._captured.let_go(None)
