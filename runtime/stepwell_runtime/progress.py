"""The counters that machines move and loops save."""

from __future__ import annotations

import copy
import dataclasses
from dataclasses import dataclass, field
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


@dataclass
class Tally(BaseProgress):
    """How many passes have reached each state."""

    ready: int = 0
    started: int = 0
    processed: int = 0
    completed: int = 0

    def set(self, count: int) -> None:
        self.ready = self.started = self.processed = self.completed = count

    def state_dict(self) -> dict[str, Any]:
        return dict(self.__dict__)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.set(state["completed"])
        for name in COUNTED:
            if name in state:
                setattr(self, name, state[name])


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
