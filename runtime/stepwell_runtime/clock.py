"""A run's own time, and when each handler with an interval was last heard. Both are part of the position."""

from __future__ import annotations

import math
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING, Any

from stepwell_runtime.bus.subscription import fixed_name
from stepwell_runtime.intervals import Seconds, Steps

if TYPE_CHECKING:
    from stepwell_runtime.bus.events import Event
    from stepwell_runtime.runtime import Runtime

#: Before any handler that reads the clock.
_EARLY = -10_000
#: How often the ranks compare their clocks within the shortest interval.
_READINGS = 20


class Clock:
    """`runtime.clock`. It stands still between runs, and costs nothing until somebody shares it or sets an interval."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._in_use = False
        #: The time when the clock was last set, and since when it has been running.
        self._set_to = 0.0
        self._since: float | None = None
        #: With several ranks, the first one's time when they last met.
        self._agreed: float | None = None
        self._resolution, self._asked = math.inf, False
        self._intervals: dict[str, Steps | Seconds] = {}
        #: The step or time of each interval's last turn, and the same at the start of the unit. Replaced, not changed.
        self._marks: dict[str, float] = {}
        self._marks_before_unit = self._marks

    def seconds(self) -> float:
        """The time spent in runs, across resumes. After `share`, it is the same on all ranks."""
        return self._own_seconds() if self._agreed is None else self._agreed

    def _own_seconds(self) -> float:
        return self._set_to + (0.0 if self._since is None else monotonic() - self._since)

    def share(self, interval: float = 20.0) -> None:
        """Starts the clock, and has the ranks agree on it closely enough for an `interval` of so many seconds."""
        self._use()
        first, self._resolution = self._resolution == math.inf, min(self._resolution, interval / _READINGS)
        if first and self._since is not None:
            self._subscribe_to_ranks()

    def _use(self) -> None:
        if self._in_use:
            return
        self._in_use, runtime = True, self._runtime
        on = partial(runtime.bus.on, order=_EARLY, durable=True)
        on("run.ready", self._start)
        on("restore.completed", self._begin_intervals)
        on("restore_point", self._note_unit)
        for state in ("completed", "failed", "suspended"):
            on(f"run.{state}", self._stop)
        self._since = monotonic() if runtime.running else None

    def _start(self, event: Event) -> None:
        self._since = monotonic()
        if self._resolution < math.inf:
            self._subscribe_to_ranks()

    def _stop(self, event: Event) -> None:
        self._set_to, self._since, self._agreed = self.seconds(), None, None

    # Intervals.

    def add(self, name: str, interval: Steps | Seconds) -> str:
        """The key of a new interval. It is the same in every process that runs the same script."""
        keys = (f"{name} every {interval[0]}#{number}" for number in range(len(self._intervals) + 1))
        key = next(each for each in keys if each not in self._intervals)
        self._intervals[key] = interval
        self._use()
        if isinstance(interval, Seconds):
            self.share(interval.length)
        self._marks = {key: self._now(interval), **self._marks}
        return key

    def remove(self, key: str) -> None:
        self._intervals.pop(key, None)
        self._marks = {name: mark for name, mark in self._marks.items() if name != key}

    def is_due(self, key: str) -> bool:
        interval = self._intervals.get(key)
        if interval is None:  # It was removed during this signal.
            return False
        now = self._now(interval)
        mark = self._marks.get(key, now)
        if isinstance(interval, Steps):
            return now // interval.count > mark // interval.count
        return now - mark >= interval.length

    def mark(self, key: str) -> None:
        if (interval := self._intervals.get(key)) is not None:
            self._marks = {**self._marks, key: self._now(interval)}

    def _now(self, interval: Steps | Seconds) -> float:
        return self._runtime.global_step if isinstance(interval, Steps) else self.seconds()

    def _begin_intervals(self, event: Event) -> None:
        """One that the saved run didn't have counts from here, and so does one whose steps have started over."""
        now = {key: self._now(each) for key, each in self._intervals.items()}
        self._marks = self._marks_before_unit = {
            **self._marks,
            **{key: min(each, self._marks.get(key, each)) for key, each in now.items()},
        }

    def _note_unit(self, event: Event) -> None:
        self._marks_before_unit = self._marks

    # Going back.

    def position(self) -> dict[str, Any]:
        """A unit that is repeated has its handlers' turns again."""
        if not self._in_use:
            return {}
        marks = self._marks if self._runtime.bus.resume_state.unit is None else self._marks_before_unit
        timed = self._resolution < math.inf
        return {"clock": {"seconds": self.seconds() if timed else 0.0, "marks": marks}}

    def seek(self, position: dict[str, Any]) -> None:
        saved = position.get("clock", {"seconds": 0.0, "marks": {}})
        self._set_to, self._marks = saved["seconds"], dict(saved["marks"])
        self._marks_before_unit = self._marks
        self._since = None if self._since is None else monotonic()
        self._agreed, self._asked = None if self._agreed is None else self._set_to, False

    # Several ranks.

    def _subscribe_to_ranks(self) -> None:
        runtime = self._runtime
        if runtime.world_size == 1:
            return
        self._agreed, self._asked = self._set_to, False
        on = partial(runtime.bus.on, order=_EARLY, durable=True, this_run=True)
        if "vote" not in runtime.bus.namespace:
            on("train_batch.processed", self._exchange)
            return
        on("vote", self._vote)
        on("voted", self._take_first_ranks)
        for signal in ("*_batch.processed", "update.processed"):
            on(signal, self._call_meeting, name_only=True)

    @fixed_name("Clock._exchange")
    def _exchange(self, event: Event) -> None:
        self._agreed = self._runtime.ranks.exchange(self._own_seconds(), "the time")[0]

    @fixed_name("Clock._call_meeting")
    def _call_meeting(self, event: Event) -> None:
        ranks = self._runtime.ranks
        if ranks.is_global_zero and not self._asked and self._own_seconds() - self.seconds() >= self._resolution:
            self._asked = True
            ranks.call_meeting()

    def _vote(self, event: Any) -> None:
        event.ballot["clock"] = self._own_seconds()

    def _take_first_ranks(self, event: Any) -> None:
        self._agreed, self._asked = event.ballots[0].get("clock", self._agreed), False

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_set_to": self.seconds(), "_since": None, "_agreed": None}
