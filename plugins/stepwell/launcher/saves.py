"""The checkpoints of one fit in the launcher's folder: writing the next, and reading the latest."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from stepwell import storage
from stepwell.checkpoints import CheckpointError, search, soundness
from stepwell.checkpoints.format import files, parts, sharded
from stepwell.checkpoints.writer import Writer
from stepwell.checkpoints.writers import Writers
from stepwell.launcher.choice import tell
from stepwell.launcher.store import check_private
from stepwell_runtime.api import Runtime

_NAME = re.compile(r"(\d+)(\.shared)?\.ckpt")


class Saves:
    """They are numbered. An earlier one is removed only when a later one is whole."""

    def __init__(self, runtime: Runtime, writers: Writers, folder: str, serial: int) -> None:
        self._runtime, self._writers = runtime, writers
        self._folder, self._writer = folder, Writer()
        #: The number of the latest save, and how long it took to write.
        self.serial, self.seconds = serial, 0.0

    @staticmethod
    def listed(folder: str) -> dict[int, str]:
        """By number, the latest first."""
        paths = (*storage.files_in(folder), *storage.folders_in(folder))
        named = ((_NAME.fullmatch(os.path.basename(path)), path) for path in paths)
        return dict(sorted(((int(found[1]), path) for found, path in named if found), reverse=True))

    def read(self) -> search.Loaded | None:
        for path in (os.path.dirname(self._folder), self._folder, *storage.files_in(self._folder)):
            check_private(path)
        try:
            return self._writers.find(partial(search.first_whole, [*self.listed(self._folder).values()]), False)
        except CheckpointError as error:
            if self._writers.leads:
                tell(f"This fit starts afresh, since its state can't be read. {error}")
            return None

    def write(self, checkpoint: dict[str, Any], background: bool, final: bool, written: Callable[[], None]) -> None:
        """All ranks call it. Passes over a state that training couldn't go on from, unless it is the `final` one."""
        writers, header = self._writers, checkpoint[files.HEADER]
        writers.review(checkpoint)
        if not final:
            unsound = header.get("torn") or soundness.non_finite_weights(self._runtime.module, checkpoint["state_dict"])
            if any(self._runtime.ranks.exchange(bool(unsound), "whether to save")):
                return
        self.serial += 1
        path, pending = os.path.join(self._folder, f"{self.serial}.ckpt"), []

        def store(checkpoint: dict[str, Any], path: str) -> None:
            pending.append(partial(files.write, files.encode(checkpoint, background, self._runtime, quiet=True), path))

        def finish(serial: int) -> None:
            began = time.monotonic()
            for each in pending:  # The ranks of a sharded model have written theirs by now.
                each()
            self._remove_before(serial)
            written()
            self.seconds = time.monotonic() - began

        writers.store(checkpoint, path, store, True)
        if writers.leads:
            self._writer.submit(partial(finish, self.serial), bool)
        if not background:
            self.wait()

    def write_part(self, checkpoint: dict[str, Any]) -> None:
        """For a rank that has lost touch with the others. A resume finds out whether the parts go together."""
        writers: Any = self._writers
        ranks, header = self._runtime.ranks, checkpoint[files.HEADER]
        header["parts"] = ranks.world_size
        if header["torn"] or soundness.non_finite_weights(self._runtime.module, checkpoint["state_dict"]):
            return
        own = checkpoint if writers.leads else {**writers.part_of(checkpoint), files.HEADER: header}
        path = parts.path_of(os.path.join(self._folder, f"{self.serial + 1}{storage.SHARED}"), ranks.global_rank)
        files.write(files.encode(own, False, self._runtime, quiet=True), path)

    def wait(self) -> None:
        self._writer.wait()

    def _remove_before(self, serial: int) -> None:
        storage.clear_abandoned(self._folder)
        for number, path in self.listed(self._folder).items():
            if number < serial:
                (parts.remove if path.endswith(storage.SHARED) else sharded.remove)(path)
