"""The plugin that makes a checkpoint from any moment resume to the same bits, or says why it can't."""

from __future__ import annotations

import copy
import time
import warnings
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_map_only

from stepwell.checkpoints import CheckpointEvent, Checkpoints, LoadEvent
from stepwell.checkpoints.contents import storable_position
from stepwell.checkpoints.experiment import is_finished
from stepwell.checkpoints.format import files
from stepwell.checkpoints.live import restored, snapshot
from stepwell.orders import Slot
from stepwell.recovery import gradients, lazy_copies, unfreezing
from stepwell.recovery.adjustments import Adjustments
from stepwell.recovery.kernels import unsaved_kernel_states
from stepwell.recovery.listeners import unknown_listeners
from stepwell.recovery.reentry import Reentry, users_callbacks
from stepwell.recovery.reset import Option
from stepwell.recovery.restore_points import RestorePoint, RestorePoints
from stepwell.recovery.rewinding import Rewinding
from stepwell.recovery.second_fit import IN_MEMORY, SecondFit
from stepwell.recovery.settings import changes, data_settings_of, settings_of, with_present_lengths
from stepwell.recovery.unsaved import warn_if_nothing_saves
from stepwell_runtime.api import Event, InexactEvent, MisconfigurationException, Order, RestoreEvent, Runtime, TrainerFn

KEY = "recovery"
_MOST_REWINDS = 32
_FINISHED = (
    "that run is finished, so reset_on_resume alone would train nothing (raise max_epochs or max_steps too, or give "
    "a new run a folder of its own)"
)


