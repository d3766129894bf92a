"""The side of `ModelCheckpoint` that takes its folder back when the run goes back."""

from __future__ import annotations

import os
from contextlib import suppress
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor

from stepwell import storage
from stepwell.checkpoints import LoadEvent
from stepwell.checkpoints.format import files
from stepwell.checkpoints.model_checkpoint.saving import CheckpointFiles, flaw_in
from stepwell.checkpoints.model_checkpoint.top_k import TopK
from stepwell.metrics import moments
from stepwell.orders import Slot
from stepwell.storage.atomic import Spare
from stepwell_runtime.api import Event, Order, RestoreEvent, RewindEvent, Runtime, TrainerStatus


class Spares:
    """Keeps the files that a point ranks, for as long as somebody holds that point. A copy of this has none."""

    def __init__(self) -> None:
        self._by_point: WeakKeyDictionary[Any, dict[str, Spare | None]] = WeakKeyDictionary()

    def note(self, point: Any, paths: list[str]) -> None:
        self._by_point[point] = dict.fromkeys(filter(storage.is_local, paths))

    def keep(self, path: str, connector: Any) -> None:
        """Call it before the file is removed or replaced."""
        wanting = [spares for spares in self._by_point.values() if path in spares and spares[path] is None]
        if wanting and path in connector.pending_paths:
            connector.wait()
        if wanting and os.path.isfile(path):
            spare = Spare(path)
            for spares in wanting:
                spares[path] = spare

    def put_back(self, point: Any, connector: Any) -> None:
        spares = self._by_point.get(point, {})
        for path, spare in spares.items():
            if spare is not None:
                self.keep(path, connector)
                spare.put_back()
                spares[path] = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Spares, ()


class CheckpointRewinding(CheckpointFiles):
    """After a rewind it saves the present state as a stopgap, and only then removes what was saved since the point."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self._forget_rewinds()

    def subscribe(self, trainer: Runtime) -> None:
        super().subscribe(trainer)
        self._forget_rewinds()
        if moments.fitting(trainer) and not trainer.fast_dev_run:
            handlers: dict[str, Any] = {"rewound": self._replace_abandoned, "teardown.ready": self._end_rewinds}
            if trainer.bus.subscribers("capture"):
                handlers["capture"] = self._note_point
            moments.listen(trainer, Order.PERSIST, handlers)
            moments.listen(trainer, Slot.PREPARE, {"checkpoint_loaded": self._note_shelf})

    def _forget_rewinds(self) -> None:
        self._spares = Spares()
        #: The top_k as a rewind found it, and the files that are to go once the loops have arrived.
        self._before_rewind: TopK | None = None
        self._abandoned: list[str] = []
        #: With all files kept, the step of each that this run has written. The top_k may know only the latest.
        self._steps: dict[str, int] = {}
        self._has_stopgap = False

    @property
    def _stopgap(self) -> str:
        return storage.join(self.dirpath, f"rewound-{self._top_k.run_id[:8]}{self.FILE_EXTENSION}")

    def _note_point(self, event: RewindEvent) -> None:
        if event.trainer.is_global_zero and self.save_top_k != -1:
            self._spares.note(event.point, self._top_k.kept())

    def _note_shelf(self, event: LoadEvent) -> None:
        self._before_rewind = self._top_k if event.rewinding else None

    def _begin(self, event: Any) -> None:
        trainer, before, loaded = event.trainer, self._before_rewind, self._loaded
        if before is not None and loaded and before.run_id == self._top_k.run_id:
            self._named = self._top_k.displaced = None  # This is no branch, and all earlier pruning is done.
            self._abandoned = moments.ask_rank_zero(trainer, partial(self._take_back, event, before))
        super()._begin(event)
        if loaded and trainer.is_global_zero:
            self._has_stopgap = storage.exists(self._stopgap)

    def _take_back(self, event: RestoreEvent, before: TopK) -> list[str]:
        """Brings back the files that were pruned since the point, and returns those that were written since."""
        top_k, step, connector = self._top_k, event.trainer.global_step, self._connector(event.trainer)
        if not connector.lease.held():
            return []
        self._spares.put_back(event.point, connector)
        known, abandoned = top_k.paths(), []
        for path in {*before.paths(), *self._steps, *self._abandoned} - {*before.borrowed}:
            saved_at = self._steps[path] if path in self._steps else _step_of(path)
            unlisted = self.save_top_k == -1 and path in self._steps and (saved_at < step or top_k.judged_at == step)
            if saved_at > step or not (path in known or unlisted):
                abandoned.append(path)
        # A file with a fixed name may have been replaced, and then isn't the one that had earned its place.
        if self.monitor is not None:
            staying = {path: score for path, score in top_k.best_k_models.items() if path not in abandoned}
            top_k.rank(staying, self.mode, self.save_top_k)
        elif top_k.best_model_path in abandoned:
            top_k.best_model_path = ""
        return abandoned

    def _replace_abandoned(self, event: Event) -> None:
        trainer, top_k, abandoned = event.trainer, self._top_k, self._abandoned
        if not abandoned or any(trainer.ranks.exchange(flaw_in(trainer), "whether to save")):
            return
        # Whoever resumes from last.ckpt by name is to find the present state there.
        path = top_k.last_model_path or self._stopgap
        super()._write(trainer, path, top_k, top_k, {})
        self._has_stopgap, self._abandoned = self._has_stopgap or path == self._stopgap, []
        for each in abandoned:
            self._steps.pop(each, None)
            self._prune(trainer, each)
        self._connector(trainer).wait()  # Their names are needed again.

    def _write(
        self, trainer: Runtime, path: str, without_it: TopK, with_it: TopK, validated: dict[str, Tensor]
    ) -> None:
        self._spares.keep(path, self._connector(trainer))
        super()._write(trainer, path, without_it, with_it, validated)
        if self.save_top_k == -1 and path != with_it.last_model_path:
            self._steps[path] = trainer.global_step
        if self._has_stopgap and with_it.has_sound and path in (with_it.last_model_path, *with_it.kept()):
            self._drop_stopgap(trainer)

    def _prune(self, trainer: Runtime, path: str) -> None:
        self._spares.keep(path, self._connector(trainer))
        super()._prune(trainer, path)

    def _drop_stopgap(self, trainer: Runtime) -> None:
        self._has_stopgap = False
        self._prune(trainer, self._stopgap)

    def _end_rewinds(self, event: Event) -> None:
        if self._has_stopgap and event.exception is None and event.trainer.state.status is TrainerStatus.RUNNING:
            self._drop_stopgap(event.trainer)
        self._forget_rewinds()


def _step_of(path: str) -> int:
    with suppress(FileNotFoundError, files.CheckpointError):
        return int(files.peek(path).get("global_step", 0))
    return 0
