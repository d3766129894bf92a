"""The side of `ModelCheckpoint` that names, ranks and writes files."""

from __future__ import annotations

import copy
import dataclasses
import logging
import math
import warnings
from collections.abc import Mapping
from functools import partial
from typing import Any, cast

from torch import Tensor

from stepwell import storage
from stepwell.checkpoints import soundness
from stepwell.checkpoints.model_checkpoint import folders, scored_weights
from stepwell.checkpoints.model_checkpoint.settings import CheckpointFolder
from stepwell.checkpoints.model_checkpoint.top_k import TopK
from stepwell.loggers.lookup import loggers_of
from stepwell.metrics import Metrics, moments, scores
from stepwell.metrics.ranks import agreed
from stepwell.orders import Slot
from stepwell_runtime.api import MisconfigurationException, Runtime, overridden

log = logging.getLogger("stepwell")

_UNSOUND = "unsound"


class CheckpointFiles(CheckpointFolder):
    """Keeps the best checkpoints and the last. It knows nothing of when to save."""

    #: For each file that may still be being written, the state without it. Replaced, never changed.
    _unconfirmed: Mapping[str, TopK] = {}

    def _save(self, trainer: Runtime, judge: bool = True) -> bool:
        """Writes the files that this step is owed. False if it has had its turn already."""
        top_k, step = self._top_k, trainer.global_step
        judge = judge and self.save_top_k != 0 and top_k.judged_at != step
        last = bool(self.save_last) and top_k.last_at != step
        if not (judge or last):
            return False
        soundness.declare_due(trainer)
        trainer.bus.send("checkpoint_due")
        self._forget_dropped(trainer)
        top_k, before = self._top_k, copy.copy(self._top_k)
        found = self._connector(trainer).lease.held(), flaw_in(trainer)
        said = trainer.ranks.exchange(found, "whether to save")
        if not all(held for held, _ in said):
            return True
        metrics, flaw = self._metrics(trainer), next((each for _, each in said if each), None)
        # Without the version counter, the file at stake may be another run's.
        aside = flaw is not None and (top_k.has_sound or not self.enable_version_counter)
        if flaw is not None:
            self._warn(trainer, flaw, aside)
        if aside:
            self._save_aside(trainer, metrics, judge, last)
            return True
        source = self._score_source(trainer) if judge else None
        early = judge and not self._is_scored(trainer, source)
        earlier_last = top_k.last_model_path, top_k.last_at
        # A run that resumes from the first file won't hear this signal again, so that file must know of both.
        try:
            if flaw is None and not top_k.has_sound and top_k.best_k_models:
                # The run has recovered, and any sound file is worth more than those that it has.
                worst = scores.worst_score(self.mode)
                top_k.rank(dict.fromkeys(top_k.best_k_models, worst), self.mode, self.save_top_k)
            path = (self._await_score if early else self._admit)(trainer, metrics) if judge else None
            if flaw is None and (last or path is not None):
                top_k.has_sound = True
            if last:
                name, own = self.CHECKPOINT_NAME_LAST, top_k.last_model_path
                if "{" in name or not folders.holds(self.dirpath, own):
                    top_k.last_model_path = self._free_path(trainer, metrics, name, own, taken=path)
                top_k.last_at = step
        except BaseException:
            self._top_k = before
            raise
        without_last = dataclasses.replace(top_k, last_model_path=earlier_last[0], last_at=earlier_last[1])
        validated: dict[str, Tensor] = {}
        if source == "validation" and not early:
            validated, self._scored = self._scored, {}
        if path is not None:
            self._write(trainer, path, before, without_last, validated)
            if top_k.displaced is not None:
                self._prune(trainer, top_k.displaced[0])
        if last and top_k.last_model_path != path:
            self._write(trainer, top_k.last_model_path, without_last, top_k, {})
            self._prune(trainer, earlier_last[0])
        if last or path is not None:
            self._tell_loggers(trainer)
        return True

    def _forget_dropped(self, trainer: Runtime) -> None:
        """If a write was given up and the run has gone on, the file that it was to replace has its place again."""
        unconfirmed, self._unconfirmed = self._unconfirmed, {}
        if not unconfirmed:
            return
        connector = self._connector(trainer)
        connector.wait()
        for path in moments.ask_rank_zero(trainer, lambda: connector.dropped_paths & unconfirmed.keys()):
            connector.dropped_paths.discard(path)
            now, without = self._top_k, unconfirmed[path]
            if path == now.last_model_path:
                self._top_k = dataclasses.replace(now, last_model_path=without.last_model_path, last_at=None)
            else:
                kept = {name: getattr(now, name) for name in ("last_model_path", "last_at", "validated_at")}
                self._top_k = dataclasses.replace(without, judged_at=now.judged_at, **kept)

    def _save_aside(self, trainer: Runtime, metrics: dict[str, Any], judge: bool, last: bool) -> None:
        """Saves an unsound state so that it replaces no sound file, and takes no place in the ranking."""
        top_k, before, wanted = self._top_k, copy.copy(self._top_k), last or self.monitor is None
        keeps_all = judge and self.save_top_k == -1
        if judge:
            top_k.judged_at, top_k.awaits_score = trainer.global_step, False
        if judge and self.monitor is not None:
            score = top_k.current_score = scores.read_score(metrics, self.monitor)
            wanted = wanted or keeps_all or (score is not None and top_k.admits(score, self.mode))
        if last:
            top_k.last_at = trainer.global_step
        if keeps_all and self.enable_version_counter:
            self._write(trainer, self._free_path(trainer, metrics, None), before, top_k, {})
        elif wanted:
            top_k.unsound_path = self._free_path(trainer, metrics, _UNSOUND, top_k.unsound_path)
            self._write(trainer, top_k.unsound_path, before, top_k, {})

    def _warn(self, trainer: Runtime, flaw: str, aside: bool) -> None:
        if trainer.is_global_zero and not self._warned:
            self._warned = True
            outcome = (
                f"The sound checkpoints in {self.dirpath} are kept, and ckpt_path='auto' continues from those"
                if aside
                else f"This run has no sound checkpoint in {self.dirpath} to continue from"
            )
            warnings.warn(
                f"The state to be saved at step {trainer.global_step} is unsound: {flaw}. {outcome}. "
                "To stop at the first non-finite value, pass terminate_on_nan=True.",
                stacklevel=1,
            )

    def _score_source(self, trainer: Runtime) -> str | None:
        """The machine in whose passes `monitor` is logged, if that is known yet."""
        if self.monitor is None or self.monitor in ("epoch", "step"):
            return "train_batch"
        own = trainer.require_plugin(Metrics, self).source_of(self.monitor)
        return next(filter(None, trainer.ranks.exchange(own, f"where {self.monitor!r} is logged")), None)

    def _is_scored(self, trainer: Runtime, source: str | None) -> bool:
        """Whether the present value of `monitor` was earned by the present weights."""
        if source == "validation":
            return self._top_k.validated_at == moments.batches_done(trainer)
        if source == "train_epoch":
            return bool(trainer.machine("train_epoch").state == "completed")
        return source is not None or self._top_k.validated_at is not None or not any(trainer.num_val_batches)

    def _await_score(self, trainer: Runtime, metrics: dict[str, Any]) -> str | None:
        """Puts off the ranking until there is a new score. If all files are kept, names an unranked one."""
        top_k = self._top_k
        top_k.judged_at, top_k.awaits_score, top_k.displaced = trainer.global_step, True, None
        if self.save_top_k != -1:
            return None
        path = self._free_path(trainer, metrics, None)
        if path in top_k.best_k_models:  # A fixed name, with the version counter off.
            staying = {each: score for each, score in top_k.best_k_models.items() if each != path}
            top_k.rank(staying, self.mode, self.save_top_k)
        top_k.unscored = path, trainer.global_step
        return path

    def _metrics(self, trainer: Runtime) -> dict[str, Any]:
        return agreed(trainer, metrics_of(trainer), self.monitor, self)

    def _write(
        self, trainer: Runtime, path: str, without_it: TopK, with_it: TopK, validated: dict[str, Tensor]
    ) -> None:
        """Saves, with any `validated` weights. If that raises, the state becomes the one that matches the disk."""
        taken = trainer.machine("checkpoint").total
        completed, swap = taken.completed, None
        if validated:  # After all others, which put in the state that training goes on from.
            put = partial(scored_weights.put_into_file, validated)
            swap = trainer.on("checkpoint.processed", put, order=Slot.SCORED_WEIGHTS, durable=True, this_run=True)
        try:
            self._save_checkpoint(trainer, path)
            if trainer.bus.subscribers("output_error"):
                self._unconfirmed = {**self._unconfirmed, path: without_it}
        except BaseException:
            self._top_k = without_it if taken.completed == completed else with_it
            if taken.completed == completed:
                self._scored = validated or self._scored
            raise
        finally:
            if swap is not None:
                swap.remove()

    def _admit(self, trainer: Runtime, metrics: dict[str, Any]) -> str | None:
        """Enters the present weights in the state, if they are to be kept, and returns their path."""
        top_k, keeps_all, score = self._top_k, self.save_top_k == -1, None
        # A file of this very step, from before its validation, gives way to one with the score.
        unscored = top_k.unscored[0] if top_k.unscored and top_k.unscored[1] == trainer.global_step else ""
        top_k.judged_at, top_k.awaits_score, top_k.unscored = trainer.global_step, False, None
        if self.monitor is not None:
            score = top_k.current_score = self._score(trainer, metrics, self.monitor)
            if score is None or not top_k.admits(score, self.mode):
                self._report(trainer, score, None)
                return self._free_path(trainer, metrics, None) if keeps_all and not unscored else None
        leaving = top_k.kth_best_model_path if self.monitor else "" if keeps_all else top_k.best_model_path
        leaving = unscored or leaving
        path = self._free_path(trainer, metrics, None, own=leaving)
        if path in top_k.best_k_models:
            leaving = path
        top_k.displaced = (leaving, top_k.best_k_models.get(leaving)) if leaving not in ("", path) else None
        if score is None:
            top_k.best_model_path = path
        else:
            staying = {each: value for each, value in top_k.best_k_models.items() if each != leaving}
            top_k.rank({**staying, path: score}, self.mode, self.save_top_k)
        self._report(trainer, score, path)
        return path

    def _score(self, trainer: Runtime, metrics: dict[str, Any], monitor: str) -> Tensor | None:
        score = scores.read_score(metrics, monitor)
        if score is None:
            problem = scores.not_logged(self, monitor, metrics)
            if self.save_top_k != -1:
                raise MisconfigurationException(problem)
            warnings.warn(problem, stacklevel=1)
        return score

    def _free_path(
        self, trainer: Runtime, metrics: dict[str, Any], template: str | None, own: str = "", taken: str | None = None
    ) -> str:
        """The first version of the name that is nobody's, or that is `own` and may be replaced."""
        return moments.ask_rank_zero(trainer, partial(self._find_path, trainer, metrics, template, own, taken))

    def _find_path(
        self, trainer: Runtime, metrics: dict[str, Any], template: str | None, own: str, taken: str | None
    ) -> str:
        path, version = self.format_checkpoint_name(metrics, template), self.STARTING_VERSION
        while self.enable_version_counter and path != own:
            # Pending paths first: a file leaves them only once it is on disk.
            if not (path == taken or path in self._connector(trainer).pending_paths or storage.exists(path)):
                break
            if template == _UNSOUND and self._top_k.wrote(path):
                break  # The state that this run resumed from is older than that file, and doesn't know it.
            path, version = self.format_checkpoint_name(metrics, template, version), version + 1
        return path

    def _save_checkpoint(self, trainer: Runtime, filepath: str) -> None:
        if overridden(trainer, "save_checkpoint"):
            cast(Any, trainer).save_checkpoint(filepath, self.save_weights_only)
        else:
            self._connector(trainer).save(filepath, self.save_weights_only, background=True, together=True)
            self._writes.begun(self._connector(trainer))

    def _tell_loggers(self, trainer: Runtime) -> None:
        for logger in loggers_of(trainer) if trainer.is_global_zero else ():
            if overridden(logger, "after_save_checkpoint"):
                self._connector(trainer).wait()
                logger.after_save_checkpoint(self)

    def _report(self, trainer: Runtime, score: Tensor | None, path: str | None) -> None:
        if self.verbose:
            scored = "" if score is None else f"{self.monitor!r} is {float(score):.5g}, "
            outcome = "not among the best" if path is None else f"saving {path!r}"
            log.info("Epoch %d, global step %d: %s%s.", trainer.current_epoch, trainer.global_step, scored, outcome)


def flaw_in(trainer: Runtime) -> str | None:
    """Why training couldn't go on from the present state, if so."""
    name = soundness.non_finite_now(trainer.module, trainer.optimizers)
    return trainer.torn if name is None else f"{name} holds nan or inf"


def metrics_of(trainer: Runtime) -> dict[str, Any]:
    """What a name or `monitor` can refer to. Logged values are floats, but these two are counts."""
    logged = {} if (plugin := trainer.find_plugin(Metrics)) is None else plugin.callback_metrics
    metrics: dict[str, Any] = {"epoch": trainer.current_epoch, "step": max(trainer.global_step - 1, 0), **logged}
    return {**metrics, **{name: int(metrics[name]) for name in ("epoch", "step") if math.isfinite(metrics[name])}}
