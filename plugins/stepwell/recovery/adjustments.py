"""What a resume does about a script that has changed: it says so, or with `reset_on_resume` takes up the change."""

from __future__ import annotations

import logging
import warnings
from functools import partial
from typing import Any

from stepwell.checkpoints import LoadEvent
from stepwell.recovery import optimizer_settings, reset
from stepwell.recovery.optimizer_settings import Settings
from stepwell.recovery.rescheduling import Rescheduling
from stepwell.recovery.second_fit import IN_MEMORY
from stepwell.recovery.settings import OPTIMIZERS, SCHEDULERS, data_settings_of
from stepwell_runtime.api import Event, Order, RunEvent, Runtime, TrainerFn

log = logging.getLogger("stepwell")


class Adjustments:
    """A part of `Recovery`. It keeps the optimizers' settings and the option that go into each checkpoint."""

    def __init__(self, option: reset.Option) -> None:
        self._labels = reset.labels_of(option)
        #: Those of the state in hand: until a checkpoint is loaded, its own.
        self._record: dict[str, Any] = {"optimizer_settings": [], "reset": self._labels}
        self._forget()

    def _forget(self) -> None:
        self._configured: list[Settings] = []
        self._checkpoint: dict[str, Any] | None = None
        self._rescheduling: Rescheduling | None = None
        self._due: set[str] = set()
        self._dropped: tuple[str, ...] = ()
        self._path, self._named, self._setting_up = "", None, False

    def subscribe(self, runtime: Runtime) -> None:
        self._runtime = runtime
        on = partial(runtime.on, order=Order.PLACE, durable=True)
        on("run.ready", self._note_request)
        on("checkpoint_loaded", self._drop_parts)
        on("teardown.ready", self._end_fit)

    @property
    def resumes(self) -> bool:
        """Whether the present `fit` has read a checkpoint."""
        return bool(self._path)

    def record(self) -> dict[str, Any]:
        return self._record

    def still_needed(self, left_out: list[str]) -> list[str]:
        return [place for place in left_out if not place.startswith(self._dropped)]

    def _note_request(self, event: RunEvent) -> None:
        if event.options.fn is TrainerFn.FITTING:
            asked = event.options.ckpt_path
            self._named, self._setting_up = None if asked in (None, "auto", "last") else asked, True

    def _drop_parts(self, event: LoadEvent) -> None:
        if not (event.resuming and self._setting_up) or event.path == IN_MEMORY:
            return
        saved = event.checkpoint.get("recovery", {})
        self._record = {"optimizer_settings": saved.get("optimizer_settings", []), "reset": saved.get("reset", {})}
        self._checkpoint, self._path = event.checkpoint, event.path
        self._due = {part for part, label in self._labels.items() if self._record["reset"].get(part) != label}
        self._dropped = reset.drop(self._runtime, event.checkpoint, self._due)

    def note_settings(self) -> None:
        """Call it when the optimizers are as the script has made them."""
        self._configured = optimizer_settings.as_configured(self._runtime)

    def before_loading(self, saved_settings: dict[str, str]) -> list[str]:
        """Readies the optimizers' part of the checkpoint, and returns the reasons for which the resume is inexact."""
        runtime, checkpoint, present = self._runtime, self._checkpoint, self._configured
        self._checkpoint, self._setting_up = None, False
        saved = [] if checkpoint is None else self._record["optimizer_settings"]
        self._record = {"optimizer_settings": present, "reset": self._labels}
        if checkpoint is None:
            return []
        kinds = saved_settings[OPTIMIZERS].strip("[]").replace("'", "").split(", ") if saved_settings else None
        same_kinds = kinds in (None, [type(each).__name__ for each in runtime.optimizers] or [""])
        groups = [state.get("param_groups", []) for state in checkpoint["optimizer_states"]]
        known = saved or list(map(optimizer_settings.evident_in, groups))
        changes = list(map(optimizer_settings.changed, known, present, groups)) if same_kinds else []
        schedulers = str([type(each.scheduler).__name__ for each in runtime.lr_scheduler_configs])
        if any(changes) or not same_kinds or saved_settings.get(SCHEDULERS, schedulers) != schedulers:
            # The script has changed once more since the reset.
            self._due |= self._labels.keys() & reset.OPTIMIZATION
        self._tell()
        if not self._due.isdisjoint(reset.OPTIMIZATION):
            self._rescheduling = Rescheduling(runtime, self._due, saved, present)
            self._rescheduling.edit(checkpoint, kinds)
            return []
        if same_kinds and len(known) == len(present):
            self._record["optimizer_settings"] = list(map(optimizer_settings.in_effect, known, present))
        return optimizer_settings.reason(known, present, changes)

    def _tell(self) -> None:
        if self._due:
            log.info("Reset on this resume: %s.", ", ".join(sorted(self._due)))
        # The script's settings are in effect either way.
        if kept := sorted(self._labels.keys() - self._due - {"optimizer_settings"}):
            message = (
                f"{self._path} is from a run that had the same reset_on_resume, so {', '.join(kept)} isn't reset "
                f"again. To reset it once more, give it a new label, as in reset_on_resume={{{kept[0]!r}: 'stage 2'}}."
            )
            if self._named is None:
                log.info("%s", message)
            else:
                warnings.warn(message, stacklevel=1)

    def after_loading(self, saved_settings: dict[str, str]) -> dict[str, str]:
        """Finishes the resets, and returns the saved settings that the present ones must still agree with."""
        excused = set(data_settings_of(self._runtime)) if "data" in self._due else set()
        if self._rescheduling is not None:
            self._rescheduling.catch_up()
            excused |= {OPTIMIZERS, SCHEDULERS}
        return {name: value for name, value in saved_settings.items() if name not in excused}

    def _end_fit(self, event: Event) -> None:
        if self._configured:
            optimizer_settings.note_use(self._runtime, self._configured)
        self._forget()
