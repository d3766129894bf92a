"""Measuring each stage's time, and ending training when its time is up."""

from __future__ import annotations

import logging
import re
from collections.abc import Mapping
from datetime import timedelta
from time import monotonic
from typing import Any

from stepwell.hooks import Callback
from stepwell.metrics import moments
from stepwell.metrics.scores import check_choice
from stepwell_runtime.api import STEP_ENDS, Event, MisconfigurationException, Order, Runtime, fixed_name

log = logging.getLogger("stepwell")

#: The stage that each machine's passes are timed as.
_STAGES = {
    "train": "train",
    "sanity_check": "sanity_check",
    "validation": "validate",
    "test": "test",
    "predict": "predict",
}


class Timer(Callback):
    """Asks for a stop at the first end of a step, or of an epoch, after `duration` of training.

    `duration` is "DD:HH:MM:SS", a `timedelta` or a dict of its arguments. With `None`, this only measures.
    """

    #: Time that a rewind has cost is spent all the same.
    keep_on_rewind = True
    _going_back = False

    def __init__(
        self,
        duration: str | timedelta | Mapping[str, float] | None = None,
        interval: str = "step",
        verbose: bool = True,
    ) -> None:
        super().__init__()
        check_choice("interval", interval, "step", "epoch")
        #: In seconds.
        self.duration = None if duration is None else _seconds(duration)
        self.interval, self.verbose = interval, verbose
        self._starts: dict[str, float] = {}
        self._ends: dict[str, float] = {}
        #: The training time before this run, and in all at the latest check.
        self._earlier = self._checked = 0.0
        self._loaded = self._asked = False

    def start_time(self, stage: str = "train") -> float | None:
        """When the stage last began, by `time.monotonic`."""
        return self._starts.get(_checked_stage(stage))

    def end_time(self, stage: str = "train") -> float | None:
        """When the stage last ended, by `time.monotonic`. `None` while it runs."""
        return self._ends.get(_checked_stage(stage))

    def time_elapsed(self, stage: str = "train") -> float:
        """The seconds of the stage's present or last pass. Training's include validation, and those before a resume."""
        start, end = self.start_time(stage), self.end_time(stage)
        earlier = self._earlier if stage == "train" else 0.0
        return earlier if start is None else earlier + (monotonic() if end is None else end) - start

    def time_remaining(self, stage: str = "train") -> float | None:
        return None if self.duration is None else self.duration - self.time_elapsed(stage)

    def state_dict(self) -> dict[str, Any]:
        elapsed = {stage: self.time_elapsed(stage) for stage in _STAGES.values()}
        return {"version": 1, "time_elapsed": elapsed, "checked": self._checked}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._earlier = state_dict.get("time_elapsed", {}).get("train", 0.0)
        self._checked, self._loaded = state_dict.get("checked", self._earlier), True
        self._starts.pop("train", None)

    def subscribe(self, trainer: Runtime) -> None:
        for machine in _STAGES:
            ends = {f"{machine}.{state}": self._end for state in ("processed", "failed", "suspended")}
            moments.listen(trainer, Order.PLACE, {f"{machine}.ready": self._start, **ends})
        if moments.fitting(trainer):
            moments.listen(trainer, Order.DECIDE, {"train.started": self._begin, "restore.ready": self._note_restore})
            if self.duration is not None:
                signals = STEP_ENDS if self.interval == "step" else ("train_epoch.completed",)
                moments.listen(trainer, Order.DECIDE, dict.fromkeys(signals, self._check))

    def _note_restore(self, event: Any) -> None:
        self._going_back = event.point is not None

    @fixed_name("{cls}._start")
    def _start(self, event: Event) -> None:
        if event.machine == "train" and self._going_back and "train" in self._starts:
            self._ends.pop("train", None)
            return
        if event.machine == "train" and not self._loaded:
            self._earlier = self._checked = 0.0
        if not (event.machine == "validation" and event.trainer.sanity_checking):
            self._starts[_STAGES[event.machine]] = monotonic()
            self._ends.pop(_STAGES[event.machine], None)

    @fixed_name("{cls}._end")
    def _end(self, event: Event) -> None:
        if _STAGES[event.machine] in self._starts:
            self._ends.setdefault(_STAGES[event.machine], monotonic())

    @fixed_name("{cls}._begin")
    def _begin(self, event: Event) -> None:
        loaded, self._loaded, self._asked = self._loaded, False, False
        if loaded:
            # A periodic checkpoint holds no request to stop, so that a run with more time can go on from it.
            self._ask_if_over(event.trainer)

    @fixed_name("{cls}._check")
    def _check(self, event: Event) -> None:
        self._checked = self._earlier + monotonic() - self._starts["train"]
        self._ask_if_over(event.trainer)

    def _ask_if_over(self, trainer: Runtime) -> None:
        if not trainer.is_global_zero:
            return  # One clock counts: the one that checkpoints hold.
        # Once is enough, since a request that comes before the minimums waits for them.
        if self.duration is not None and self._checked >= self.duration and not self._asked:
            trainer.should_stop = self._asked = True
            if self.verbose:
                log.info("The time for training, %s, is up. Stopping.", timedelta(seconds=self.duration))


def _checked_stage(stage: str) -> str:
    check_choice("stage", stage, *_STAGES.values())
    return str(stage)


def _seconds(duration: Any) -> float:
    length = duration
    if isinstance(duration, str) and (match := re.fullmatch(r"(\d+):(\d\d?):(\d\d?):(\d\d?)", duration.strip())):
        length = dict(zip(("days", "hours", "minutes", "seconds"), map(int, match.groups()), strict=True))
    try:
        seconds = (timedelta(**length) if isinstance(length, Mapping) else length).total_seconds()
    except (AttributeError, TypeError, ValueError, OverflowError):
        seconds = -1
    if seconds < 0:
        raise MisconfigurationException(
            f"{duration!r} isn't a length of time. Give 'DD:HH:MM:SS', a timedelta, or a dict such as {{'hours': 2}}."
        )
    return float(seconds)
