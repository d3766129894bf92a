"""How long each state of a run usually lasts, learnt from the machines' counters and the watchdog's samples."""

from __future__ import annotations

from collections import defaultdict, deque
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from stepwell_runtime.api import Machine, Runtime

_REMEMBERED = 32


class Activity(NamedTuple):
    """What has a usual duration. `forward` has one for each stage."""

    machine: str
    state: str
    stage: str | None


class Baselines:
    """Samples see only the slow passes. The counters tell how many quick ones went by unseen."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._seen: defaultdict[Activity, deque[float]] = defaultdict(lambda: deque(maxlen=_REMEMBERED))
        self.count_from_here()

    def count_from_here(self) -> None:
        """Passes of an earlier run, or from a checkpoint, have warmed nothing up."""
        self._before = {name: machine.total.completed for name, machine in list(self._runtime.bus.machines.items())}
        self._first_step = self._runtime.global_step

    def learn(self, activity: Activity, seconds: float) -> None:
        self._seen[activity].append(seconds)

    def usual(self, activity: Activity, active: list[Machine]) -> float | None:
        """The longest that `activity` ordinarily lasts, or `None` during its first pass."""
        machines = self._runtime.bus.machines
        passes = self._passes(active[-1])
        batches = [machine for machine in active if machine.kind == "batch"]
        if activity.machine == "fetch":
            batches.append(machines.get(f"{active[-1].fields.stage}_batch", active[-1]))
        for batch in batches:
            passes = min(passes, self._passes(batch))
            if batch.name == "train_batch" and self._runtime.global_step == self._first_step:
                return None  # A resumed loop brings its own counters along, after `count_from_here`.
        if passes <= 0:
            return None
        longest = sorted(self._seen[activity], reverse=True)
        # One outlier, such as a compilation or an earlier stall, mustn't make the watchdog deaf for good.
        return max(longest[passes > 2 :], default=0.0)

    def _passes(self, machine: Machine) -> int:
        still_open = machine.state == "completed" and machine.is_open
        return abs(machine.total.completed - self._before.get(machine.name, 0)) - still_open
