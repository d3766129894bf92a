"""The subscriber that hands metrics and hyperparameters to the loggers."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from importlib.util import find_spec
from typing import Any, cast

from stepwell.checkpoints import Checkpoints, LoadEvent, SearchEvent
from stepwell.checkpoints.attempts import attempt
from stepwell.checkpoints.lease import Lease
from stepwell.loggers.csv_logger import CSVLogger
from stepwell.loggers.events import LoggedEvent
from stepwell.loggers.folder import FolderLogger
from stepwell.loggers.logger import Logger
from stepwell.loggers.tensorboard_logger import TensorBoardLogger
from stepwell.metrics import Metrics
from stepwell.orders import Slot
from stepwell.storage import PathLike
from stepwell.storage.retries import retried
from stepwell_runtime.api import (
    STEP_ENDS,
    Event,
    MisconfigurationException,
    Order,
    RunEvent,
    Runtime,
    TrainerFn,
    fixed_name,
    internal,
    limits,
)

log = logging.getLogger("stepwell")

_VERSION = 1
_STATUS = {"completed": "success", "failed": "failed", "suspended": "finished"}
#: Where what was logged outside a step is written.
_ENDS = ("train.started", "train.completed", "train_epoch.completed", "validation.completed", "test.completed")


def default_logger(root_dir: PathLike) -> Logger:
    """A `TensorBoardLogger` if TensorBoard is installed, or else a `CSVLogger`."""
    return (CSVLogger if find_spec("tensorboard") is None else TensorBoardLogger)(root_dir)


def steps_done(trainer: Runtime) -> int:
    """The training steps so far, as logs count them: a manual step once, however many optimizers it has stepped."""
    machines = trainer.bus.machines
    if trainer.module.automatic_optimization and machines["update"].state == "idle":
        return int(trainer.global_step)
    return int(machines["train_batch"].total.completed + machines["update"].total.completed)


class Logging:
    """Writes every `log_every_n_steps`th training step, and every epoch, to each of `loggers`."""

    def __init__(
        self,
        metrics: Metrics,
        loggers: Iterable[Any],
        log_every_n_steps: int = 50,
        flush_every_n_steps: int | None = None,
        log_hyperparams: bool = True,
    ) -> None:
        self.loggers = list(loggers)
        for logger in self.loggers:
            if isinstance(logger, type) or not callable(getattr(logger, "log_metrics", None)):
                raise MisconfigurationException(
                    f"{logger!r} isn't a logger. Give an object with log_metrics, such as CSVLogger('logs')."
                )
        self.log_every_n_steps = limits.whole_number("log_every_n_steps", log_every_n_steps, 0)
        if flush_every_n_steps is not None:
            limits.whole_number("flush_logs_every_n_steps", flush_every_n_steps, 1, ", or None")
        self.flush_every_n_steps = flush_every_n_steps
        self.log_hyperparams = log_hyperparams
        self._metrics = metrics
        self._trainer = cast(Runtime, None)  # Until `attach`.
        #: The loggers that this process writes to, and those of them that can go back to a checkpoint.
        self._active: list[Any] = []
        self._own: list[FolderLogger] = []
        self._loaded: dict[str, Any] | None = None
        self._lease = Lease()
        self._searched = self._began = False
        #: The last step that each user of `first_at` has logged. It's replaced, never changed.
        self._logged_steps: dict[str, int] = {}

    def attach(self, runtime: Runtime) -> None:
        self._trainer = runtime
        runtime.bus.declare("logged", LoggedEvent)
        on = partial(runtime.on, order=Order.REPORT, durable=True)
        # Before any callback asks for `log_dir`.
        on("run.ready", self._begin_run, order=Order.PLACE)
        on("setup.completed", self._log_module)
        for signal in STEP_ENDS:
            on(signal, self._write_step, name_only=True)
        for stage in ("validation", "test"):
            on(f"{stage}_batch.completed", self._write_evaluation_step, name_only=True)
        for signal in (*_ENDS, "teardown.ready"):
            on(signal, self._write_epoch)
        for state in _STATUS:
            on(f"run.{state}", self._finalize)

    @internal
    def first_at(self, step: int, writer: str) -> bool:
        """Whether `writer` has yet to log `step`, as it now will. A resume takes the answer back with the rows."""
        if self._logged_steps.get(writer) == step:
            return False
        self._logged_steps = {**self._logged_steps, writer: step}
        return True

    @internal
    def write_now(self, line: dict[str, float]) -> None:
        """Gives the loggers a row of its own, at the last step."""
        self._write(line, max(steps_done(self._trainer) - 1, 0))

    @internal
    def last_at(self, writer: str) -> int:
        """What `first_at` was last given for `writer`, or 0."""
        return self._logged_steps.get(writer, 0)

    @internal
    def write(self, line: dict[str, float], step: int) -> None:
        """Gives the loggers a row as it is."""
        for logger in self._active:
            self._write_to(logger, line, step)
        if self._active:
            self._trainer.bus.send("logged", metrics=line, step=step)

    def _write_to(self, logger: Any, line: dict[str, float], step: int) -> None:
        def write() -> None:
            logger.log_metrics(metrics=dict(line), step=step)

        def again() -> None:
            # A table keeps the row that it couldn't flush, and must not get it twice.
            (logger.save if isinstance(logger, CSVLogger) and logger.mark() != before else write)()

        before = logger.mark() if isinstance(logger, CSVLogger) else None
        attempt(self._trainer, "logger", type(logger).__name__, write, again)

    def _try(self, logger: Any, method: str, *args: Any) -> None:
        attempt(self._trainer, "logger", type(logger).__name__, partial(_call, logger, method, *args))

    def _begin_run(self, event: RunEvent) -> None:
        trainer = self._trainer
        on = partial(trainer.on, durable=True, this_run=True)
        self._active = list(self.loggers) if trainer.is_global_zero else []
        self._own = _with_folders(self._active)
        if (connector := trainer.find_plugin(Checkpoints)) is not None:
            self._lease = connector.lease
        self._began = False
        on("restore.completed", self._note_beginning, order=Slot.PREPARE)
        for logger in self._own:
            logger.write_under(self._lease)
            logger.lead()
        if trainer.world_size > 1:
            on("setup.ready", self._share_versions, order=Slot.BEFORE_PLACE)
            # Again, since the checkpoint that was found may belong to an earlier version.
            on("setup.completed", self._share_versions, order=Slot.AFTER_PLACE)
        if self._active and "checkpoint" in trainer.bus.machines:
            on("checkpoint.ready", self._save_for_checkpoint, order=Order.REPORT)
        if self._own and "checkpoint_search" in trainer.bus.namespace:
            self._searched = False
            on("checkpoint_search", self._note_search)
            on("checkpoint_loaded", self._return_to_versions, order=Order.PLACE)
        if event.options.fn is TrainerFn.FITTING and not trainer.global_step:
            self._logged_steps = {}
        if self._loaded is not None and event.options.fn is TrainerFn.FITTING:
            self.load_state_dict(self._loaded)

    def _note_beginning(self, event: Event) -> None:
        self._began = True

    def _share_versions(self, event: Event) -> None:
        trainer = self._trainer
        versions = trainer.ranks.broadcast([logger.version for logger in self._own])
        # Not strict: a script may give only rank 0 a logger.
        for logger, version in zip(_with_folders(self.loggers), () if self._active else versions, strict=False):
            logger.follow(version)

    def _note_search(self, event: SearchEvent) -> None:
        self._searched = event.wanted != "best"

    def _return_to_versions(self, event: LoadEvent) -> None:
        """A run that found its own checkpoint goes on in its folders. One from a named file is a branch."""
        if event.resuming and self._searched:
            state = event.checkpoint.get("plugins", {}).get(type(self).__name__, {})
            for logger, entry in self._with_entries(state):
                if entry.get("identity"):
                    logger.return_to(entry["identity"], event.path)

    def _log_module(self, event: Event) -> None:
        for logger in self._active if self._trainer.state.fn is TrainerFn.FITTING else ():
            folder = getattr(logger, "log_dir", None)
            if isinstance(folder, str) and folder:
                self._lease.watch(logger, folder)
        hparams: dict[str, Any] = {}
        for owner in (event.module, self._trainer.datamodule) if self._active and self.log_hyperparams else ():
            own = getattr(owner, "hparams", None) if getattr(owner, "_log_hyperparams", True) else None
            for key, value in (own if hasattr(own, "items") else getattr(own, "__dict__", {})).items():  # type: ignore[union-attr]
                clash = key in hparams and repr(hparams[key]) != repr(value)
                hparams[f"datamodule/{key}" if clash else key] = value
        for logger in self._active:
            if hparams:
                self._try(logger, "log_hyperparams", dict(hparams))
            self._try(logger, "log_graph", event.module)
            self._try(logger, "save")

    @fixed_name("{cls}._write_step")
    def _write_step(self, event: Event) -> None:
        steps, every, flush_every = steps_done(self._trainer), self.log_every_n_steps, self.flush_every_n_steps
        writing, flushing = every and not steps % every, flush_every and not steps % flush_every
        if (writing or flushing) and self._active:
            own_loop = event.machine == "update"
            if self._trainer.module.automatic_optimization and not (own_loop or self._trainer.optimization.stepped):
                return
            if writing:
                self._write(self._metrics.take_line(training_step=not own_loop), steps - 1)
            for logger in self._active if flushing and self._lease.held_lately() else ():
                self._try(logger, "save")

    @fixed_name("{cls}._write_evaluation_step")
    def _write_evaluation_step(self, event: Event) -> None:
        if self._active and (line := self._metrics.take_line()):
            self._write(line, self._trainer.bus.machines[event.machine].total.completed - 1)

    @fixed_name("{cls}._write_epoch")
    def _write_epoch(self, event: Event) -> None:
        if self._active and event.exception is None:
            fitting = self._trainer.state.fn is TrainerFn.FITTING
            self._write(self._metrics.take_line(), max(steps_done(self._trainer) - fitting, 0))

    def _write(self, line: dict[str, float], step: int) -> None:
        if "step" in line:
            step = int(line.pop("step"))
        if line and not self._trainer.sanity_checking and self._lease.held_lately():
            line.setdefault("epoch", self._trainer.current_epoch)
            self.write(line, step)

    def _save_for_checkpoint(self, event: Event) -> None:
        for logger in self._active if self._lease.held_lately() else ():
            try:
                _call(logger, "save")
            except Exception as error:  # The checkpoint matters more, and may be going to another disk.
                log.warning("%s could not save before a checkpoint: %s", type(logger).__name__, error)

    def _finalize(self, event: Event) -> None:
        # After another process has resumed the run, ours close without writing. Others would flush, or end its record.
        active, self._active = self._active if self._lease.held() else self._own, []
        with ExitStack() as stack:  # One that fails doesn't keep the others open.
            for own in self._own:
                stack.callback(own.drop_spare, event.state == "failed" and not self._began)
            for logger in reversed(active):
                stack.callback(self._try, logger, "finalize", _STATUS[event.state])

    def freeze_state(self) -> Callable[[], dict[str, Any]]:
        return partial(_state, self._own, [logger.mark() for logger in self._own], self._logged_steps)

    def state_dict(self) -> dict[str, Any]:
        return self.freeze_state()()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        fn = None if self._trainer is None else self._trainer.state.fn
        self._loaded = state if fn is None else None
        if fn is TrainerFn.FITTING:
            self._logged_steps = dict(state.get("logged_steps", {}))
            for logger, entry in self._with_entries(state):
                place = entry["mark"], os.path.basename(entry["folder"]), entry.get("identity")
                if isinstance(logger, CSVLogger):
                    logger._under_way = self._began
                retried(logger.log_dir, partial(logger.rewind, *place))

    def _with_entries(self, state: dict[str, Any]) -> Iterator[tuple[FolderLogger, dict[str, Any]]]:
        saved = list(state["loggers"]) if state.get("version") == _VERSION else []
        for logger in self._own:
            if entry := next((each for each in saved if each["kind"] == type(logger).__name__), None):
                saved.remove(entry)
                yield logger, entry


def _with_folders(loggers: list[Any]) -> list[FolderLogger]:
    return [logger for logger in loggers if FolderLogger in type(logger).__mro__]


def _state(loggers: list[FolderLogger], marks: list[Any], logged_steps: dict[str, int]) -> dict[str, Any]:
    entries = [
        {
            "kind": type(logger).__name__,
            "folder": os.path.basename(logger.log_dir),
            "mark": mark,
            "identity": logger.identity(),
        }
        for logger, mark in zip(loggers, marks, strict=True)
    ]
    return {"version": _VERSION, "loggers": entries, "logged_steps": logged_steps}


def _call(logger: Any, method: str, *args: Any) -> None:
    if (function := getattr(logger, method, None)) is not None:
        function(*args)
