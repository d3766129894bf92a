"""One call of `fit` under the launcher.

A finished fit is saved just before its end hooks. Restoring it is then a resume like any other, with no batch left:
the hooks that open and close things are heard in pairs, and what the end hooks do is done again.
"""

from __future__ import annotations

import logging
from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING, Any

import torch

from stepwell.checkpoints import CheckpointEvent, Checkpoints, LoadEvent
from stepwell.checkpoints.model_checkpoint.save_timer import SaveTimer
from stepwell.checkpoints.writers import Writers
from stepwell.launcher import choice, identity, lightning_ranks, sources, trials
from stepwell.launcher.attributes import Attributes
from stepwell.launcher.choice import tell
from stepwell.launcher.outputs import Outputs
from stepwell.launcher.rollbacks import RollBacks
from stepwell.launcher.saves import Saves
from stepwell.launcher.store import Fit
from stepwell.orders import Slot
from stepwell_runtime.api import (
    STEP_ENDS,
    Event,
    MisconfigurationException,
    Order,
    RestoreEvent,
    RunOptions,
    Runtime,
    Suspension,
    TrainerFn,
    TrainerStatus,
    fixed_name,
)

if TYPE_CHECKING:
    from stepwell.launcher.start import Start

log = logging.getLogger("stepwell")

#: The key of the launcher's state among a checkpoint's plugins, and of what all ranks share among its own keys.
KEY = "Launcher"
#: The time between saves is this many times what the last one took, within these seconds.
_REST, _SHORTEST_GAP, _LONGEST_GAP = 100, 2.0, 1800.0


