"""Saving checkpoints as training goes, and keeping the best of them."""

from __future__ import annotations

import copy
import dataclasses
import logging
import math
import os
import uuid
import warnings
from collections.abc import Mapping
from datetime import timedelta
from time import monotonic
from typing import Any

from torch import Tensor

from stepwell.callbacks import filenames, folders, moments, saving_options, scores
from stepwell.callbacks.gated import Gated, deciding_hook
from stepwell.callbacks.shelf import OnShelf, Shelf
from stepwell.checkpoints import LoadEvent, SearchEvent, storage
from stepwell_runtime.errors import MisconfigurationException
from stepwell_runtime.events import Event
from stepwell_runtime.limits import switch, whole_number
from stepwell_runtime.signatures import overridden
from stepwell_runtime.subscription import Order

log = logging.getLogger("stepwell")


class ModelCheckpoint(Gated):
    """Saves after each validation or epoch, and keeps the latest file or the `save_top_k` best by `monitor`.

    docs/checkpoints.md describes the arguments.
    """

    CHECKPOINT_JOIN_CHAR = "-"
    CHECKPOINT_EQUALS_CHAR = "="
    CHECKPOINT_NAME_LAST = "last"
    FILE_EXTENSION = ".ckpt"
    STARTING_VERSION = 1
    #: One that keeps only the latest file, and was given no interval, never goes longer than this without saving.
    LONGEST_GAP = timedelta(minutes=30)

    best_k_models = OnShelf()
    best_model_path = OnShelf()
    best_model_score = OnShelf()
    kth_best_model_path = OnShelf()
    kth_value = OnShelf()
    current_score = OnShelf()
    last_model_path = OnShelf()

    def __init__(
        self,
        dirpath: str | os.PathLike[str] | None = None,
        filename: str | None = None,
        monitor: str | None = None,
        verbose: bool = False,
        save_last: bool | str | None = None,
        save_top_k: int = 1,
        save_weights_only: bool = False,
        mode: str = "min",
        auto_insert_metric_name: bool = True,
        every_n_train_steps: int | None = None,
        train_time_interval: timedelta | None = None,
        every_n_epochs: int | None = None,
        save_on_train_epoch_end: bool | None = None,
        enable_version_counter: bool = True,
        **unsupported: Any,
    ) -> None:
        super().__init__()
        saving_options.refuse_others(unsupported)
        scores.check_choice("mode", mode, "min", "max")
        scores.check_choice("save_last", save_last, True, False, None, "link")
        scores.check_choice("save_on_train_epoch_end", save_on_train_epoch_end, True, False, None)
        if filename is not None:
            filenames.check_template(filename)
        self.save_top_k = whole_number("save_top_k", save_top_k, -1, ", where -1 keeps all")
        if monitor is not None:
            scores.check_monitor(monitor)
        elif self.save_top_k > 1:
            raise MisconfigurationException(
                f"save_top_k={save_top_k} needs a metric to rank by. Give a monitor, or monitor='step' with "
                "mode='max' to keep the latest files."
            )
        if not isinstance(dirpath, str | os.PathLike | None):
            raise MisconfigurationException(f"dirpath={dirpath!r} isn't a path. Give a folder, or a URL of fsspec.")
        saving_options.check_intervals(every_n_train_steps, every_n_epochs, train_time_interval)
        self._no_interval = every_n_train_steps is None and every_n_epochs is None and train_time_interval is None
        self.every_n_train_steps = every_n_train_steps or 0
        self.every_n_epochs = 1 if self._no_interval else every_n_epochs or 0
        self.train_time_interval = train_time_interval
        self.dirpath: Any = None if dirpath is None else storage.normalize(dirpath)
        self.filename, self.monitor, self.mode, self.verbose = filename, monitor, mode, verbose
        self.save_last, self.save_on_train_epoch_end = save_last, save_on_train_epoch_end
        self.save_weights_only = switch("save_weights_only", save_weights_only)
        self.auto_insert_metric_name = switch("auto_insert_metric_name", auto_insert_metric_name)
        self.enable_version_counter = switch("enable_version_counter", enable_version_counter)
        self._shelf = Shelf()
        self._default_dirpath: str | None = None
        self._loaded = self._searched = False
        #: The file that the user named to resume from.
        self._named: str | None = None
        self._due = math.inf

    @property
    def state_key(self) -> str:
        names = ("monitor", "mode", "every_n_train_steps", "every_n_epochs", "train_time_interval")
        return self._generate_state_key(**{name: getattr(self, name) for name in names})

    def state_dict(self) -> dict[str, Any]:
        own = {"version": 1, "monitor": self.monitor, "dirpath": self.dirpath, "passed": dict(self._passed)}
        return {**own, **self._shelf.state_dict()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._shelf, self._loaded = Shelf.from_state_dict(state_dict), True
        self._passed = dict(state_dict.get("passed", {}))

    def format_checkpoint_name(
        self, metrics: Mapping[str, Any], filename: str | None = None, ver: int | None = None
    ) -> str:
        """The path for a checkpoint with these metrics, "epoch" and "step" among them. One that is missing reads 0."""
        join = self.CHECKPOINT_JOIN_CHAR
        equals = self.CHECKPOINT_EQUALS_CHAR if self.auto_insert_metric_name else None
        name = filenames.fill(filename or self.filename or f"{{epoch}}{join}{{step}}", metrics, equals)
        name += ("" if ver is None else f"{join}v{ver}") + self.FILE_EXTENSION
        return name if self.dirpath is None else storage.join(self.dirpath, name)

    def subscribe(self, trainer: Any) -> None:
        self._searched, self._named = False, None
        moments.listen(trainer, Order.PERSIST, {"checkpoint_search": self._offer})
        if not moments.fitting(trainer) or trainer.fast_dev_run:
            return
        moments.listen(trainer, Order.PLACE, {"setup.processed": self._choose_folder})
        handlers: dict[str, Any] = {
            "checkpoint_loaded": self._note_source,
            "restore.processed": self._begin,
            "train_batch.completed": self._after_batch,
            "validation.completed": self._after_validation,
            "train_epoch.completed": self._after_epoch,
            "train.completed": self._after_training,
        }
        moments.listen(trainer, Order.PERSIST, handlers)

    # Beginning a run.

    def _choose_folder(self, event: Event) -> None:
        if self.dirpath in (None, self._default_dirpath):
            trainer = event.trainer
            folder = storage.normalize(trainer.log_dir or trainer.default_root_dir)
            self.dirpath = self._default_dirpath = storage.join(folder, "checkpoints")
        else:
            self.dirpath = storage.normalize(self.dirpath)

    def _offer(self, event: SearchEvent) -> None:
        if event.wanted == "best":
            event.paths.extend(filter(None, [self.best_model_path]))
            return
        self._searched = True
        self._choose_folder(event)
        for folder in self._own_folders():
            event.paths.extend(path for path in storage.files_in(folder) if path.endswith(self.FILE_EXTENSION))

    def _own_folders(self) -> list[str]:
        """Where this run's files may be. A logger begins in a new version, before the checkpoint is found."""
        return [self.dirpath, *(folders.other_versions(self.dirpath) if self.dirpath == self._default_dirpath else [])]

    def _note_source(self, event: LoadEvent) -> None:
        if self._searched:
            self._choose_folder(event)  # The logger may have gone back to the checkpoint's version.
        else:
            self._named = storage.normalize(event.path)

    def _begin(self, event: Event) -> None:
        if not self._loaded and event.trainer.global_step == 0:
            self._shelf, self._passed = Shelf(), {}
        shelf = self._shelf
        shelf.run_id = shelf.run_id or uuid.uuid4().hex
        if self._named is not None:
            known = [*shelf.best_k_models, shelf.best_model_path, shelf.last_model_path, *(shelf.displaced or ())[:1]]
            elsewhere = [path for path in known if path and not folders.holds(self.dirpath, path)]
            shelf.borrowed = tuple(dict.fromkeys([*shelf.borrowed, self._named, *elsewhere]))
        self._take_stock(event.trainer)
        self._loaded = False
        self._wind_clock()

    def _take_stock(self, trainer: Any) -> None:
        """Squares the state with the disk: a kill may have come before a write or a prune, and users delete files."""
        shelf = self._shelf
        kept = shelf.best_k_models if self.monitor else dict.fromkeys(filter(None, [shelf.best_model_path]))
        found = {path: score for path, score in kept.items() if storage.exists(path)}
        displaced, shelf.displaced = shelf.displaced, None
        if displaced is not None and shelf.wrote(displaced[0]):
            if len(found) < len(kept):
                found = {displaced[0]: displaced[1], **found}
            else:
                self._prune(trainer, displaced[0])
        if self.monitor:
            ranked = {path: score for path, score in found.items() if score is not None and math.isfinite(score)}
            shelf.rank(ranked, self.mode, self.save_top_k)
        else:
            shelf.best_model_path = next(iter(found), "")
        if shelf.last_model_path and not storage.exists(shelf.last_model_path):
            shelf.last_model_path, shelf.last_at = "", None

    # Deciding when.

    def _wind_clock(self) -> None:
        rolling = self._no_interval and self.monitor is None and self.save_top_k == 1
        interval = self.LONGEST_GAP if rolling else self.train_time_interval
        self._due = math.inf if interval is None else monotonic() + interval.total_seconds()

    def _after_batch(self, event: Event) -> None:
        if self.every_n_train_steps:
            step = event.trainer.global_step
            if step and step % self.every_n_train_steps == 0 and self._may_act(event.trainer, "on_train_batch_end"):
                self._save(event.trainer)
        elif monotonic() >= self._due and self._may_act(event.trainer, "on_train_batch_end"):
            self._save(event.trainer)
            if self._no_interval:
                # The save at the epoch's end is still wanted, even if it comes at this very step.
                self._shelf.judged_at = self._shelf.last_at = None

    def _after_validation(self, event: Event) -> None:
        trainer = event.trainer
        if trainer.sanity_checking:
            return
        self._shelf.validated_at = moments.batches_done(trainer)
        # One that ends the epoch waits for the schedulers and the epoch's own metrics.
        if self._epoch_counts(trainer) and not (self.save_on_train_epoch_end or moments.epoch_data_ended(trainer)):
            self._save(trainer)

    def _after_epoch(self, event: Event) -> None:
        trainer = event.trainer
        if not self._epoch_counts(trainer):
            return
        validated = self._shelf.validated_at == moments.batches_done(trainer)
        if self.save_on_train_epoch_end or validated:
            self._save(trainer)
        elif self.save_on_train_epoch_end is None:
            if not any(trainer.num_val_batches):
                self._save(trainer)
            elif moments.epoch_cut_short(trainer):
                self._save(trainer, judge=self._has_new_score(trainer))

    def _after_training(self, event: Event) -> None:
        self._save(event.trainer, judge=False)

    def _epoch_counts(self, trainer: Any) -> bool:
        due = self.every_n_epochs > 0 and (trainer.current_epoch + 1) % self.every_n_epochs == 0
        return due and self._may_act(trainer, deciding_hook(trainer, self.save_on_train_epoch_end))

    def _has_new_score(self, trainer: Any) -> bool:
        """False if the score is still that of an earlier validation, and so of other weights."""
        if self.monitor is None:
            return True
        score, before = scores.read_score(_metrics_of(trainer), self.monitor), self.current_score
        return score is not None and (before is None or float(score) != float(before))

    # Saving.

    def _save(self, trainer: Any, judge: bool = True) -> None:
        shelf, step, before = self._shelf, trainer.global_step, copy.copy(self._shelf)
        judge = judge and self.save_top_k != 0 and shelf.judged_at != step
        last = bool(self.save_last) and shelf.last_at != step
        if not (judge or last):
            return
        metrics = _metrics_of(trainer)
        earlier_last = shelf.last_model_path, shelf.last_at
        # A run that resumes from the first file won't hear this signal again, so that file must know of both.
        try:
            path = self._admit(trainer, metrics) if judge else None
            if last:
                if not folders.holds(self.dirpath, shelf.last_model_path):
                    shelf.last_model_path = self._free_path(trainer, metrics, self.CHECKPOINT_NAME_LAST, taken=path)
                shelf.last_at = step
        except BaseException:
            self._shelf = before
            raise
        without_last = dataclasses.replace(shelf, last_model_path=earlier_last[0], last_at=earlier_last[1])
        if path is not None:
            self._write(trainer, path, before, without_last)
            if shelf.displaced is not None:
                self._prune(trainer, shelf.displaced[0])
        if last and shelf.last_model_path != path:
            self._write(trainer, shelf.last_model_path, without_last, shelf)
            self._prune(trainer, earlier_last[0])
        self._wind_clock()

    def _write(self, trainer: Any, path: str, without_it: Shelf, with_it: Shelf) -> None:
        """Saves. If that raises, the state becomes the one that matches the disk."""
        taken = trainer.machine("checkpoint").total
        completed = taken.completed
        try:
            self._save_checkpoint(trainer, path)
        except BaseException:
            self._shelf = without_it if taken.completed == completed else with_it
            raise

    def _admit(self, trainer: Any, metrics: dict[str, Any]) -> str | None:
        """Enters the present weights in the state, if they are to be kept, and returns their path."""
        shelf, keeps_all, score = self._shelf, self.save_top_k == -1, None
        shelf.judged_at = trainer.global_step
        if self.monitor is not None:
            score = shelf.current_score = self._score(trainer, metrics, self.monitor)
            if score is None or not shelf.admits(score, self.mode):
                self._report(trainer, score, None)
                return self._free_path(trainer, metrics, None) if keeps_all else None
        leaving = shelf.kth_best_model_path if self.monitor else "" if keeps_all else shelf.best_model_path
        path = self._free_path(trainer, metrics, None, own=leaving)
        if path in shelf.best_k_models:
            leaving = path
        shelf.displaced = (leaving, shelf.best_k_models.get(leaving)) if leaving not in ("", path) else None
        if score is None:
            shelf.best_model_path = path
        else:
            staying = {each: value for each, value in shelf.best_k_models.items() if each != leaving}
            shelf.rank({**staying, path: score}, self.mode, self.save_top_k)
        self._report(trainer, score, path)
        return path

    def _score(self, trainer: Any, metrics: dict[str, Any], monitor: str) -> Tensor | None:
        score = scores.read_score(metrics, monitor)
        yet_to_validate = self._shelf.validated_at is None and any(trainer.num_val_batches)
        if score is None and not yet_to_validate:
            problem = scores.not_logged(self, monitor, metrics)
            if self.save_top_k != -1:
                raise MisconfigurationException(problem)
            warnings.warn(problem, stacklevel=1)
        return score

    def _free_path(
        self, trainer: Any, metrics: dict[str, Any], template: str | None, own: str = "", taken: str | None = None
    ) -> str:
        """The first version of the name that is nobody's, or that is `own` and may be replaced."""
        path, version = self.format_checkpoint_name(metrics, template), self.STARTING_VERSION
        while self.enable_version_counter and path != own:
            # Pending paths first: a file leaves them only once it is on disk.
            if not (path == taken or path in trainer.checkpoint_connector.pending_paths or storage.exists(path)):
                break
            path, version = self.format_checkpoint_name(metrics, template, version), version + 1
        return path

    def _prune(self, trainer: Any, path: str) -> None:
        if path in ("", self.last_model_path, *self._shelf.borrowed):
            return
        if folders.holds(self.dirpath, path) or any(folders.holds(each, path) for each in self._own_folders()):
            self._remove_checkpoint(trainer, path)

    def _save_checkpoint(self, trainer: Any, filepath: str) -> None:
        if overridden(trainer, "save_checkpoint"):
            trainer.save_checkpoint(filepath, self.save_weights_only)
        else:
            trainer.checkpoint_connector.save(filepath, weights_only=self.save_weights_only, background=True)

    def _remove_checkpoint(self, trainer: Any, filepath: str) -> None:
        trainer.checkpoint_connector.remove(filepath)

    def _report(self, trainer: Any, score: Tensor | None, path: str | None) -> None:
        if self.verbose:
            scored = "" if score is None else f"{self.monitor!r} is {float(score):.5g}, "
            outcome = "not among the best" if path is None else f"saving {path!r}"
            log.info("Epoch %d, global step %d: %s%s.", trainer.current_epoch, trainer.global_step, scored, outcome)


def _metrics_of(trainer: Any) -> dict[str, Any]:
    """What a name or `monitor` can refer to. Logged values are floats, but these two are counts."""
    metrics = {"epoch": trainer.current_epoch, "step": max(trainer.global_step - 1, 0), **trainer.callback_metrics}
    return {**metrics, **{name: int(metrics[name]) for name in ("epoch", "step") if math.isfinite(metrics[name])}}
