"""The plugin that takes checkpoints and loads them."""

from __future__ import annotations

import dataclasses
import logging
import os
import secrets
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from stepwell.checkpoints import cluster, contents, search, storage
from stepwell.checkpoints.events import CheckpointEvent, LoadEvent, SearchEvent
from stepwell.checkpoints.experiment import Experiment, shapes_of
from stepwell.checkpoints.format import files, sharded
from stepwell.checkpoints.lease import KEY as WRITER
from stepwell.checkpoints.lease import Lease
from stepwell.checkpoints.point import Point
from stepwell.checkpoints.soundness import sparing_sound_file
from stepwell.checkpoints.writer import Writer
from stepwell.checkpoints.writers import Team
from stepwell.orders import Slot
from stepwell_runtime.api import (
    BATCH_ENDS,
    Event,
    MisconfigurationException,
    Order,
    RestoreEvent,
    RunEvent,
    RunOptions,
    Runtime,
    TrainerFn,
    TrainerStatus,
    __version__,
    fixed_name,
    internal,
    overridden,
)

log = logging.getLogger("stepwell")

_Path = str | os.PathLike[str]

#: The machines whose passes tell which checkpoint is further. The first counts on even if a loop starts over.
_PROGRESS = ("training_batch_loop", "train_batch", "train_epoch", "validation")


