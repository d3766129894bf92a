"""Telling the user of a run that has become NaN, and that nothing is healing."""

from __future__ import annotations

import math
import warnings

from stepwell.checkpoints import soundness
from stepwell.events import Event
from stepwell.healing.rollback import RollBack
from stepwell.metrics import Metrics
from stepwell.orders import Slot
from stepwell.plugin import Runtime, fixed_name


class NanWarning:
    """Warns once. It looks only at an epoch's end, a validation or a save, and so costs a step nothing."""

    def __init__(self, way_out: str = "pass Trainer(heal=True). To stop at it, pass terminate_on_nan=True") -> None:
        self._warned, self._way_out = False, way_out

    def attach(self, runtime: Runtime) -> None:
        soundness.declare_due(runtime)
        for signal in ("validation.ready", "train_epoch.processed", "checkpoint_due"):
            runtime.on(signal, self._check, order=Slot.BEFORE_PLACE, durable=True)

    @fixed_name("NanWarning._check")
    def _check(self, event: Event) -> None:
        runtime = event.trainer
        if self._warned or not runtime.machine("train").is_open or not runtime.is_global_zero:
            return
        if runtime.find_plugin(RollBack) is None and (sign := _sign_of_nan(runtime)):
            self._warned = True
            warnings.warn(
                f"Training has become NaN by step {runtime.global_step}: {sign}. To go back and leave out the batch "
                f"that caused it, {self._way_out}.",
                stacklevel=1,
            )


def _sign_of_nan(runtime: Runtime) -> str | None:
    if (metrics := runtime.find_plugin(Metrics)) is not None:
        for key, value in metrics.glance().items():
            if math.isnan(value) and "loss" in key.lower() and metrics.source_of(key) == "train_batch":
                return f"{key!r} is nan"
    weight = soundness.values_of(soundness.telltale(each for each in runtime.module.parameters() if each.requires_grad))
    return "the weights hold nan" if weight is not None and weight.isnan().any() else None