class Fitting:
    def __init__(self, runtime: Runtime, start: Start, thread: str, options: RunOptions) -> None:
        self._runtime, self._start, self._thread, self._options = runtime, start, thread, options
        self._connector = runtime.require_plugin(Checkpoints, "stepwell run")
        #: Only the first rank has it.
        self._fit: Fit | None = None
        self._attributes: Attributes | None = None
        #: What all ranks share of the state that is being resumed, and this rank's own, until the loops are there.
        self._saved: dict[str, Any] = {}
        self._own: dict[str, Any] = {}
        self._timer: SaveTimer | lightning_ranks.Countdown = SaveTimer()
        self._blocked = 0.0
        self._saving = self._finished = self._warned = False
        self._on = on = partial(runtime.on, durable=True, this_run=True)
        on("setup.completed", self._find, order=Slot.BEFORE_PLACE)
        on("restore.completed", self._begin, order=Slot.PREPARE)

    # Resuming.

    def _find(self, event: Event) -> None:
        runtime, start, found = self._runtime, self._start, None
        self._writers = self._connector.writers
        if runtime.ranks.world_size > 1 and type(self._writers) is Writers:
            self._writers, self._timer = lightning_ranks.Replicas(runtime), lightning_ranks.Countdown()
        if runtime.ranks.is_global_zero:
            settings, inputs = identity.settings_of(runtime, self._options), identity.files_of(runtime, self._options)
            self._fit = choice.choose(start, self._thread, settings, torch.initial_seed(), inputs)
            start.store.write(self._fit)
            folder = start.store.path_of(self._fit)
            found = folder, max(Saves.listed(folder), default=0)
        folder, serial = runtime.ranks.broadcast(found)  # type: ignore[misc]
        self._saves, self._outputs = Saves(runtime, self._writers, folder, serial), Outputs(runtime, folder)
        if not serial or (loaded := self._saves.read()) is None:
            return
        self._saved, self._own = loaded.checkpoint.pop(KEY), loaded.checkpoint["plugins"].pop(KEY)
        # With other limits there may be more to train.
        self._finished = self._saved["finished"] and self._saved["limits"] == self._limits()
        self._connector.continue_from(loaded)
        self._on("checkpoint_loaded", self._follow_files, order=Slot.AFTER_PLACE, once=True)
        self._on("restore.ready", self._put_files_back, order=Slot.DISARM, once=True)
        self._on("resumed", self._arrive, order=Slot.AFTER_PLACE, once=True)

    def _limits(self) -> list[Any]:
        return [getattr(self._runtime, name) for name in identity.LIMITS]

    def _follow_files(self, event: LoadEvent) -> None:
        self._outputs.follow(self._saved["outputs"], event.checkpoint)

    def _put_files_back(self, event: Event) -> None:
        self._outputs.put_back(self._saved["outputs"], self._saved["serial"])

    def _check_loaders(self, event: Event) -> None:
        fit, refused = self._fit, False
        if fit is not None and not self._runtime.reload_dataloaders_every_n_epochs:
            loaders = identity.loaders_of(self._runtime)
            other_data = bool(self._saved) and loaders not in (fit.loaders, self._saved["loaders"])
            if not (refused := other_data and not self._start.accept_changes):
                fit.loaders = loaders
        if bool(self._saved) and self._runtime.ranks.broadcast(refused):
            # The weights have been loaded by now, so it is too late to start afresh.
            raise MisconfigurationException(
                "The training data changed after this fit was interrupted. To start afresh, give `stepwell run` the "
                "option --fresh. To go on from the saved state all the same, give it --accept-changes."
            )

    def _begin(self, event: RestoreEvent) -> None:
        if event.point is not None:
            return
        runtime, on = self._runtime, self._on
        self._attributes = Attributes(runtime)
        if self._start.heal:
            RollBacks(runtime, self._attributes)
        self._outputs.note_saved(None)
        on(f"{runtime.fit_loop.name}.ready", self._check_loaders, order=Slot.PREPARE, once=True)
        if self._saved:
            self._connector.used_paths[TrainerFn.FITTING] = self._saved["ckpt_path"]
            if self._fit is not None:
                verb = "Restoring a fit that had finished" if self._finished else "Going on with an interrupted fit"
                tell(f"{verb}, at step {runtime.global_step}.")
        self._timer.subscribe(runtime, KEY)
        self._timer.set(monotonic() + self._gap())
        for signal in STEP_ENDS:
            on(signal, self._after_step, order=Slot.CONSOLE_CLOSE, name_only=True)
        on("checkpoint.ready", self._note_checkpoint)
        # While the restore points are still there, and before the trainer's own auto-save.
        on("teardown.ready", self._save_if_interrupted, order=Slot.BEFORE_RECOVER)
        runtime.bus.around(runtime.fit_loop.name, self._train, order=Order.PLACE, this_run=True)

    def _arrive(self, event: Event) -> None:
        assert self._attributes is not None
        runtime, own, self._own = self._runtime, self._own, {}
        self._attributes.unpack(own["attributes"], self._outputs.renamed)
        trials.report_again(runtime, self._saved["reported"])
        if own["should_stop"] or (self._finished and not runtime.fit_loop.skip):
            runtime.should_stop = True
        if own["lost"]:
            reason = f"{', '.join(own['lost'])} changed in training, and can't be pickled (keep plain data there)"
            runtime.bus.signal("inexact").announce((reason,))

    # Saving.

    def freeze(self) -> Callable[[], dict[str, Any]]:
        if self._attributes is None:
            return dict
        return partial(self.state, self._attributes.mark(self._runtime.bus.resume_state.unit == "validation"))

    def state(self, marks: list[tuple[Any, Any]]) -> dict[str, Any]:
        if not self._saving or self._attributes is None:
            return {}
        with self._attributes.as_at(marks):
            packed, lost = self._attributes.pack()
        return {"attributes": packed, "lost": lost, "should_stop": self._runtime.should_stop and not marks}

    def _gap(self) -> float:
        if self._start.save_every is not None:
            return self._start.save_every
        return min(max(_REST * (self._blocked + self._saves.seconds), _SHORTEST_GAP), _LONGEST_GAP)

    @fixed_name("Launcher._after_step")
    def _after_step(self, event: Event) -> None:
        self._outputs.note_saved(self._saves.serial)
        if self._timer.is_due(self._runtime, began := monotonic()) and not self._own:
            self._connector.wait()
            self._save(background=True)
            self._blocked = monotonic() - began
            self._timer.set(monotonic() + self._gap())

    def _train(self, event: Event, work: Callable[[], Any]) -> Any:
        result = work()
        if not self._finished:
            self._connector.wait()
            self._finished = True
            self._save()
        return result

    def _save_if_interrupted(self, event: Event) -> None:
        runtime, writers = self._runtime, self._writers
        interrupted = event.exception is not None or runtime.state.status is TrainerStatus.SUSPENDED
        trained = runtime.global_step or runtime.machine("train_batch").total.completed
        if isinstance(writers, lightning_ranks.Replicas):
            writers.in_step = isinstance(event.exception, Suspension)
        self._outputs.note_saved(self._saves.serial)
        in_parts = getattr(writers, "saves_in_parts", False)
        if interrupted and trained and not (self._finished or self._own) and (writers.intact or in_parts):
            try:
                self._connector.wait()
            except Exception as error:
                log.error("%s", error)
            self._save()
            if writers.intact:  # A launcher may kill the first rank as soon as another has ended.
                runtime.ranks.exchange(None, "the state is saved")

    def _note_checkpoint(self, event: CheckpointEvent) -> None:
        if event.path is not None and self._saves.serial:
            self._outputs.note_new(event.path, self._saves.serial)

    def _save(self, background: bool = False) -> None:
        """The script would have run without these saves, so one that fails doesn't end it."""
        runtime, saves = self._runtime, self._saves
        self._guarded(saves.wait)
        self._outputs.note_saved(saves.serial)
        self._saving = True
        try:
            with runtime.generators.untouched():
                checkpoint = self._guarded(self._connector.dump)
        finally:
            self._saving = False
        if checkpoint is None:
            return
        outputs = self._guarded(self._outputs.keep) or {}
        checkpoint[KEY] = {
            "serial": saves.serial + 1,
            "finished": self._finished,
            "limits": self._limits(),
            "outputs": outputs,
            "reported": trials.reported(runtime),
            "loaders": identity.loaders_of(runtime),
            "ckpt_path": self._connector.used_paths.get(TrainerFn.FITTING),
        }
        if self._writers.intact:
            written = partial(self._written, runtime.global_step, outputs)
            self._guarded(partial(saves.write, checkpoint, background, self._finished, written))
        else:
            self._guarded(partial(saves.write_part, checkpoint))
            self._guarded(partial(self._record, runtime.global_step))

    def _written(self, step: int, outputs: dict[str, Any]) -> None:
        self._record(step)
        self._outputs.prune(outputs)

    def _record(self, step: int | None) -> None:
        if (fit := self._fit) is not None:
            fit.step, fit.code = step, {**sources.imported(self._start.began), **fit.code}
            self._start.store.write(fit)
            if written := sources.changed(fit.inputs):
                fit.inputs = {path: digest for path, digest in fit.inputs.items() if path not in written}
                self._start.store.forget_written(fit.start)

    def _guarded(self, work: Callable[[], Any]) -> Any:
        try:
            return work()
        except Exception as error:
            if not self._warned:
                self._warned = True
                tell(f"The state can't be saved, so an interruption would lose the work since the last save: {error!r}")
            return None

    def end(self, outcome: str) -> None:
        if self._fit is not None:
            self._guarded(self._saves.wait)
            self._fit.outcome = outcome
            self._guarded(partial(self._record, self._fit.step))