class Checkpoints:
    """`trainer.checkpoint_connector`: saves when asked to, and loads what a run's `ckpt_path` names."""

    def __init__(self, root_dir: _Path = ".", resume_from: _Path | None = None) -> None:
        self.root_dir = storage.normalize(root_dir)
        #: What the next `fit` resumes from if it's given no `ckpt_path`.
        self.resume_from: _Path | Point | None = resume_from
        #: The checkpoint that the last run of each kind loaded.
        self.used_paths: dict[TrainerFn, str | None] = {}
        #: The files that are still being written.
        self.pending_paths: set[str] = set()
        #: Who finds and writes the files. A strategy with several processes puts its own here.
        self.team = Team()
        #: What else tells this experiment from others, beside the module and its hyperparameters.
        self.traits: dict[str, str] = {}
        self.lease = Lease()
        self._writer = Writer()
        self._searched = False
        self._first_step = 0
        self._options: RunOptions | None = None
        self._loaded: search.Loaded | None = None
        self._given: search.Loaded | None = None
        self._experiment: Experiment | None = None
        #: The path, header and step of the checkpoint that `"auto"` has chosen for the present `fit`.
        self._chosen: tuple[str, dict[str, Any], int] | None = None
        self._swept: set[str] = set()

    def attach(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._machine = runtime.machine("checkpoint", CheckpointEvent)
        runtime.bus.declare("checkpoint_loaded", LoadEvent)
        runtime.bus.declare("checkpoint_search", SearchEvent)
        on = partial(runtime.on, durable=True, order=Order.PLACE)
        on("run.ready", self._take_request, order=Order.REPORT)
        on("setup.completed", self._load)
        # Placing may change the weights' type, and a double would lose its bits in a float.
        on("place.completed", self._restore_weights)
        on("restore.ready", self._load_point, order=Slot.PREPARE)
        on("restore.started", self._restore_the_rest)
        on("restore.processed", self._check_data, order=Slot.PREPARE)  # Before the reasons make one warning.
        on("train.processed", self._wait)
        on("teardown.ready", self._report_finished, order=Order.REPORT)
        on("teardown.completed", self._end_run, order=Order.REPORT)
        on("run.completed", self._wait)

    # Saving.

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
            self.team.review(checkpoint)
            final = target
            if self.lease.allows(target):
                final = (amend and amend(checkpoint)) or target
                if by_user and self.team.leads:
                    final = sparing_sound_file(self._runtime.module, checkpoint, final)
            elif by_user:
                warnings.warn(f"{target} isn't saved, since another process has resumed this run.", stacklevel=1)
            self.team.store(checkpoint, final, write, together)

        def write(checkpoint: dict[str, Any], final: str) -> None:
            if self.lease.lost_to is not None and not self.lease.allows(final):
                return
            copied = None
            # Without the memory for a copy, training waits for the write. Any other error comes again then.
            with suppress(MemoryError, OSError, RuntimeError):
                copied = files.encode(checkpoint, True, self._runtime) if background else None
            if copied is None:
                self._write(files.encode(checkpoint, False, self._runtime), final)
            else:
                self.pending_paths.add(final)
                self._writer.submit(partial(self._write, copied, final), self._fail_the_run)

        self.wait()  # One at a time, so that there is never more than one copy of the state.
        together = self.team.convene(together)
        self._take(target, weights_only, store)

    def remove(self, path: _Path) -> None:
        """Removes a file once the saves before this call are on disk. If one of them fails, the file stays."""
        if self.team.leads:
            self._writer.submit(partial(self._remove, storage.normalize(path)), self._fail_the_run)
        if not self._runtime.running:
            self.wait()

    def wait(self) -> None:
        """Returns when every checkpoint is on disk, and raises if one couldn't be written."""
        self._writer.wait()

    def hpc_save(self, folder: _Path, logger: Any = None, slurm_job: str | None = None) -> str:
        """Writes the next `hpc_ckpt_<n>.ckpt`, and returns its path. With `slurm_job`, only that job will take it."""

        def amend(checkpoint: dict[str, Any]) -> None:
            checkpoint[files.HEADER]["slurm_job"] = slurm_job
            if overridden(self._runtime.module, "on_hpc_save"):
                self._runtime.module.on_hpc_save(checkpoint)

        if logger and self.team.leads:
            logger.save()
        path = cluster.next_path(storage.normalize(folder))
        self.save(path, amend=amend, together=slurm_job is not None)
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
            checkpoint.update({key: value for key, value in self._loaded.checkpoint.items() if key in checkpoint})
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

    # Loading.

    def restore(self, path: _Path | Point, weights_only: bool = True) -> None:
        """Loads a checkpoint into the trainer and its module now, and the next `fit` resumes from it.

        During a run this is `rewind`: the run goes back at the next batch boundary.
        """
        runtime = self._runtime
        if runtime.module is None:
            raise MisconfigurationException("This trainer has no module to restore yet. Pass ckpt_path to fit instead.")
        if runtime.running:
            runtime.rewind(path if isinstance(path, Point) else self.read_point(path, weights_only))
            return
        loaded = path.load() if isinstance(path, Point) else self._read(path, weights_only)
        self._announce(loaded, resuming=True)
        contents.restore_weights(runtime.module, loaded.checkpoint, loaded.path)
        contents.restore_training(runtime, loaded.checkpoint, loaded.path)
        self.resume_from = path

    @internal
    def read_point(self, path: _Path, weights_only: bool = True) -> Point:
        """The checkpoint at `path`, in memory, once it is known to be of this model."""
        self.wait()  # It may be one that is still being written.
        return self.point_from(self.team.own_part(search.load(path, weights_only)), weights_only)

    @internal
    def point_from(self, loaded: search.Loaded, weights_only: bool) -> Point:
        contents.check_resumable(loaded.checkpoint, loaded.path)
        contents.fitting_weights(self._runtime.module, loaded.checkpoint, loaded.path)
        trusted = weights_only is False
        return self.team.point_type(self._runtime, loaded.checkpoint, loaded.path, copy=False, trusted=trusted)

    def _read(self, path: _Path, weights_only: bool) -> search.Loaded:
        loaded = self.team.own_part(search.load(path, weights_only))
        contents.check_resumable(loaded.checkpoint, loaded.path)
        return loaded

    def _load_point(self, event: RestoreEvent) -> None:
        """A rewind does here what a resume does during set-up."""
        if event.point is not None:
            self.wait()
            self._loaded, self._chosen = event.point.load(), None
            self._announce(self._loaded, resuming=True, rewinding=True)
            self._restore_weights(event)

    def _take_request(self, event: RunEvent) -> None:
        self._options, self._experiment, self._chosen = event.options, None, None
        self.used_paths[event.options.fn] = None
        self._swept.clear()
        event.options = dataclasses.replace(event.options, ckpt_path=None)

    def _load(self, event: Event) -> None:
        assert self._options is not None
        options = self._options
        self._experiment = Experiment(self._runtime, self.traits, options.loaders.get("train"))
        resuming = options.fn is TrainerFn.FITTING
        loaded = self._find_for_fit(options) if resuming else self._find_for_evaluation(options)
        if loaded is not None:
            if resuming:
                contents.check_resumable(loaded.checkpoint, loaded.path)
            self._announce(loaded, resuming)
            self._loaded, self.used_paths[options.fn] = loaded, loaded.path

    @internal
    def continue_from(self, loaded: search.Loaded) -> None:
        """During a `fit`'s set-up: makes it the same run as `loaded`, whatever `ckpt_path` it was given."""
        self._given = loaded

    def _find_for_fit(self, options: RunOptions) -> search.Loaded | None:
        if (given := self._given) is not None:
            self._given, self.resume_from, self._searched = None, None, True
            # As after any search, the loggers and the checkpoints go on in that run's folders.
            self._runtime.bus.send("checkpoint_search", wanted="last", paths=[])
            assert self._experiment is not None
            self._experiment.continue_from(given.checkpoint[files.HEADER])
            return given
        asked = self.resume_from if options.ckpt_path is None else options.ckpt_path
        self.resume_from, self._searched = None, asked in ("auto", "last")

        def from_cluster(weights_only: bool) -> search.Loaded | None:
            return search.first_whole(search.cluster_paths(self.root_dir), weights_only)

        if (
            asked != "auto"
            and not isinstance(asked, Point)
            and (found := self.team.find(from_cluster, options.weights_only))
        ):
            if asked is not None and storage.normalize(asked) != found.path:
                warnings.warn(
                    f"Resuming from the cluster checkpoint {found.path}, not from {asked}. "
                    "To use that one, move the cluster checkpoints out of default_root_dir.",
                    stacklevel=1,
                )
            return found
        return self._find(asked, options)

    def _find_for_evaluation(self, options: RunOptions) -> search.Loaded | None:
        if options.ckpt_path is not None or options.module is not None:
            return self._find(options.ckpt_path, options)
        found = self._find("best", options)
        warnings.warn(
            f"{options.fn} was given no module, so it uses the best checkpoint of the last fit. "
            "Pass ckpt_path='best' to say so, or the module to use its own weights.",
            stacklevel=1,
        )
        return found

    def _find(self, asked: Any, options: RunOptions) -> search.Loaded | None:
        if isinstance(asked, Point):
            return asked.load()
        if asked not in ("best", "last", "auto"):
            return None if asked is None else self.team.find(partial(search.load, asked), options.weights_only)
        paths = [path for path in self._runtime.bus.send("checkpoint_search", wanted=asked, paths=[]).paths if path]
        if asked == "best":
            if not paths:
                raise MisconfigurationException(
                    f"{options.fn} needs the best checkpoint, and none has been saved: a ModelCheckpoint has to have "
                    "kept one (not so with save_top_k=0 or fast_dev_run). Pass the module, or a path as ckpt_path."
                )
            return self.team.find(partial(search.load, paths[0]), options.weights_only)
        paths += [*search.auto_saves_in(self.root_dir), *cluster.paths_in(self.root_dir)]
        for folder in {self.root_dir, *(storage.split(storage.normalize(path))[0] for path in paths)}:
            self._sweep(folder)
        assert self._experiment is not None
        rank, resuming = search.furthest if asked == "auto" else search.latest, options.fn is TrainerFn.FITTING
        choose = partial(search.choose, paths, rank, self._experiment, self._runtime.module, resuming)
        found = self.team.find(choose, options.weights_only)
        if found is not None:
            header = found.checkpoint[files.HEADER]
            self._experiment.continue_from(header)
            if asked == "auto" and resuming and self.team.leads:
                self._chosen = found.path, header, found.checkpoint["global_step"]
        elif asked == "last" and (
            found := self.team.find(partial(search.lightnings_last, paths), options.weights_only)
        ):
            log.info("There is no checkpoint of Stepwell's, so Lightning's last is taken.")
        elif asked == "last":
            warnings.warn("ckpt_path='last' found no checkpoint of this experiment, so none is loaded.", stacklevel=1)
        else:
            log.info("Starting afresh: there is no checkpoint of this experiment to continue from.")
        return found

    def _announce(self, loaded: search.Loaded, resuming: bool, rewinding: bool = False) -> None:
        runtime = self._runtime
        if loaded.left_out and not resuming:
            warnings.warn(f"In {loaded.path}, {files.describe_left_out(loaded.left_out)}.", stacklevel=1)
        if resuming:
            loaded.checkpoint["state_dict"].update(loaded.checkpoint.pop(files.TRAINED, {}))
        contents.tie(runtime, loaded.checkpoint)
        runtime.bus.send("checkpoint_loaded", **loaded._asdict(), resuming=resuming, rewinding=rewinding)
        if cluster.number_of(loaded.path) is not None and overridden(runtime.module, "on_hpc_load"):
            runtime.module.on_hpc_load(loaded.checkpoint)
        contents.restore_data_module(runtime, loaded.checkpoint)

    def _restore_weights(self, event: Event) -> None:
        if self._loaded is not None:
            contents.restore_weights(self._runtime.module, self._loaded.checkpoint, self._loaded.path)

    def _begin_attempt(self, loaded: search.Loaded | None) -> None:
        runtime, source = self._runtime, None
        self._first_step = runtime.global_step if loaded is None else loaded.checkpoint.get("global_step", 0)
        header = {} if loaded is None else loaded.checkpoint.get(files.HEADER, {})
        assert self._experiment is not None
        if loaded is not None and (self._searched or not self._experiment.differences(header)):
            source = loaded.path, header
        elif loaded is not None or runtime.global_step == 0:
            self.lease.attempt = None
        self.lease.begin(self.root_dir, source, self._searched, runtime.suspend)

    def _restore_the_rest(self, event: RestoreEvent) -> None:
        runtime, loaded = self._runtime, self._loaded
        if runtime.state.fn is TrainerFn.FITTING and self.team.leads and event.point is None:
            self._begin_attempt(loaded)
        if loaded is None:
            return
        assert runtime.state.fn is not None
        if runtime.state.fn is TrainerFn.FITTING:
            contents.restore_training(runtime, loaded.checkpoint, loaded.path)
            verb = "Continuing from" if event.point is None else "Going back to"
            log.info("%s %s: epoch %d, step %d.", verb, loaded.path, runtime.current_epoch, runtime.global_step)
        else:
            contents.restore_loop(runtime, loaded.checkpoint, runtime.state.fn)
        self._loaded = None

    def _check_data(self, event: Event) -> None:
        if self._experiment is not None and self._runtime.state.fn is TrainerFn.FITTING:
            self._experiment.note_data()
            if self._chosen is not None:
                self._experiment.check_data(self._chosen[1])

    def _report_finished(self, event: Event) -> None:
        runtime, (path, header, step) = self._runtime, self._chosen or ("", {}, None)
        ended = event.exception is None and runtime.state.status is TrainerStatus.RUNNING
        if not ended or self._experiment is None:
            return
        if runtime.state.fn is TrainerFn.FITTING and self.lease.attempt is not None:
            self._experiment.note_end(self.lease.attempt["run"])
        if step == runtime.global_step:
            self._experiment.report_finished(path, header)

    def _end_run(self, event: Event) -> None:
        self._options = self._loaded = self._given = None
        try:
            self.wait()
        finally:
            self.lease.end(trained=self._runtime.global_step > self._first_step)
