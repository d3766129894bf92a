"""The side of `Checkpoints` that takes a checkpoint and writes it."""

from __future__ import annotations

import os
import secrets
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from stepwell import storage
from stepwell.checkpoints import cluster, contents, search
from stepwell.checkpoints.attempts import attempt
from stepwell.checkpoints.claims import Claims
from stepwell.checkpoints.experiment import Experiment, shapes_of
from stepwell.checkpoints.format import files, sharded
from stepwell.checkpoints.format.host_memory import HostMemory
from stepwell.checkpoints.lease import KEY as WRITER
from stepwell.checkpoints.lease import Lease
from stepwell.checkpoints.soundness import sparing_sound_file
from stepwell.checkpoints.writer import Writer
from stepwell.checkpoints.writers import Writers
from stepwell_runtime.api import (
    BATCH_ENDS,
    Event,
    Machine,
    MisconfigurationException,
    Runtime,
    TrainerFn,
    __version__,
    fixed_name,
    internal,
    overridden,
)

_Path = str | os.PathLike[str]

#: The machines whose passes tell which checkpoint is further. The first counts on even if a loop starts over.
_PROGRESS = ("training_batch_loop", "train_batch", "train_epoch", "validation")


class Saving:
    """Saves and removes files, one at a time and in order."""

    _runtime: Runtime
    _machine: Machine

    def __init__(self, root_dir: _Path) -> None:
        self.root_dir = storage.normalize(root_dir)
        #: The files that are still being written.
        self.pending_paths: set[str] = set()
        #: The files that were given up after "output_error", until their savers have taken note.
        self.dropped_paths: set[str] = set()
        #: How many saves have been given up since the last that worked.
        self.failed_saves = 0
        self._unwritten = ""
        #: Who finds and writes the files. A strategy with several processes puts its own here.
        self.writers = Writers()
        #: What else tells this experiment from others, beside the module and its hyperparameters.
        self.traits: dict[str, str] = {}
        self.lease = Lease()
        self._writer = Writer()
        self._memory = HostMemory()
        self._loaded: search.Loaded | None = None
        self._experiment: Experiment | None = None
        self._swept: set[str] = set()

    @property
    @internal
    def team(self) -> Writers:
        return self.writers

    def dump(self, weights_only: bool = False) -> dict[str, Any]:
        """A checkpoint as a dict, whose tensors are the live ones."""
        return self._take(None, weights_only, lambda _: None)

    def save(
        self,
        path: _Path,
        weights_only: bool = False,
        background: bool = False,
        amend: Callable[[dict[str, Any]], str | None] | None = None,
        together: bool = False,
    ) -> None:
        """Writes a checkpoint. In the `background`, it's a copy that is written, and the run raises any failure.

        `amend(checkpoint)` has the last word on the contents, and may return another path to write to. `together`
        promises that all ranks make this call. Otherwise they wait a while to see whether the others do.
        """
        if not isinstance(path, str | os.PathLike) or not os.fspath(path):
            raise MisconfigurationException(f"A checkpoint can't be saved to {path!r}. Give the path of a file.")
        target, background = storage.normalize(path), background and self._runtime.running

        by_user = not together  # The built-in savers see to it themselves that no sound file is lost.

        def store(checkpoint: dict[str, Any]) -> None:
            self.writers.review(checkpoint)
            final = target
            if self.lease.allows(target):
                final = (amend and amend(checkpoint)) or target
                if by_user and self.writers.leads:
                    final = sparing_sound_file(self._runtime.module, checkpoint, final)
            elif by_user:
                warnings.warn(f"{target} isn't saved, since another process has resumed this run.", stacklevel=1)
            self.writers.store(checkpoint, final, write, together)
            if not self._unwritten:
                self.failed_saves = 0

        def write(checkpoint: dict[str, Any], final: str) -> None:
            if self.lease.lost_to is not None and not self.lease.allows(final):
                return
            copied = None
            # Without the memory for a copy, training waits for the write. Any other error comes again then.
            with suppress(MemoryError, OSError, RuntimeError):
                copied = files.encode(checkpoint, True, self._runtime, memory=self._memory) if background else None
            if copied is None:
                self._memory.release()
                self._write(files.encode(checkpoint, False, self._runtime), final)
            else:
                self.pending_paths.add(final)
                self._unwritten = final
                self._writer.submit(partial(self._write, copied, final), self._fail_the_run)
                self._writer.submit(self._memory.recycle, self._fail_the_run)

        self.wait()  # One at a time, so that there is never more than one copy of the state.
        together = self.writers.convene(together)
        self._take(target, weights_only, store)

    def remove(self, path: _Path) -> None:
        """Removes a file once the saves before this call are on disk. If one of them fails, the file stays."""
        if self.writers.leads:
            self._writer.submit(partial(self._remove, storage.normalize(path)), self._fail_the_run)
        if not self._runtime.running:
            self.wait()

    def wait(self) -> None:
        """Returns when every checkpoint is on disk, and raises if one couldn't be written."""
        writer, path = self._writer, self._unwritten
        try:
            done = attempt(self._runtime, "checkpoint", path or self.root_dir, writer.wait, writer.redo, OSError)
            if not done and self._unwritten:  # Otherwise it was only a removal that failed.
                self.dropped_paths.add(path)
                self.failed_saves += 1
                self._memory.release()
        finally:
            writer.forget()
            self._unwritten = ""

    def hpc_save(self, folder: _Path, logger: Any = None, slurm_job: str | None = None) -> str:
        """Writes the next `hpc_ckpt_<n>.ckpt`, and returns its path. With `slurm_job`, only that job will take it."""

        def amend(checkpoint: dict[str, Any]) -> None:
            checkpoint[files.HEADER]["slurm_job"] = slurm_job
            if overridden(self._runtime.module, "on_hpc_save"):
                self._runtime.module.on_hpc_save(checkpoint)

        if logger and self.writers.leads:
            logger.save()
        paths, together = cluster.next_paths(storage.normalize(folder)), slurm_job is not None
        with Claims() as claims:
            path = claims.first_free(paths) if self.writers.leads else next(paths)
            path = self._runtime.ranks.broadcast(path) if together else path
            self.save(path, amend=amend, together=together)
        return path

    def max_ckpt_version_in_folder(self, folder: _Path) -> int | None:
        return cluster.highest_number(storage.normalize(folder))

    @property
    def hpc_resume_path(self) -> str | None:
        """The cluster checkpoint that `fit` would resume from."""
        return next(iter(search.cluster_paths(self.root_dir)), None)

    def _take(self, path: str | None, weights_only: bool, use: Callable[[dict[str, Any]], None]) -> dict[str, Any]:
        machine, fields = self._machine, self._machine.fields
        if self._runtime.module is None:
            raise MisconfigurationException("There is nothing to save: this trainer hasn't run a module yet.")
        if machine.is_open:
            raise MisconfigurationException("A checkpoint was asked for while one is being taken. Ask afterwards.")
        fields.path, fields.weights_only, fields.checkpoint = path, weights_only, None
        try:
            checkpoint: dict[str, Any] = machine.begin(self._gather, weights_only)
            fields.checkpoint = checkpoint
            machine.finish(partial(use, checkpoint))
        finally:
            fields.checkpoint = None
        return checkpoint

    def _gather(self, weights_only: bool) -> dict[str, Any]:
        runtime = self._runtime
        checkpoint = contents.gather(runtime, weights_only)
        if self._loaded is not None and runtime.state.fn is TrainerFn.FITTING:
            # The state that is being resumed is not all in place yet.
            loaded = self._loaded.checkpoint
            checkpoint.update({key: loaded[key] for key in (*checkpoint, files.FROZEN) if key in loaded})
        checkpoint[files.HEADER] = {
            "format": files.FORMAT,
            "version": __version__,
            "id": secrets.token_hex(8),
            "saved_at": time.time(),
            **(self._experiment or Experiment(runtime, self.traits)).header(),
            "shapes": shapes_of(checkpoint["state_dict"]),
            "progress": tuple(runtime.bus.machines[name].total.processed for name in _PROGRESS),
            WRITER: self.lease.attempt,
        }
        return checkpoint

    def _write(self, encoded: dict[str, Any], path: str) -> None:
        try:
            self._sweep(storage.split(path)[0])
            if files.write(encoded, path, partial(self.lease.allows, path)):
                self.lease.wrote(path)
            self._unwritten, self.failed_saves = "", 0
        finally:
            self.pending_paths.discard(path)

    def _remove(self, path: str) -> None:
        if self.lease.held():
            sharded.remove(path)

    def _sweep(self, folder: str) -> None:
        if folder not in self._swept:
            self._swept.add(folder)
            storage.clear_abandoned(folder)

    def _fail_the_run(self) -> None:
        # Subscribed only now, so that a run whose writes succeed does no work for this on any batch.
        for signal in BATCH_ENDS:
            self._runtime.bus.on(signal, self._wait, once=True, durable=True, this_run=True)

    @fixed_name("{cls}._wait")
    def _wait(self, event: Event) -> None:
        self.wait()
