"""A batch that is run in several parts, one after another."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from stepwell_runtime.bus.events import Fields


class Parts:
    """What `Runtime.in_parts` was given. The loops call `run`."""

    def __init__(self, batches: Sequence[Any], weights: Sequence[float], join: Callable[[list[Any]], Any]) -> None:
        self.batches, self.weights, self.join = batches, weights, join
        #: The part that is running, or `None` before the first and after the last.
        self.index: int | None = None
        #: By owner, what is to be called after the last part. If a part fails, it goes away with this object.
        self.when_done: dict[Any, Any] = {}

    def run(self, fields: Fields, step: Callable[[int], Any]) -> list[Any]:
        """The results of `step(index)`, with each part in turn as the batch in hand."""
        whole, results = fields.batch, []
        try:
            for index, batch in enumerate(self.batches):
                self.index, fields.batch = index, batch
                results.append(step(index))
        finally:
            self.index, fields.batch = None, whole
        for finish in self.when_done.values():
            finish()
        return results
