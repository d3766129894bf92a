"""The plugin that takes checkpoints and loads them."""

from __future__ import annotations

import dataclasses
import logging
import os
import warnings
from functools import partial

from stepwell.checkpoints import cluster, contents, search
from stepwell.checkpoints.events import CheckpointEvent, LoadEvent, SearchEvent
from stepwell.checkpoints.experiment import Experiment
from stepwell.checkpoints.finding import Finding
from stepwell.checkpoints.format import files, mapping
from stepwell.checkpoints.point import Point
from stepwell.orders import Slot
from stepwell_runtime.api import (
    Event,
    MisconfigurationException,
    Order,
    RestoreEvent,
    RunEvent,
    RunOptions,
    Runtime,
    TrainerFn,
    TrainerStatus,
    internal,
    overridden,
)

log = logging.getLogger("stepwell")

_Path = str | os.PathLike[str]


class Checkpoints(Finding):
    """`trainer.checkpoint_connector`: saves when asked to, and loads what a run's `ckpt_path` names."""

    def __init__(self, root_dir: _Path = ".", resume_from: _Path | None = None) -> None:
        super().__init__(root_dir, resume_from)
        #: The checkpoint that the last run of each kind loaded.
        self.used_paths: dict[TrainerFn, str | None] = {}
        self._first_step = 0
        self._options: RunOptions | None = None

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
        return self.point_from(self.writers.own_part(search.load(path, weights_only)), weights_only)

    @internal
    def point_from(self, loaded: search.Loaded, weights_only: bool) -> Point:
        contents.check_resumable(loaded.checkpoint, loaded.path)
        contents.fitting_weights(self._runtime.module, loaded.checkpoint, loaded.path)
        trusted = weights_only is False
        return self.writers.point_type(self._runtime, loaded.checkpoint, loaded.path, copy=False, trusted=trusted)

    def _read(self, path: _Path, weights_only: bool) -> search.Loaded:
        loaded = self.writers.own_part(search.load(path, weights_only))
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
        self.dropped_paths, self.failed_saves = set(), 0
        event.options = dataclasses.replace(event.options, ckpt_path=None)

    def _load(self, event: Event) -> None:
        assert self._options is not None
        options = self._options
        self._experiment = Experiment(self._runtime, self.traits, options.loaders.get("train"))
        resuming = options.fn is TrainerFn.FITTING
        with mapping.allowed(contents.only_copies_weights(self._runtime)):
            loaded = self._find_for_fit(options) if resuming else self._find_for_evaluation(options)
        if loaded is not None:
            if resuming:
                contents.check_resumable(loaded.checkpoint, loaded.path)
            self._announce(loaded, resuming)
            self._loaded, self.used_paths[options.fn] = loaded, loaded.path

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
        if runtime.state.fn is TrainerFn.FITTING and self.writers.leads and event.point is None:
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
            self._memory.release()
            self.lease.end(trained=self._runtime.global_step > self._first_step)