class Recovery:
    """Puts a restore point into each checkpoint, and puts it back on resume. Attach it after `Checkpoints`.

    With `resume="strict"`, a resume that can't be exact is refused instead of warned about. `reset_on_resume`
    names the parts of the state that a resume takes from the script instead of the checkpoint, once.
    """

    def __init__(self, resume: str = "warn", reset_on_resume: Option = None) -> None:
        if resume not in ("warn", "strict"):
            raise MisconfigurationException(f"resume={resume!r} is unknown. Give 'warn' or 'strict'.")
        self.resume = resume
        self._adjustments = Adjustments(reset_on_resume)
        self._points: RestorePoints | None = None
        self._settings: dict[str, str] = {}
        #: What was loaded, until the loops have arrived at its place.
        self._awaited: RestorePoint | None = None
        self._saved_settings: dict[str, str] = {}
        self._saved_groups: unfreezing.Groups = []
        #: How many parameter groups each optimizer had before training.
        self._made_with: list[int] = []
        self._reasons: list[str] = []
        self._path = ""
        self._may_complain = self._reloaded = self._finished = False
        #: Whether the reasons so far have had their warning, so that a later one can't wait for it.
        self._restored = False
        #: Where the last `fit` ended, for checkpoints that are taken afterwards.
        self._last: RestorePoint | None = None
        self._left_at: Any = None
        #: When the run went back, and to which progress. Files from before then that are further are abandoned.
        self._rewinds: list[tuple[float, Any]] = []

    def attach(self, runtime: Runtime) -> None:
        self._runtime = runtime
        on = partial(runtime.on, order=Order.PLACE, durable=True)
        checkpoints = runtime.require_plugin(Checkpoints, self)
        self._adjustments.subscribe(runtime)
        Rewinding(runtime, checkpoints)
        SecondFit(runtime, checkpoints, self._was_interrupted)
        on("checkpoint_search", warn_if_nothing_saves, order=Order.REPORT)
        on("going_back", self._forget_resume)
        on("checkpoint_loaded", self._take_point, order=Order.REPORT)
        on("restore.ready", self._add_groups)
        on("restore.processed", self._begin_fit)
        on("prepare_loader.completed", self._note_new_loader)
        on("resumed", self._arrive)
        on("inexact", self._hear_reason)
        on("checkpoint.processed", self._add_point, order=Order.PERSIST)
        on("teardown.ready", self._end_fit, order=Slot.RECOVER)

    # Saving.

    def _note_new_loader(self, event: Event) -> None:
        # A resume asks for the loaders once, as the data module then stands. Periodic reloading is redone later.
        self._reloaded = self._points is not None and not self._runtime.reload_dataloaders_every_n_epochs

    def _point(self) -> RestorePoint:
        position = self._runtime.position(TrainerFn.FITTING)
        if self._awaited is not None:
            return self._awaited
        if self._points is not None:
            if self._reloaded:
                self._settings = {**self._settings, **data_settings_of(self._runtime)}
            elif not self._runtime.reload_dataloaders_every_n_epochs:
                self._settings = with_present_lengths(self._settings, self._runtime)
            return self._points.pick(position)
        if self._last is not None:
            return self._last
        return RestorePoint(position, self._runtime.generators.read())

    def _add_point(self, event: CheckpointEvent) -> None:
        if self._rewinds:
            event.checkpoint[files.HEADER]["rewinds"] = self._rewinds
        if event.weights_only:
            return
        checkpoint, point = event.checkpoint, self._point()
        runtime, weights = self._runtime, checkpoint.get("state_dict", {})
        torn = checkpoint[files.HEADER]["torn"] = point.torn(weights)
        checkpoint["position"] = storable_position({**point.position, "torn": torn})
        checkpoint[KEY] = {
            "generators": point.generators,
            "gradients": point.gradients,
            "settings": self._settings,
            "switches": point.switches,
            "groups": self._saved_groups
            or unfreezing.added_groups(runtime.module, runtime.optimizers, self._made_with),
            **self._adjustments.record(),
        }
        weights.update({key: buffer for key, buffer in point.buffers.items() if key in weights})
        checkpoint["plugins"].update({key: state() for key, state in point.plugins.items()})
        checkpoint["callbacks"].update(point.callbacks)
        if point.schedulers is not None:
            checkpoint["lr_schedulers"], rates = point.schedulers
            for state, optimizer_rates in zip(checkpoint["optimizer_states"], rates, strict=True):
                for group, rate in zip(state["param_groups"], optimizer_rates, strict=True):
                    group["lr"] = rate

    def _end_fit(self, event: Event) -> None:
        lazy_copies.explain(event.exception)
        if self._points is not None:
            self._left_at = self._runtime.position(TrainerFn.FITTING)["machines"]
            self._last = _on_the_cpu(self._point())
            self._points.release()
        self._points = self._awaited = None
        self._may_complain = self._restored = False
        self._reasons, self._saved_settings, self._saved_groups = [], {}, []

    # Resuming.

    def _was_interrupted(self) -> bool:
        """Whether the next position is still the one at which the last `fit` was left."""
        return self._last is not None and (self._runtime.next_position or {}).get("machines") == self._left_at

    def _note_rewinds(self, header: dict[str, Any], rewinding: bool) -> None:
        if not rewinding:
            self._rewinds = list(header.get("rewinds", ()))
        elif "progress" in header:
            earlier = [each for each in self._rewinds if each[1] < header["progress"]]
            self._rewinds = [*earlier[-_MOST_REWINDS:], (time.time(), header["progress"])]

    def _forget_resume(self, event: Event) -> None:
        self._reasons, self._restored = [], False

    def _take_point(self, event: LoadEvent) -> None:
        if event.resuming:
            self._last = None
        if not (event.resuming and self._runtime.running):
            return
        checkpoint, self._path = event.checkpoint, event.path
        self._note_rewinds(checkpoint.get(files.HEADER, {}), event.rewinding)
        if event.rewinding:
            self._awaited = None
        self._finished = is_finished(self._runtime, checkpoint)
        left_out = self._adjustments.still_needed(event.left_out)
        self._reasons += [files.describe_left_out(left_out)] if left_out else []
        self._reasons += filter(None, [checkpoint.get(files.HEADER, {}).get("inexact")])
        if "position" not in checkpoint or KEY not in checkpoint:
            self._reasons.append(
                "it has no position or no generators, so training goes on from its counters with other random "
                "numbers (checkpoints that a Trainer saves from now on have both)"
            )
            return
        saved, position = checkpoint[KEY], checkpoint["position"]
        if position["torn"]:
            self._reasons.append(f"it was saved when {position['torn']} (resume from an earlier checkpoint)")
        self._reasons += filter(None, [position.get("inexact")])
        self._saved_settings, self._saved_groups = saved["settings"], saved["groups"]
        self._awaited = RestorePoint(
            position, saved["generators"], gradients=saved["gradients"], switches=saved["switches"]
        )
        states = checkpoint.get("callbacks") or {}
        keys = users_callbacks(self._runtime) & states.keys()
        self._awaited.callbacks = {key: snapshot(self._runtime, states[key]) for key in keys}

    def _add_groups(self, event: RestoreEvent) -> None:
        if event.point is not None:
            unfreezing.drop_groups(self._runtime, self._made_with)
            unfreezing.add_groups(self._runtime, self._saved_groups)
            self._saved_groups = []
        elif self._runtime.state.fn is TrainerFn.FITTING:
            self._made_with = [len(each.param_groups) for each in self._runtime.optimizers]
            self._adjustments.note_settings()
            unfreezing.add_groups(self._runtime, self._saved_groups)
            self._saved_groups = []
            self._reasons += self._adjustments.before_loading(self._saved_settings)

    def _begin_fit(self, event: RestoreEvent) -> None:
        runtime = self._runtime
        if runtime.state.fn is not TrainerFn.FITTING:
            return
        rewinding, self._last = event.point is not None, None
        in_memory = self._awaited is not None and self._path == IN_MEMORY
        reasons = list(dict.fromkeys(self._reasons if rewinding or in_memory or self._adjustments.resumes else ()))
        if not rewinding:  # What a handler has changed before a rewind, it means to keep.
            self._settings = settings_of(runtime)
            reasons += changes(self._adjustments.after_loading(self._saved_settings), self._settings)
        if self._awaited is not None:
            reasons += dict.fromkeys([*runtime.data.obstacles(), *unsaved_kernel_states(runtime.module)])
        self._may_complain = self._awaited is not None or bool(reasons)
        if in_memory and changes(self._saved_settings, self._settings):
            # Whoever changes a setting between two calls expects other bits.
            reasons = [each for each in reasons if each.startswith("it was saved when")]
            self._may_complain = bool(reasons)
        if self._finished and any("reset_on_resume" in each for each in reasons):
            reasons.append(_FINISHED)
        self._restored = True
        if reasons:
            self._complain("; ".join(reasons))
        self._points = points = self._points or RestorePoints(runtime)
        points.begin({} if self._awaited is None else self._awaited.switches)
        if self._awaited is not None:
            Reentry(runtime, self._awaited.position, self._awaited.callbacks)
            # The start hooks on the way in may change these, so they are put back once more on arrival.
            self._awaited.buffers = points.buffers.copy()
            states = {key: snapshot(runtime, plugin.state_dict()) for key, plugin in points.changing_plugins.items()}
            self._awaited.plugins = {key: partial(snapshot, runtime, state) for key, state in states.items()}

    def _hear_reason(self, event: InexactEvent) -> None:
        if not self._restored and self._runtime.state.fn is TrainerFn.FITTING:
            self._reasons.append(event.reason)  # The checkpoint is still being loaded.
        else:
            self._complain(event.reason)

    def _complain(self, reasons: str) -> None:
        if self._may_complain:
            self._may_complain = False
            message = f"Resuming from {self._path} can't give the same bits as an unbroken run: {reasons}."
            if self.resume == "strict":
                raise MisconfigurationException(f"{message} To go on all the same, leave out resume='strict'.")
            warnings.warn(message, stacklevel=1)

    def _arrive(self, event: Event) -> None:
        runtime, point, points = self._runtime, self._awaited, self._points
        if point is None or points is None:
            return
        if unknown := unknown_listeners(runtime, point.position):
            self._complain(
                f"{', '.join(unknown)} had yet to hear its last signal, and no handler has that name now (subscribe "
                "it again, with name= if it was renamed)"
            )
        points.buffers.put_back(point.buffers)
        for key, state in point.plugins.items():
            points.changing_plugins[key].load_state_dict(restored(state()))
        gradients.put_back(runtime, point.gradients)
        runtime.generators.write(point.generators)
        self._awaited = None
        points.arrived(point.position, point.gradients)


def _on_the_cpu(point: RestorePoint) -> RestorePoint:
    """`point` as plain data that holds no device memory, and can be pickled."""

    def moved(value: Any) -> Any:
        return tree_map_only(Tensor, lambda tensor: tensor.detach().cpu(), value)

    plugins: dict[str, Any] = {key: partial(copy.copy, moved(state())) for key, state in point.plugins.items()}
    position, buffers, callbacks, kept = moved((point.position, point.buffers, point.callbacks, point.gradients))
    position, samples = storable_position(position), moved(point.samples)
    return replace(
        point, position=position, buffers=buffers, plugins=plugins, callbacks=callbacks, gradients=kept, samples=samples
    )
