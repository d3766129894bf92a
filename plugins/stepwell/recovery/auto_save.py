"""The checkpoint that an interrupted `fit` leaves behind."""

from __future__ import annotations

import logging
import os
from contextlib import suppress
from functools import partial
from itertools import count
from typing import Any

from stepwell.checkpoints import CheckpointError, Checkpoints, files, sharded, soundness, storage
from stepwell.checkpoints.search import AUTO_SAVE, TORN_AUTO_SAVE
from stepwell_runtime.errors import MisconfigurationException, add_note
from stepwell_runtime.events import Event
from stepwell_runtime.runtime import Runtime
from stepwell_runtime.state import TrainerFn, TrainerStatus
from stepwell_runtime.subscription import Order

log = logging.getLogger("stepwell")


def connector_of(runtime: Runtime, needed_by: str) -> Checkpoints:
    if (connector := runtime.find_plugin(Checkpoints)) is not None:
        return connector
    raise MisconfigurationException(f"{needed_by} needs the Checkpoints plugin. Put Checkpoints() before it.")


def numbered(path: str) -> str:
    """The first free name under which the auto-save at `path` can be kept."""
    names = (f"{path.removesuffix('.ckpt')}.{number}.ckpt" for number in count(1))
    return next(each for each in names if not storage.exists(each))


class AutoSave:
    """Writes `<root_dir>/.pl_auto_save.ckpt` when `fit` fails or is suspended."""

    state_key = "AutoSave"

    def __init__(self, root_dir: str | os.PathLike[str] = ".") -> None:
        self.root_dir = storage.normalize(root_dir)
        #: The id of the last auto-save in this run's past. Only that one may be overwritten.
        self._continued_from: str | None = None
        self._due = False
        self._set_aside: str | None = None

    def attach(self, runtime: Runtime) -> None:
        self._runtime, self._connector = runtime, connector_of(runtime, "AutoSave")
        on = partial(runtime.on, order=Order.PLACE - 10, durable=True)
        on("restore.completed", self._arm)
        # Before anything is torn down. The second is for a failure in the teardown itself, or after it.
        on("teardown.ready", self._save)
        on("run.failed", self._save)
        on("run.completed", self._disarm, order=Order.REPORT + 100)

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
        self._due, self._set_aside = False, None
        if not self._is_possible():
            return
        try:
            self._connector.wait()
        except OSError as error:
            log.error("%s", error)  # A failed periodic save is all the more reason to try this one.
        continued_from = self._continued_from
        try:
            self._write()
        except Exception as error:
            self._continued_from = continued_from
            if self._set_aside is not None:
                with suppress(OSError):
                    storage.remove(self._set_aside)
            if event.exception is None:
                raise
            log.error("The auto-save failed: %s", error)
            add_note(event.exception, f"The auto-save failed too: {error}")

    def _is_possible(self) -> bool:
        return True

    def _write(self) -> None:
        self._connector.save(storage.join(self.root_dir, AUTO_SAVE), amend=self._choose_path, together=True)

    def _choose_path(self, checkpoint: dict[str, Any]) -> str:
        header = checkpoint[files.HEADER]
        if name := soundness.non_finite_in(self._runtime.module, checkpoint):
            header["torn"] = f"{name} held nan or inf"
        path = storage.join(self.root_dir, TORN_AUTO_SAVE if header.get("torn") else AUTO_SAVE)
        if not self._connector.team.leads:
            return path
        if storage.exists(path) and not self._is_in_our_past(path):
            if storage.is_local(path) and os.path.isdir(path):  # Several ranks have saved here.
                os.rename(path, numbered(path))
            elif sharded.is_sharded(path):
                path = numbered(path)  # An object store can't rename a folder.
            else:
                storage.duplicate(path, free := numbered(path))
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
        except CheckpointError:
            return False
        return saved_id is not None and bool(saved_id == self._continued_from)
