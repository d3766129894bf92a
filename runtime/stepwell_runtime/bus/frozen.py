"""A copy of an event that stays as it is, for a handler that hears it later."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from stepwell_runtime.bus.events import Event
from stepwell_runtime.tensors import map_tensors

#: A larger tensor is shared, since a copy would cost the step more than the handler was meant to.
LARGEST_COPY = 2**20
_COUNTERS = ("global_step", "current_epoch", "training", "validating", "testing", "predicting", "sanity_checking")
_METRICS = ("callback_metrics", "logged_metrics", "progress_bar_metrics")
#: Live objects of the run, which may hold all of its data.
_SHARED = ("loader", "options", "point")


class _TrainerThen:
    """The counters and metrics as they were. All else is the live trainer's."""

    def __init__(self, trainer: Any) -> None:
        own = {name: getattr(trainer, name) for name in _COUNTERS}
        metrics = {name: dict(found) for name in _METRICS if isinstance(found := getattr(trainer, name, 0), Mapping)}
        vars(self).update(own, **metrics, state=copy.copy(trainer.state), _live=trainer)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_live"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._live, name, value)


def frozen(event: Event) -> tuple[Event, int]:
    """The copy, and the bytes of the tensors that it keeps alive."""
    held = 0

    def keep(tensor: Tensor) -> Tensor:
        nonlocal held
        held += (size := tensor.numel() * tensor.element_size())
        return tensor.detach().clone() if size <= LARGEST_COPY else tensor.detach()

    kept, signal = object.__new__(type(event)), event._signal
    bus = SimpleNamespace(runtime=_TrainerThen(event.trainer))
    kept._signal = SimpleNamespace(name=signal.name, machine=signal.machine, state=signal.state, bus=bus)  # type: ignore[assignment]
    fields = {name: getattr(event, name) for name in event.FIELDS}
    kept._values = tuple(each if name in _SHARED else map_tensors(keep, each) for name, each in fields.items())
    kept._module, kept._fields, kept.exception, kept.resumed = event.module, None, event.exception, event.resumed
    return kept, held
