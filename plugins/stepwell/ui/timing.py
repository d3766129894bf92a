"""What successive snapshots tell about time: the pace, where it goes, and whether the run is stuck."""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from collections.abc import Mapping
from statistics import median
from typing import Any

SAMPLES = 3000
PACE_SECONDS = 5.0
#: A run is stuck once nothing has moved for this many seconds, and this many times as long as is usual there.
STUCK_SECONDS = 5.0
STUCK_FACTOR = 5.0

_STAGES = {"sanity_check": "sanity check", "validation": "validation"}


class Timing:
    def __init__(self) -> None:
        self._samples: deque[tuple[str, str, str]] = deque(maxlen=SAMPLES)
        self._steps: deque[tuple[float, int]] = deque(maxlen=SAMPLES)
        self._spells: dict[tuple[str, str, str], deque[float]] = defaultdict(lambda: deque(maxlen=9))
        self._activity: tuple[str, str, str] | None = None
        self._moves = -1
        self._quiet = 0.0
        self._paused_at = float("-inf")
        self._now = 0.0

    def add(self, now: float, snapshot: Mapping[str, Any], batches: int | None = None) -> None:
        """An evaluation takes no steps, so its pace is that of its `batches`."""
        self._now = now
        if snapshot["paused"]:
            self._steps.clear()
            self._paused_at, self._activity = now, None
            return
        self._add_step(now, snapshot["global_step"] if batches is None else batches)
        machines = snapshot["machines"].values()
        active = snapshot["active"]
        moves = sum(sum(machine["total"].values()) for machine in machines)
        if moves != self._moves and self._activity is not None:
            self._spells[self._activity].append(self._quiet)
        self._moves, self._activity = moves, None
        if active:
            stage = next((_STAGES[name] for name in active[:-1] if name in _STAGES), "")
            self._activity = (active[-1], stage, snapshot["handler"] or "")
            self._samples.append(self._activity)
            # Not the innermost machine's own time: between two batches that is the whole epoch's.
            self._quiet = min(now - self._paused_at, *(machine["seconds"] for machine in machines))

    def _add_step(self, now: float, step: int) -> None:
        steps = self._steps
        if steps and step < steps[-1][1]:
            steps.clear()
        if not steps or step != steps[-1][1]:
            steps.append((now, step))
        while len(steps) > 2 and now - steps[1][0] > PACE_SECONDS:
            steps.popleft()

    @property
    def steps_per_second(self) -> float | None:
        if len(self._steps) < 2:
            return None
        (began, first), (changed, last) = self._steps[0], self._steps[-1]
        # A step that isn't overdue yet doesn't lower the pace, or that of slow steps would saw up and down.
        overdue = max(0.0, self._now - changed - (changed - began) / (len(self._steps) - 1))
        return (last - first) / (changed - began + overdue)

    @property
    def stuck_seconds(self) -> float | None:
        if self._activity is None:
            return None
        usual = median(self._spells.get(self._activity) or [0.0])
        return self._quiet if self._quiet > max(STUCK_SECONDS, STUCK_FACTOR * usual) else None

    def shares(self, most: int = 7) -> dict[str, Any]:
        """The places in which the latest samples found the run most often."""
        count = len(self._samples)
        places = [
            {"machine": machine, "stage": stage, "handler": handler, "share": seen / count}
            for (machine, stage, handler), seen in Counter(self._samples).most_common(most)
        ]
        return {"samples": count, "places": places}
