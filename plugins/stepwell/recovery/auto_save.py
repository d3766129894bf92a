"""The checkpoint that an interrupted `fit` leaves behind."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import count
from typing import Any, TypeVar

from stepwell import storage
from stepwell.checkpoints import CheckpointError, Checkpoints
from stepwell.checkpoints.claims import Claims
from stepwell.checkpoints.format import files, sharded
from stepwell.checkpoints.search import AUTO_SAVE, TORN_AUTO_SAVE
from stepwell.orders import Slot
from stepwell.recovery import memory
from stepwell_runtime.api import Event, Runtime, TrainerFn, TrainerStatus, add_note, is_out_of_memory

log = logging.getLogger("stepwell")

_Result = TypeVar("_Result")

#: The class of the exception with which Optuna ends a trial on purpose. Such a run is never resumed.
PRUNED = "TrialPruned"


def numbered(path: str, claims: Claims | None = None) -> str:
    """The first free name under which the auto-save at `path` can be kept."""
    names = (f"{path.removesuffix('.ckpt')}.{number}.ckpt" for number in count(1))
    return claims.first_free(names) if claims else next(each for each in names if not storage.exists(each))


class AutoSave:
    """Writes `<root_dir>/.pl_auto_save.ckpt` when `fit` fails or is suspended."""

    state_key = "AutoSave"
    keep_on_rewind = True

    def __init__(self, root_dir: str | os.PathLike[str] = ".") -> None:
        self.root_dir = storage.normalize(root_dir)
        #: The id of the last auto-save in this run's past. Only that one may be overwritten.
        self._continued_from: str | None = None
        self._due = False
        self._set_aside: str | None = None

    def attach(self, runtime: Runtime) -> None:
        self._runtime, self._connector = runtime, runtime.require_plugin(Checkpoints, "AutoSave")
        on = partial(runtime.on, order=Slot.CONVERT, durable=True)
        on("restore.completed", self._arm)
        # Before anything is torn down. The second is for a failure in the teardown itself, or after it.
        on("teardown.ready", self._save)
        on("run.failed", self._save)
        on("run.completed", self._disarm, order=Slot.DISARM)

    def state_dict(self) -> dict[str, Any]:
        return {"continued_from": self._continued_from}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._continued_from = state["continued_from"]

    def _arm(self, event: Event) -> None:
        # Until now there was nothing to lose, and a half-restored state must not replace the file that it came from.
        self._due = self._runtime.state.fn is TrainerFn.FITTING

    def _disarm(self, event: Event) -> None:
        self._due = False

    def _save(self, event: Event) -> None:
        interrupted = event.exception is not None or self._runtime.state.status is TrainerStatus.SUSPENDED
        if not (self._due and interrupted):
            return
        self._due = False
        if not self._is_possible() or self._was_pruned(event.exception):
            return
        try:
            self._connector.wait()
        except Exception as error:
            log.error("%s", error)  # A failed periodic save is all the more reason to try this one.
        try:
            self._write(event.exception)
        except Exception as error:
            if event.exception is None:
                raise
            log.error("The auto-save failed: %s", error)
            add_note(event.exception, f"The auto-save failed too: {error}")

    def _is_possible(self) -> bool:
        return True

    def _was_pruned(self, exception: BaseException | None) -> bool:
        return any(kind.__name__ == PRUNED for kind in type(exception).__mro__)

    def _write(self, exception: BaseException | None) -> None:
        self._with_room(self._write_whole, exception)

    def _with_room(self, write: Callable[[], _Result], exception: BaseException | None) -> _Result:
        """Tries again if memory runs out. Nothing is released before that, since a debugger may want to see it."""
        try:
            return self._attempt(write)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            memory.release(self._runtime, error, exception)
        return self._attempt(write)

    def _attempt(self, write: Callable[[], _Result]) -> _Result:
        continued_from, self._set_aside = self._continued_from, None
        try:
            return write()
        except Exception:
            self._continued_from = continued_from
            if self._set_aside is not None:
                with suppress(OSError):
                    storage.remove(self._set_aside)
            raise

    def _write_whole(self) -> None:
        with Claims() as claims:
            amend = partial(self._choose_path, claims)
            self._connector.save(storage.join(self.root_dir, AUTO_SAVE), amend=amend, together=True)

    def _choose_path(self, claims: Claims, checkpoint: dict[str, Any]) -> str:
        header = checkpoint[files.HEADER]
        if name := memory.non_finite_in(self._runtime.module, checkpoint):
            header["torn"] = f"{name} held nan or inf"
        path = storage.join(self.root_dir, TORN_AUTO_SAVE if header.get("torn") else AUTO_SAVE)
        if not self._connector.writers.leads:
            return path
        if not header.get("torn") and not claims.take(path):
            path = numbered(path, claims)
        # A torn save replaces the one before it, or a job that is restarted after each failure would fill the disk.
        if not header.get("torn") and storage.exists(path) and not self._is_in_our_past(path):
            is_folder = storage.is_local(path) and os.path.isdir(path)  # Several ranks have saved here.
            if is_folder and not storage.is_bucket(self.root_dir):
                os.rename(path, numbered(path, claims))
            elif is_folder or sharded.is_sharded(path):
                path = numbered(path, claims)  # A bucket can't rename a folder.
            else:
                storage.duplicate(path, free := numbered(path, claims))
                self._set_aside = free
        if header.get("torn"):
            log.warning(
                "Saving to %s for study only, since %s. Resume from an earlier checkpoint.", path, header["torn"]
            )
        else:
            self._continued_from = header["id"]
            checkpoint["plugins"][self.state_key] = self.state_dict()
            log.info("Saving to %s. fit(..., ckpt_path='auto') continues from there.", path)
        return path

    def _is_in_our_past(self, path: str) -> bool:
        try:
            saved_id = files.peek(path).get(files.HEADER, {}).get("id")
        except (CheckpointError, OSError):  # It is kept then, and the save goes ahead.
            return False
        return saved_id is not None and bool(saved_id == self._continued_from)
