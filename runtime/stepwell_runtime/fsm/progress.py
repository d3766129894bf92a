"""The counters that machines move and loops save."""

from __future__ import annotations

import copy
import dataclasses
from dataclasses import dataclass, field
from operator import add, sub
from typing import Any, ClassVar

COUNTED = ("ready", "started", "processed", "completed")


@dataclass
class BaseProgress:
    """A dataclass that, as an attribute of a `Loop`, is saved and restored with it."""

    def state_dict(self) -> dict[str, Any]:
        """A copy of the fields, as plain dicts."""
        values = {each.name: getattr(self, each.name) for each in dataclasses.fields(self)}
        return {
            name: value.state_dict() if isinstance(value, BaseProgress) else copy.deepcopy(value)
            for name, value in values.items()
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Takes over the values in `state`. Nested counters change in place, since machines hold on to them."""
        for name, value in state.items():
            present = getattr(self, name, None)
            if isinstance(present, BaseProgress):
                present.load_state_dict(value)
            else:
                setattr(self, name, copy.deepcopy(value))


class Odometer:
    """A machine's own count, which only ever follows its moves. A pass that nobody hears moves two of the numbers."""

    def __init__(self) -> None:
        #: The passes that have got to `ready`, and to `processed`.
        self.begun = self.worked = 0
        #: Those of them that are still there, or that got no further.
        self.unstarted = self.uncompleted = 0

    def read(self) -> tuple[int, int, int, int]:
        return self.begun, self.begun - self.unstarted, self.worked, self.worked - self.uncompleted


def _count(index: int) -> Any:
    def read(tally: Tally) -> int:
        return tally._offsets[index] + tally._odometer.read()[index]

    def read_completed(tally: Tally) -> int:  # The loops ask for this one on every batch.
        return tally._offsets[index] + tally._odometer.worked - tally._odometer.uncompleted

    def write(tally: Tally, count: int) -> None:
        tally._offsets[index] = count - tally._odometer.read()[index]

    return property(read_completed if COUNTED[index] == "completed" else read, write)


@dataclass(init=False)
class Tally(BaseProgress):
    """How many passes have reached each state. While it follows a machine's odometer, it moves with that."""

    ready: int = _count(0)
    started: int = _count(1)
    processed: int = _count(2)
    completed: int = _count(3)

    def __init__(self, ready: int = 0, started: int = 0, processed: int = 0, completed: int = 0) -> None:
        self._offsets = [ready, started, processed, completed]
        self._odometer = Odometer()

    def follow(self, odometer: Odometer) -> None:
        counts = self.state_dict()
        self._odometer = odometer
        self.load_state_dict(counts)

    def set(self, count: int) -> None:
        self._offsets = [count - moved for moved in self._odometer.read()]

    def state_dict(self) -> dict[str, Any]:
        return dict(zip(COUNTED, map(add, self._offsets, self._odometer.read()), strict=True))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        counts = (state.get(name, state["completed"]) for name in COUNTED)
        self._offsets = list(map(sub, counts, self._odometer.read()))


@dataclass
class Progress(BaseProgress):
    """A machine's passes: in `total` over the whole run, in `current` within the enclosing pass."""

    SAVED: ClassVar[tuple[str, ...]] = COUNTED

    total: Tally = field(default_factory=Tally)
    current: Tally = field(default_factory=Tally)

    def state_dict(self) -> dict[str, Any]:
        return {
            "total": {name: getattr(self.total, name) for name in self.SAVED},
            "current": {name: getattr(self.current, name) for name in self.SAVED},
        }

    def follow(self, odometer: Odometer) -> None:
        self.total.follow(odometer)
        self.current.follow(odometer)

    def count(self, *states: str) -> None:
        """Counts a move to each of `states` that no odometer has."""
        for tally in (self.total, self.current):
            for state in states:
                setattr(tally, state, getattr(tally, state) + 1)

    def restart(self) -> None:
        """Begins a new enclosing pass."""
        self.current.set(0)


@dataclass
class BatchProgress(Progress):
    """Batches, and whether the loader has run out."""

    is_last_batch: bool = False

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "is_last_batch": self.is_last_batch}

    def restart(self) -> None:
        super().restart()
        self.is_last_batch = False


@dataclass
class ShortProgress(Progress):
    """Passes of which only the beginning and the end are saved."""

    SAVED = ("ready", "completed")


@dataclass
class ZeroGradProgress(Progress):
    SAVED = ("ready", "started", "completed")


@dataclass
class OptimizerProgress(BaseProgress):
    step: ShortProgress = field(default_factory=ShortProgress)
    zero_grad: ZeroGradProgress = field(default_factory=ZeroGradProgress)


@dataclass
class OptimizationProgress(BaseProgress):
    optimizer: OptimizerProgress = field(default_factory=OptimizerProgress)
    #: How many of this batch's optimizers are done.
    optimizer_position: int = 0

    @property
    def optimizer_steps(self) -> int:
        return self.optimizer.step.total.completed
