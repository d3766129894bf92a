"""The side of `ModelCheckpoint` that has its settings and its state, and finds its folder when a run begins."""

from __future__ import annotations

import os
import uuid
from collections.abc import Mapping
from functools import partial
from typing import Any

from torch import Tensor

from stepwell import storage
from stepwell.checkpoints import Checkpoints, LoadEvent, SearchEvent
from stepwell.checkpoints.format import files, sharded
from stepwell.checkpoints.model_checkpoint import filenames, folders, reconcile
from stepwell.checkpoints.model_checkpoint.top_k import PathField, TopK, TopKField, Writes
from stepwell.hooks.hook_override import OverridableCallback
from stepwell.loggers import save_hparams_to_yaml
from stepwell.loggers.lookup import log_dir_of
from stepwell.metrics import moments, scores
from stepwell_runtime.api import Event, MisconfigurationException, Order, Runtime, fixed_name, switch, whole_number


class CheckpointFolder(OverridableCallback):
    """Knows a folder of checkpoints, and which of them are this run's to remove. It writes none."""

    CHECKPOINT_JOIN_CHAR = "-"
    CHECKPOINT_EQUALS_CHAR = "="
    CHECKPOINT_NAME_LAST = "last"
    FILE_EXTENSION = ".ckpt"
    STARTING_VERSION = 1

    best_k_models = PathField()
    best_model_path = PathField()
    best_model_score = TopKField()
    kth_best_model_path = PathField()
    kth_value = TopKField()
    current_score = TopKField()
    last_model_path = PathField()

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
        self._top_k, self._writes = TopK(), Writes()
        self._default_dirpath: str | None = None
        self._loaded = self._searched = False
        #: The file that the user named to resume from.
        self._named: str | None = None
        #: The `dirpath` in the loaded state, and the folder and the experiment of the file that it came from.
        self._saved_dirpath: str | None = None
        self._source: tuple[str, Any] | None = None
        #: The weights that the latest validation saw, where hooks have put others in their place since.
        self._scored: dict[str, Tensor] = {}
        self._warned = False

    def state_dict(self) -> dict[str, Any]:
        own = {"version": 1, "monitor": self.monitor, "dirpath": self.dirpath, "passed": dict(self._passed)}
        return {**own, **self._top_k.state_dict(), **({"scored": dict(self._scored)} if self._scored else {})}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._top_k, self._loaded = TopK.from_state_dict(state_dict), True
        self._passed = dict(state_dict.get("passed", {}))
        self._saved_dirpath, self._scored = state_dict.get("dirpath"), dict(state_dict.get("scored", {}))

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

    def _connector(self, trainer: Runtime) -> Checkpoints:
        return trainer.require_plugin(Checkpoints, self)

    def subscribe(self, trainer: Runtime) -> None:
        self._connector(trainer)
        self._searched = self._warned = False
        self._named = self._source = None
        moments.listen(trainer, Order.PERSIST, {"checkpoint_search": self._offer})
        if moments.fitting(trainer) and not trainer.fast_dev_run:
            # The hooks that end training often load or upload the files.
            moments.listen(
                trainer, Order.PLACE, {"setup.processed": self._choose_folder, "train.processed": self._wait}
            )
            handlers: dict[str, Any] = {"checkpoint_loaded": self._note_source, "restore.processed": self._begin}
            moments.listen(trainer, Order.PERSIST, handlers)
            # Again for one that a `setup` has added, which the lease must know of before the state is restored.
            moments.listen(trainer, Order.PERSIST, {"restore.ready": self._choose_folder})
            if trainer.world_size > 1:  # Only now do all know which log version the run goes on in.
                moments.listen(trainer, Order.PERSIST, {"setup.completed": self._choose_folder})

    @fixed_name("{cls}._wait")
    def _wait(self, event: Event) -> None:
        self._connector(event.trainer).wait()
        if event.trainer.world_size > 1:
            event.trainer.ranks.barrier("the checkpoints are written")

    # Beginning a run.

    def _choose_folder(self, event: Event) -> None:
        if self.dirpath in (None, self._default_dirpath):
            trainer = event.trainer
            folder = storage.normalize(log_dir_of(trainer))
            self.dirpath = self._default_dirpath = storage.join(folder, "checkpoints")
        else:
            self.dirpath = storage.normalize(self.dirpath)
        if moments.fitting(event.trainer):
            self._connector(event.trainer).lease.watch(self, self.dirpath, self.FILE_EXTENSION)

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
        folder = storage.split(storage.normalize(event.path))[0]
        self._source = folder, event.checkpoint.get(files.HEADER, {}).get("experiment")
        if self._searched:
            self._choose_folder(event)  # The logger may have gone back to the checkpoint's version.
        else:
            self._named = storage.normalize(event.path)

    def _begin(self, event: Event) -> None:
        self.dirpath, self._default_dirpath, self._top_k = moments.ask_rank_zero(
            event.trainer, partial(self._open_top_k, event)
        )
        if not self._loaded and event.trainer.global_step == 0:
            self._passed, self._scored = {}, {}
        self._loaded, self._saved_dirpath = False, None

    def _open_top_k(self, event: Event) -> tuple[str, str | None, TopK]:
        if not self._loaded and event.trainer.global_step == 0:
            self._top_k = TopK()
        top_k = self._top_k
        if self._saved_dirpath and self._saved_dirpath != self.dirpath:
            folder, experiment = self._source or (self.dirpath, None)
            # A branch also ranks the files that lie with the one that it was given.
            new_folders = [*self._own_folders(), *([] if self._searched else [folder])]
            reconcile.follow_move(top_k, self._saved_dirpath, new_folders, experiment)
        top_k.run_id = top_k.run_id or uuid.uuid4().hex
        if self._named is not None:
            known = [*top_k.best_k_models, top_k.best_model_path, top_k.last_model_path, *(top_k.displaced or ())[:1]]
            elsewhere = [path for path in known if path and not folders.holds(self.dirpath, path)]
            top_k.borrowed = tuple(dict.fromkeys([*top_k.borrowed, self._named, *elsewhere]))
        mode = self.mode if self.monitor else None
        reconcile.take_stock(top_k, mode, self.save_top_k, partial(self._prune, event.trainer))
        return self.dirpath, self._default_dirpath, top_k

    def _prune(self, trainer: Runtime, path: str) -> None:
        if path in ("", self._top_k.last_model_path, *self._top_k.borrowed):
            return
        if folders.holds(self.dirpath, path) or any(folders.holds(each, path) for each in self._own_folders()):
            self._remove_checkpoint(trainer, path)

    def _remove_checkpoint(self, trainer: Runtime, filepath: str) -> None:
        self._connector(trainer).remove(filepath)
