"""The side of `ModelCheckpoint` that names, ranks, writes and removes files."""

from __future__ import annotations

import copy
import dataclasses
import logging
import math
import os
import uuid
import warnings
from collections.abc import Mapping
from functools import partial
from typing import Any

from torch import Tensor

from stepwell.callbacks import filenames, folders, moments, scores
from stepwell.callbacks.gated import Gated
from stepwell.callbacks.shelf import OnDisk, OnShelf, Shelf, Writes
from stepwell.checkpoints import LoadEvent, SearchEvent, sharded, storage
from stepwell.loggers import save_hparams_to_yaml
from stepwell.metrics.ranks import agreed, several_ranks
from stepwell_runtime.errors import MisconfigurationException
from stepwell_runtime.events import Event
from stepwell_runtime.limits import switch, whole_number
from stepwell_runtime.signatures import overridden
from stepwell_runtime.subscription import Order, fixed_name

log = logging.getLogger("stepwell")


class CheckpointFiles(Gated):
    """Keeps a folder of the best checkpoints and the last. It knows nothing of when to save."""

    CHECKPOINT_JOIN_CHAR = "-"
    CHECKPOINT_EQUALS_CHAR = "="
    CHECKPOINT_NAME_LAST = "last"
    FILE_EXTENSION = ".ckpt"
    STARTING_VERSION = 1

    best_k_models = OnDisk()
    best_model_path = OnDisk()
    best_model_score = OnShelf()
    kth_best_model_path = OnDisk()
    kth_value = OnShelf()
    current_score = OnShelf()
    last_model_path = OnDisk()

    def __init__(
        self,
        *,
        dirpath: str | os.PathLike[str] | None,
        filename: str | None,
        monitor: str | None,
        verbose: bool,
        save_last: bool | str | None,
        save_top_k: int,
        save_weights_only: bool,
        mode: str,
        auto_insert_metric_name: bool,
        enable_version_counter: bool,
    ) -> None:
        super().__init__()
        scores.check_choice("mode", mode, "min", "max")
        scores.check_choice("save_last", save_last, True, False, None, "link")
        if filename not in (None, ""):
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
        self.dirpath: Any = None if dirpath is None else storage.normalize(dirpath)
        self.filename, self.monitor, self.mode, self.verbose = filename, monitor, mode, verbose
        self.save_last = save_last
        self.save_weights_only = switch("save_weights_only", save_weights_only)
        self.auto_insert_metric_name = switch("auto_insert_metric_name", auto_insert_metric_name)
        self.enable_version_counter = switch("enable_version_counter", enable_version_counter)
        self._shelf, self._writes = Shelf(), Writes()
        self._default_dirpath: str | None = None
        self._loaded = self._searched = False
        #: The file that the user named to resume from.
        self._named: str | None = None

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

    def to_yaml(self, filepath: str | os.PathLike[str] | None = None) -> None:
        """Writes the paths and scores of `best_k_models`, by default to best_k_models.yaml in `dirpath`."""
        path = storage.join(self.dirpath or ".", "best_k_models.yaml") if filepath is None else filepath
        save_hparams_to_yaml(path, {each: float(score) for each, score in self.best_k_models.items()})

    def subscribe(self, trainer: Any) -> None:
        self._searched, self._named = False, None
        moments.listen(trainer, Order.PERSIST, {"checkpoint_search": self._offer})
        if moments.fitting(trainer) and not trainer.fast_dev_run:
            # The hooks that end training often load or upload the files.
            moments.listen(
                trainer, Order.PLACE, {"setup.processed": self._choose_folder, "train.processed": self._wait}
            )
            handlers: dict[str, Any] = {"checkpoint_loaded": self._note_source, "restore.processed": self._begin}
            moments.listen(trainer, Order.PERSIST, handlers)
            if several_ranks(trainer):  # Only now do all know which log version the run goes on in.
                moments.listen(trainer, Order.PERSIST, {"setup.completed": self._choose_folder})

    @fixed_name("{cls}._wait")
    def _wait(self, event: Event) -> None:
        event.trainer.checkpoint_connector.wait()
        if several_ranks(event.trainer):
            event.trainer.strategy.barrier("the checkpoints are written")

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
            event.paths.extend(path for path in sharded.checkpoints_in(folder) if path.endswith(self.FILE_EXTENSION))

    def _own_folders(self) -> list[str]:
        """Where this run's files may be. A logger begins in a new version, before the checkpoint is found."""
        return [self.dirpath, *(folders.other_versions(self.dirpath) if self.dirpath == self._default_dirpath else [])]

    def _note_source(self, event: LoadEvent) -> None:
        if self._searched:
            self._choose_folder(event)  # The logger may have gone back to the checkpoint's version.
        else:
            self._named = storage.normalize(event.path)

    def _begin(self, event: Event) -> None:
        self.dirpath, self._default_dirpath, self._shelf = moments.ask_rank_zero(
            event.trainer, partial(self._open_shelf, event)
        )
        if not self._loaded and event.trainer.global_step == 0:
            self._passed = {}
        self._loaded = False

    def _open_shelf(self, event: Event) -> tuple[str, str | None, Shelf]:
        if self.dirpath is None:  # It was added during `setup`.
            self._choose_folder(event)
        if not self._loaded and event.trainer.global_step == 0:
            self._shelf = Shelf()
        shelf = self._shelf
        shelf.run_id = shelf.run_id or uuid.uuid4().hex
        if self._named is not None:
            known = [*shelf.best_k_models, shelf.best_model_path, shelf.last_model_path, *(shelf.displaced or ())[:1]]
            elsewhere = [path for path in known if path and not folders.holds(self.dirpath, path)]
            shelf.borrowed = tuple(dict.fromkeys([*shelf.borrowed, self._named, *elsewhere]))
        self._take_stock(event.trainer)
        return self.dirpath, self._default_dirpath, shelf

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

    # Saving.

    def _save(self, trainer: Any, judge: bool = True) -> bool:
        """Writes the files that this step is owed. False if it has had its turn already."""
        shelf, step, before = self._shelf, trainer.global_step, copy.copy(self._shelf)
        judge = judge and self.save_top_k != 0 and shelf.judged_at != step
        last = bool(self.save_last) and shelf.last_at != step
        if not (judge or last):
            return False
        metrics = self._metrics(trainer)
        earlier_last = shelf.last_model_path, shelf.last_at
        # A run that resumes from the first file won't hear this signal again, so that file must know of both.
        try:
            path = self._admit(trainer, metrics) if judge else None
            if last:
                name, own = self.CHECKPOINT_NAME_LAST, shelf.last_model_path
                if "{" in name or not folders.holds(self.dirpath, own):
                    shelf.last_model_path = self._free_path(trainer, metrics, name, own, taken=path)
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
        if last or path is not None:
            self._tell_loggers(trainer)
        return True

    def _metrics(self, trainer: Any) -> dict[str, Any]:
        return agreed(trainer, metrics_of(trainer), self.monitor, self)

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
        return moments.ask_rank_zero(trainer, partial(self._look_for_path, trainer, metrics, template, own, taken))

    def _look_for_path(
        self, trainer: Any, metrics: dict[str, Any], template: str | None, own: str, taken: str | None
    ) -> str:
        path, version = self.format_checkpoint_name(metrics, template), self.STARTING_VERSION
        while self.enable_version_counter and path != own:
            # Pending paths first: a file leaves them only once it is on disk.
            if not (path == taken or path in trainer.checkpoint_connector.pending_paths or storage.exists(path)):
                break
            path, version = self.format_checkpoint_name(metrics, template, version), version + 1
        return path

    def _prune(self, trainer: Any, path: str) -> None:
        if path in ("", self._shelf.last_model_path, *self._shelf.borrowed):
            return
        if folders.holds(self.dirpath, path) or any(folders.holds(each, path) for each in self._own_folders()):
            self._remove_checkpoint(trainer, path)

    def _save_checkpoint(self, trainer: Any, filepath: str) -> None:
        if overridden(trainer, "save_checkpoint"):
            trainer.save_checkpoint(filepath, self.save_weights_only)
        else:
            trainer.checkpoint_connector.save(filepath, self.save_weights_only, background=True, together=True)
            self._writes.begun(trainer.checkpoint_connector)

    def _remove_checkpoint(self, trainer: Any, filepath: str) -> None:
        trainer.checkpoint_connector.remove(filepath)

    def _tell_loggers(self, trainer: Any) -> None:
        for logger in trainer.loggers if trainer.is_global_zero else ():
            if overridden(logger, "after_save_checkpoint"):
                trainer.checkpoint_connector.wait()
                logger.after_save_checkpoint(self)

    def _report(self, trainer: Any, score: Tensor | None, path: str | None) -> None:
        if self.verbose:
            scored = "" if score is None else f"{self.monitor!r} is {float(score):.5g}, "
            outcome = "not among the best" if path is None else f"saving {path!r}"
            log.info("Epoch %d, global step %d: %s%s.", trainer.current_epoch, trainer.global_step, scored, outcome)


def metrics_of(trainer: Any) -> dict[str, Any]:
    """What a name or `monitor` can refer to. Logged values are floats, but these two are counts."""
    metrics = {"epoch": trainer.current_epoch, "step": max(trainer.global_step - 1, 0), **trainer.callback_metrics}
    return {**metrics, **{name: int(metrics[name]) for name in ("epoch", "step") if math.isfinite(metrics[name])}}
