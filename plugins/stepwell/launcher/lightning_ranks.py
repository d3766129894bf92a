"""Saving together with ranks that Lightning has started. They hold no meetings, and their runtime has one writer."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from stepwell.checkpoints.format import files, parts
from stepwell.checkpoints.format.codec import Decoder
from stepwell.checkpoints.search import Loaded
from stepwell.checkpoints.writers import Write, Writers
from stepwell_runtime.api import Runtime

#: Under these, a rank's optimizers hold only a slice of the state, which only Lightning's own files put together.
_SHARDING = {"FSDPStrategy", "ModelParallelStrategy"}
_MOST_STEPS = 100


def is_sharded(runtime: Any) -> bool:
    strategy = getattr(getattr(runtime, "trainer", None), "strategy", None)
    return any(each.__name__ in _SHARDING for each in type(strategy).__mro__)


class Replicas(Writers):
    """The first rank writes the file, with each other rank's own part in it."""

    saves_in_parts = True

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        #: False once this rank has failed, since the others may be waiting in another collective.
        self.in_step = True

    @property
    def leads(self) -> bool:
        return self._runtime.ranks.is_global_zero

    @property
    def intact(self) -> bool:
        return self.in_step

    def find(self, search: Callable[[bool], Loaded | None], weights_only: bool) -> Loaded | None:
        """All see the same files, and so come to the same one."""
        if (loaded := search(weights_only)) is not None:
            others, rank = loaded.checkpoint.pop(parts.RANKS, []), self._runtime.ranks.global_rank
            if 0 < rank <= len(others):
                parts.apply(loaded.checkpoint, others[rank - 1])
        return loaded

    def part_of(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        return parts.part_of(checkpoint, dict(self._runtime.module.named_buffers()))

    def store(self, checkpoint: dict[str, Any], path: str, write: Write, together: bool) -> None:
        own = None if self.leads else files.encode(self.part_of(checkpoint), True, self._runtime, quiet=True)
        gathered = self._runtime.ranks.exchange(own, "saving the state")
        if self.leads:
            write({**checkpoint, parts.RANKS: Decoder(unpickle=False).decode(gathered[1:])}, path)


class Countdown:
    """As `SaveTimer`. Every so many steps, all ranks learn what the first one's clock says."""

    def __init__(self) -> None:
        self._due, self._looked, self._steps, self._left = math.inf, -math.inf, 1, 1

    def subscribe(self, trainer: Runtime, key: str) -> None:
        pass

    def set(self, due: float) -> None:
        self._due, self._left, self._steps = due, 1, 1

    def is_due(self, trainer: Runtime, now: float) -> bool:
        self._left -= 1
        if self._left:
            return False
        fitting = (self._due - now) * self._steps / max(now - self._looked, 1e-9)
        own = now >= self._due, int(max(1, min(fitting, 2 * self._steps, _MOST_STEPS)))
        due, self._steps = trainer.ranks.exchange(own, "whether to save")[0]
        self._looked, self._left = now, self._steps
        return due
