"""What a loader's samplers carry from one pass to the next, such as indices that they shuffle in place."""

from __future__ import annotations

import copy
import math
import pickle
from collections import deque
from typing import Any

from stepwell.checkpoints.format.codec import storable
from stepwell_runtime.api import workers

_MOST_NUMBERS = 1 << 24


class SamplerAttributes:
    """Only those that are plain data, and that have changed since the loader was handed over."""

    def __init__(self, loader: Any) -> None:
        samplers = (each for each in workers.samplers_of(loader) if not workers.is_torchs(each))
        self._holders = [vars(each) for each in samplers if hasattr(each, "__dict__")]
        self._dataset = getattr(loader, "dataset", ())
        self._first = [self._pickles(each) for each in self._holders]

    def _pickles(self, holder: dict[str, Any]) -> dict[str, bytes]:
        """Quicker to make and to compare than copies. They never leave this process."""
        own = ((name, each) for name, each in holder.items() if each is not self._dataset)
        return {name: pickle.dumps(each) for name, each in own if _size(each) <= _MOST_NUMBERS and storable(each)}

    def changed(self) -> list[dict[str, Any]]:
        return [
            {name: pickle.loads(now) for name, now in self._pickles(holder).items() if now != first.get(name)}
            for holder, first in zip(self._holders, self._first, strict=True)
        ]

    def put_back(self, changed: list[dict[str, Any]]) -> None:
        for holder, first, now, saved in zip(self._holders, self._first, self.changed(), changed, strict=False):
            holder.update({name: pickle.loads(first[name]) for name in now.keys() & first.keys()})
            holder.update(copy.deepcopy(saved))


def _size(value: Any) -> float:
    """About how many numbers it holds. A generator is saved by others, and must stay the same object."""
    if isinstance(value, list | tuple | set | deque | dict):
        return len(value) * _size(next(iter(value.values() if isinstance(value, dict) else value), 0))
    if isinstance(shape := getattr(value, "shape", None), tuple):
        return math.prod(shape)
    return 1 if isinstance(value, int | float | str | None) else math.inf
