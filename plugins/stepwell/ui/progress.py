"""How far a run has got, by its snapshots, and how long the rest will take."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping
from typing import Any

_STAGES = {"validate": "validation", "test": "test", "predict": "predict"}
#: The estimate rests on this many seconds, so that it takes in validations and saves.
_WINDOW = 3600


class Progress:
    def __init__(self) -> None:
        #: In the epoch, or for an evaluation in all of its loaders.
        self.batches_done = 0
        self.batches: int | None = None
        #: From 0 to 1, or `None` for a run without a known end.
        self.share: float | None = None
        #: The seconds that the run has worked, without its pauses, and the share that it had done by then.
        self._seen: deque[tuple[float, float]] = deque(maxlen=_WINDOW)
        self._worked = 0.0
        self._running_at: float | None = None

    def add(self, now: float, snapshot: Mapping[str, Any]) -> None:
        before = self.share
        if snapshot["fn"] in _STAGES:
            self._count_evaluation(snapshot, _STAGES[snapshot["fn"]])
        else:
            self._count_training(snapshot)
        self._worked += 0.0 if self._running_at is None or snapshot["paused"] else now - self._running_at
        self._running_at = None if snapshot["paused"] else now
        if self.share is None or (before is not None and self.share < before) or "restore" in snapshot["active"]:
            self._seen.clear()
        elif before is not None and self.share > before:
            if len(self._seen) > 2 and self._seen[-1][0] - self._seen[-2][0] < 1:
                self._seen.pop()
            self._seen.append((self._worked, self.share))

    def _count_training(self, snapshot: Mapping[str, Any]) -> None:
        self.batches_done = snapshot["machines"]["train_batch"]["current"]["completed"]
        self.batches = snapshot["batches_per_epoch"]
        within = min(1.0, self.batches_done / self.batches) if self.batches else 0.0
        shares = [
            done / limit
            for done, limit in (
                (snapshot["epoch"] + within, snapshot["max_epochs"]),
                (snapshot["global_step"], snapshot["max_steps"]),
            )
            if limit
        ]
        self.share = min(1.0, max(shares)) if shares else None

    def _count_evaluation(self, snapshot: Mapping[str, Any], stage: str) -> None:
        machines, sizes = snapshot["machines"], snapshot.get("evaluation_batches") or [None]
        loader, batch = machines[f"{stage}_loader"], machines[f"{stage}_batch"]
        # Until this call's pass has begun, the counters are an earlier call's.
        if machines[stage]["total"]["ready"] > snapshot.get("passes_before", {}).get(stage, 0):
            earlier = sum(size or 0 for size in sizes[: loader["current"]["completed"]])
            within = 0 if loader["state"] in ("idle", "completed") else batch["current"]["completed"]
            self.batches_done = max(self.batches_done, earlier + within)
        self.batches = None if None in sizes else sum(sizes)
        self.share = min(1.0, self.batches_done / self.batches) if self.batches else None

    @property
    def seconds_left(self) -> float | None:
        if len(self._seen) < 2:
            return None
        (began, first), (changed, last) = self._seen[0], self._seen[-1]
        return max(0.0, (1 - last) * (changed - began) / (last - first))
