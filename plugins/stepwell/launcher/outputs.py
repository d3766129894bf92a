"""The files that a script reads after a fit: its best checkpoints and its logs.

A later start may write to other folders, and the earlier files may have been pruned, replaced or deleted by then. So
each save keeps them too, and a resume puts them where this start's callbacks and loggers have their files.
"""

from __future__ import annotations

import filecmp
import json
import os
import shutil
from contextlib import suppress
from typing import Any

from stepwell import storage
from stepwell.checkpoints import objects
from stepwell.hooks.saving import by_key
from stepwell.interop.kinds import is_a
from stepwell.loggers.folder import FolderLogger
from stepwell_runtime.api import Runtime

_LOGS = ("metrics.csv", "events.out.tfevents.")
#: What the writer of Lightning's CSVLogger knows of its file.
_TABLE = ("metrics", "metrics_keys")


class Outputs:
    """Those of one fit, whose state is in `folder`."""

    def __init__(self, runtime: Runtime, folder: str) -> None:
        self._runtime, self._leads = runtime, runtime.ranks.is_global_zero
        self._kept, self._journal = os.path.join(folder, "files"), os.path.join(folder, "written.jsonl")
        #: The present path for each of the earlier start's.
        self._moved: dict[str, str] = {}
        #: Lightning's savers, the steps at which they had last saved, and the files that they knew by then.
        self._watched: list[Any] = []
        self._steps: list[int] = []
        self._known: set[str] = set()

    def _savers(self) -> dict[str, Any]:
        keyed = by_key(list(getattr(self._runtime, "callbacks", ()))).items()
        return {key: each for key, each in keyed if hasattr(each, "best_k_models") and getattr(each, "dirpath", None)}

    def _loggers(self) -> dict[str, Any]:
        loggers = enumerate(getattr(self._runtime, "loggers", ()) if self._leads else ())
        kinds = ("CSVLogger", "TensorBoardLogger")
        known = (
            (at, each) for at, each in loggers if isinstance(each, FolderLogger) or any(is_a(each, k) for k in kinds)
        )
        return {f"logger {index}": each for index, each in known if storage.is_local(str(each.log_dir))}

    # Saving.

    def keep(self) -> dict[str, Any]:
        """Returns what `put_back` needs: for each owner its folder, and for each of its files the name of the copy."""
        listing: dict[str, Any] = {}
        for key, saver in self._savers().items() if self._leads else ():
            ranked = [] if getattr(saver, "save_top_k", 1) == -1 else saver.best_k_models
            paths = {saver.best_model_path, getattr(saver, "last_model_path", ""), *ranked}
            kept = {path: self._keep(path, link=True) for path in paths if path and os.path.isfile(path)}
            listing[key] = {"folder": os.fspath(saver.dirpath), "files": kept}
        for key, logger in self._loggers().items():
            if is_a(logger, "TensorBoardLogger"):
                logger.experiment.flush()
            paths = {path for path in storage.files_in(logger.log_dir) if os.path.basename(path).startswith(_LOGS)}
            listing[key] = {"files": {path: self._keep(path, link=False) for path in paths}}
            if is_a(logger, "CSVLogger"):
                listing[key]["table"] = {name: list(getattr(logger.experiment, name, ())) for name in _TABLE}
        return listing

    def _keep(self, path: str, link: bool) -> str:
        """A checkpoint is replaced and never added to, so a second name will do for it."""
        found = os.stat(path)
        name = objects.short_hash(f"{path} {found.st_size} {found.st_mtime_ns}")
        if not os.path.exists(copy := os.path.join(self._kept, name)):
            os.makedirs(self._kept, 0o700, exist_ok=True)
            (storage.duplicate if link else _copy)(os.path.realpath(path), copy)
        return name

    def prune(self, listing: dict[str, Any]) -> None:
        """Call it once the checkpoint with `listing` is the only one."""
        needed = {name for entry in listing.values() for name in entry["files"].values()}
        for path in storage.files_in(self._kept):
            if os.path.basename(path) not in needed:
                storage.remove(path)

    def note_new(self, path: str, serial: int) -> None:
        """The script is about to write a checkpoint, after the launcher's save with the number `serial`."""
        folders = {os.path.realpath(each.dirpath) for each in self._savers().values()}
        if self._leads and os.path.dirname(os.path.realpath(path)) in folders and not os.path.lexists(path):
            self._note(path, serial)

    def note_saved(self, serial: int | None) -> None:
        """The same for Lightning's savers, which send no signal, after the fact. `None` is for the fit's beginning."""
        if serial is None and self._leads:
            self._watched = [each for each in self._savers().values() if "_last_global_step_saved" in vars(each)]
        if self._watched and (steps := [each._last_global_step_saved for each in self._watched]) != self._steps:
            own = ((*each.best_k_models, each.best_model_path, each.last_model_path) for each in self._watched)
            paths = {path for each in own for path in each if path}
            for path in paths - self._known:
                if serial:
                    self._note(path, serial)
            self._steps, self._known = steps, paths

    def _note(self, path: str, serial: int) -> None:
        with suppress(OSError), open(self._journal, "a") as file:
            print(json.dumps([serial, path]), file=file)

    # Resuming.

    def follow(self, listing: dict[str, Any], checkpoint: dict[str, Any]) -> None:
        """Changes the paths in the callbacks' states. Lightning's would forget its best files in another folder."""
        for key, saver in self._savers().items():
            if key in listing and is_a(saver, "Callback"):
                folder = os.fspath(saver.dirpath)
                self._moved[listing[key]["folder"]] = folder
                self._moved.update({path: _place_of(path, listing[key], folder) for path in listing[key]["files"]})
                for part in ("callbacks", "unsaved_by_callbacks"):
                    self.renamed(checkpoint.get(part, {}).get(key))

    def renamed(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._moved.get(value, value)
        if type(value) is dict and any(old != new for old, new in self._moved.items()):
            pairs = [(self.renamed(key), self.renamed(each)) for key, each in value.items()]
            value.clear()
            value.update(pairs)
        return value

    def put_back(self, listing: dict[str, Any], serial: int) -> None:
        """Makes the files what they were at the save with the number `serial`."""
        if not self._leads:
            return
        # The fit is going to write these again, and would otherwise find their names taken.
        with suppress(FileNotFoundError, ValueError), open(self._journal) as file:
            for after, path in map(json.loads, file):
                if after >= serial and (os.path.isfile(path) or os.path.islink(path)):
                    storage.remove(path)
        storage.remove(self._journal)
        for key, saver in self._savers().items():
            for path, name in listing.get(key, {}).get("files", {}).items():
                self._put(name, _place_of(path, listing[key], os.fspath(saver.dirpath)))
        for key, logger in self._loggers().items():
            self._put_logs(logger, listing.get(key, {"files": {}}))

    def _put_logs(self, logger: Any, entry: dict[str, Any]) -> None:
        if ours := isinstance(logger, FolderLogger):
            logger.hand_over()
        elif "table" in entry:
            vars(logger.experiment).update(entry["table"])  # First, since making the writer deletes its file.
        for path, name in entry["files"].items():
            place, copy = os.path.join(logger.log_dir, os.path.basename(path)), os.path.join(self._kept, name)
            # Our own loggers take back their later rows by themselves, and keep a copy of them.
            if not (ours and os.path.exists(place) and os.path.exists(copy) and _size(place) >= _size(copy)):
                self._put(name, place)

    def _put(self, name: str, place: str) -> None:
        copy = os.path.join(self._kept, name)
        if os.path.exists(copy) and not (os.path.exists(place) and filecmp.cmp(copy, place)):
            if os.path.islink(place):
                os.remove(place)
            _copy(copy, place)


_size = os.path.getsize


def _place_of(path: str, entry: dict[str, Any], folder: str) -> str:
    """A file of another folder, as of a run that this one has branched from, stays there."""
    old = os.path.join(entry["folder"], "")
    return os.path.join(folder, path.removeprefix(old)) if path.startswith(old) and storage.is_local(folder) else path


def _copy(path: str, copy: str) -> None:
    with open(path, "rb") as source:
        storage.write(copy, lambda file: shutil.copyfileobj(source, file))
