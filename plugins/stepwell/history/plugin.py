"""The subscriber that keeps a run's record."""

from __future__ import annotations

import getpass
import itertools
import logging
import os
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial, wraps
from secrets import token_hex
from typing import Any, NamedTuple, TypeVar, cast

from stepwell import storage
from stepwell.checkpoints import CheckpointEvent, LoadEvent, SearchEvent
from stepwell.checkpoints.format.files import HEADER
from stepwell.control.path import path_of
from stepwell.control.rank_sync import only_waits
from stepwell.history import endings, settings
from stepwell.history import format as layout
from stepwell.history.fingerprints import Fingerprints
from stepwell.history.format import Batch, Part
from stepwell.history.losses import UnreadLosses
from stepwell.history.secrets import Secrets
from stepwell.history.writer import Writer
from stepwell.loggers import LoggedEvent
from stepwell.loggers.lookup import folder_of
from stepwell.metrics import ReadingEvent
from stepwell.orders import Slot
from stepwell_runtime.api import (
    Event,
    MisconfigurationException,
    RestoreEvent,
    Rewind,
    Runtime,
    SkipEvent,
    TrainerFn,
    asynchronous_origin,
    fixed_name,
    internal,
)

log = logging.getLogger("stepwell")

_Method = TypeVar("_Method", bound=Callable[..., None])
#: Counts this process's recorded fits, by which a replay finds its own in a script.
_fits = itertools.count()
_FAILED_STARTS_KEPT = 20


class _Place(NamedTuple):
    folder: str
    run: str
    began: float
    #: Where this attempt would have begun a record, had it not gone on in an earlier one.
    log_folder: str


def _harmless(method: _Method) -> _Method:
    """Training matters more than its record."""

    @wraps(method)
    def guarded(self: History, event: Any) -> None:
        try:
            method(self, event)
        except Exception as error:
            if asynchronous_origin(error) is not None:  # Such as the host's alarm.
                raise
            self._give_up(error)

    return cast(_Method, fixed_name(f"History.{method.__name__}")(guarded))


class History:
    """Keeps the record that `stepwell runs`, `why`, `compare`, `replay` and `ui` read.

    It is in `folder`, or else in the first logger's. Without either there is none, unless `without_logger` is set.
    """

    def __init__(self, folder: str | os.PathLike[str] | None = None) -> None:
        if not (folder is None or (isinstance(folder, str | os.PathLike) and os.fspath(folder))):
            raise MisconfigurationException(f"A record can't be kept in {folder!r}. Give a folder, True or False.")
        self.folder = None if folder is None else storage.normalize(folder)
        #: Whether a run that has no logger keeps its record under `default_root_dir`.
        self.without_logger = False
        #: Set by `stepwell run`, under which the same command goes on by itself.
        self.launched = False
        #: The first file of the present or the last run's record.
        self.path: str | None = None
        self._id: str | None = None
        self._writer: Writer | None = None
        self._gave_up = False
        self._status: dict[str, Any] = {}
        #: How the last fit ended, which an evaluation that goes well doesn't change.
        self._trained: dict[str, Any] = {}

    def attach(self, runtime: Runtime) -> None:
        self._runtime = runtime
        runtime.on("run.ready", self._begin_run, order=Slot.JOURNAL, durable=True)

    def note(self, kind: str, text: str, step: int | None = None) -> None:
        """Marks a step, by default the present one, as resumes and incidents are. Safe in any thread."""
        if self._writer is not None:
            step = self._runtime.global_step if step is None else step
            self._append(("note", str(kind), int(step), time.time(), self._secrets.in_text(str(text)[:8000])))

    @internal
    def add_event(self, **event: Any) -> None:
        """Keeps a signal for the readers of a job's events."""
        if self._writer is not None:
            error = event["exception"] and self._secrets.in_text(event["exception"][:8000])
            self._append(("event", {**event, "exception": error}))

    @property
    @internal
    def attempt_start(self) -> tuple[str, int] | None:
        """The file and the byte at which the present run's part of the record begins."""
        return None if (writer := self._writer) is None else writer.start

    @property
    @internal
    def written(self) -> int:
        """How many bytes the present run has recorded. Safe in any thread."""
        return 0 if (writer := self._writer) is None else writer.written

    def _append(self, record: Any) -> None:
        try:
            if (writer := self._writer) is not None:
                writer.append(record)
        except Exception as error:
            self._give_up(error)

    def _give_up(self, error: Exception) -> None:
        writer, self._writer = self._writer, None
        if writer is not None:
            with suppress(Exception):
                writer.close()
        if self._gave_up:
            return
        self._gave_up = True
        # Not warnings.warn, which a filter can turn into the very failure that this avoids.
        log.warning("The run goes on without its record, which will show it as killed: %r", error)

    # Beginning.

    def _begin_run(self, event: Event) -> None:
        runtime = self._runtime
        self.path = None if runtime.state.fn is TrainerFn.FITTING and not runtime.global_step else self.path
        if only_waits(runtime):
            return
        self._secrets, self._began, self._gave_up = Secrets(), False, False
        self._ending: dict[str, Any] = {}
        self._source: tuple[str, Any] | None = None
        self._searched, self._exception = False, 0
        self._on = on = partial(runtime.on, durable=True, this_run=True, order=Slot.JOURNAL)
        if "checkpoint_search" in runtime.bus.namespace:
            on("checkpoint_search", self._note_search)
            on("checkpoint_loaded", self._note_source)
        on("restore.completed", self._begin_or_go_back, order=Slot.PREPARE)
        on("*.failed", self._note_interruption)
        on("*.suspended", self._note_interruption)
        for state in ("completed", "failed", "suspended"):
            on(f"run.{state}", self._end, order=Slot.JOURNAL_CLOSE)

    def _note_search(self, event: SearchEvent) -> None:
        self._searched = event.wanted != "best"

    def _note_source(self, event: LoadEvent) -> None:
        if not self._began:
            self._source = event.path, event.checkpoint.get(HEADER, {}).get("history") if event.resuming else None

    def _begin_or_go_back(self, event: RestoreEvent) -> None:
        if self._began:
            self._go_back(event)
            return
        self._began, runtime = True, self._runtime
        # The ranks meet outside `_harmless`, since a failed collective isn't the record's own trouble.
        place = None
        if runtime.is_global_zero:
            try:
                place = self._choose_place()
            except Exception as error:
                self._give_up(error)
        if (place := runtime.ranks.broadcast(place)) is not None:
            self._open(place)

    @internal
    def is_kept(self) -> bool:
        """Whether the run that is beginning gets a record."""
        runtime = self._runtime
        # A mock is no logger to keep files for, and gives itself away by a `log_dir` that can be called.
        loggers = [each for each in getattr(runtime, "loggers", ()) if not callable(getattr(each, "log_dir", None))]
        return bool(self.folder or loggers or (self.without_logger and not runtime.fast_dev_run))

    def _choose_place(self) -> _Place | None:
        loggers = getattr(self._runtime, "loggers", ())
        if not self.is_kept():
            return None
        folder = self.folder or storage.normalize((loggers and folder_of(loggers[0])) or self._spare_folder())
        earlier = [(folder, self._id)] if self.path is not None else []
        if self._source is not None and isinstance(saved := self._source[1], dict):
            # The launcher goes on in new log folders, and a script that names a checkpoint makes a branch.
            earlier = [(each, saved["run"]) for each in (folder, *[saved["folder"]] * self.launched)]
        for home, run in earlier:
            if run is not None and storage.exists(storage.join(home, Part(run).name)):
                return _Place(home, run, time.time(), folder)
        return _Place(folder, token_hex(4), time.time(), folder)

    def _spare_folder(self) -> str:
        return storage.join(storage.normalize(getattr(self._runtime, "default_root_dir", ".")), layout.FOLDER)

    @_harmless
    def _open(self, place: _Place) -> None:
        runtime, (folder, run, began, logs) = self._runtime, place
        fitting, goes_on = runtime.state.fn is TrainerFn.FITTING, run == self._id or self._source is not None
        self._trained = self._trained if run == self._id and not fitting else {}
        self._id, self._folder, self.path = run, folder, storage.join(folder, Part(run).name)
        self._status = {
            "id": run,
            "module": type(runtime.module).__name__[:200],
            "script": os.path.basename(settings.script())[:200],
            "fn": runtime.state.fn.value if runtime.state.fn else "",
            "outcome": "running",
            "reason": "",
            "world_size": runtime.world_size,
            "host": socket.gethostname(),
            "pid": os.getpid(),
            "started_at": began,
            "log_folder": self._secrets.in_text(logs) if logs != folder else "",
        }
        self._writer = Writer(folder, run, runtime.global_rank, self._present_status)
        self._fingerprints = Fingerprints(runtime)
        self._unread: UnreadLosses | None = None
        # First, and on every rank, since a hyperparameter's name may be all that shows an argument to be a secret.
        described = settings.settings_of(runtime, self._secrets, self._began)
        attempt = {
            "fn": self._status["fn"],
            "time": began,
            "step": runtime.global_step,
            "call": next(_fits) if fitting else 0,
            "command": settings.command(self._secrets),
            "working_folder": settings.working_folder(),
            "folder": self._secrets.in_text(folder),
            "user": _user(),
            "resumes_itself": self.launched or self._searched,
            "checkpoint": self._secrets.in_text(str(self._source[0])) if self._source else "",
            "settings": described if runtime.is_global_zero else {},
        }
        self._append(("attempt", attempt))
        if self._began:
            self._subscribe(fitting)
        if fitting and goes_on:
            self._append(("back", runtime.global_step))
            self.note("resumed", attempt["checkpoint"])

    def _subscribe(self, fitting: bool) -> None:
        on, known = self._on, self._runtime.bus.namespace
        if fitting:
            on("train_batch.ready", self._begin_batch, name_only=True)
            on("train_batch.processed", self._end_batch, name_only=True)
            on("update.processed", self._end_update)
            on("skip.ready", self._note_skip)
        if "logged" in known:
            on("logged", self._note_values)
        if "reading" in known:
            on("reading", self._join_reading)
        if "incident" in known:
            on("incident", self._note_incident)
        if "checkpoint.processed" in known and fitting:
            on("checkpoint.processed", self._note_checkpoint)
            on("checkpoint.failed", self._note_failed_save)

    def _present_status(self) -> dict[str, Any]:
        return {"updated_at": time.time(), **self._status, "global_step": self._runtime.global_step}

    def _set_status(self, **changes: Any) -> None:
        self._status = {**self._status, **changes}
        self._append(("status", self._present_status()))

    # On each batch.

    @_harmless
    def _begin_batch(self, event: Event) -> None:
        if self._writer is not None:
            self._fingerprints.begin()
            if self._ending:
                self._go_on()

    @_harmless
    def _end_batch(self, event: Event) -> None:
        if (writer := self._writer) is not None and (found := self._fingerprints.end()) is not None:
            batch, loss = found
            writer.append(batch.packed())
            if loss is not None or self._unread is not None:
                self._unread = self._unread or UnreadLosses(batch)
                self._unread.add(loss)

    @_harmless
    def _end_update(self, event: Event) -> None:
        """A step of the user's own loop, of which neither the samples nor the loss are known."""
        runtime = self._runtime
        place = max(runtime.global_step - 1, 0), runtime.current_epoch, 0
        self._append(Batch(*place, 1, None, 0, self._fingerprints.generators()).packed())
        if self._unread is not None:
            self._unread.add(None)

    @_harmless
    def _join_reading(self, event: ReadingEvent) -> None:
        unread, self._unread = self._unread, None
        if unread is not None:
            event.wanted.append((unread.tensor(), lambda values: self._append(unread.record(values))))

    def _read_losses(self) -> None:
        """For a save, a rewind and the end, which wait for the device anyway."""
        unread, self._unread = self._unread, None
        if unread is not None:
            self._append(unread.record(unread.tensor().cpu().tolist()))

    # Now and then.

    @_harmless
    def _note_values(self, event: LoggedEvent) -> None:
        values = {str(name)[:200]: float(each) for name, each in event.metrics.items() if isinstance(each, int | float)}
        self._append(("logged", self._runtime.global_step, int(event.step), values))

    @_harmless
    def _note_skip(self, event: SkipEvent) -> None:
        runtime = self._runtime
        self._append(("skipped", (runtime.global_step, runtime.current_epoch, event.batch_idx)))

    @_harmless
    def _note_incident(self, event: Any) -> None:
        self.note("incident", event.text, event.incident["global_step"])

    @_harmless
    def _note_checkpoint(self, event: CheckpointEvent) -> None:
        if HEADER in event.checkpoint:
            event.checkpoint[HEADER]["history"] = {"run": self._id, "folder": self._folder}
        if event.path is not None and not event.weights_only and self._runtime.is_global_zero:
            self.note("saved", event.path)
        if not self._ending:
            self._read_losses()

    @_harmless
    def _note_failed_save(self, event: Event) -> None:
        """After SIGTERM it raises nothing, and the run would seem to have stopped in good order."""
        if isinstance(error := event.exception, Exception):
            self.note("save failed", f"{type(error).__name__}: {error}")

    @_harmless
    def _go_back(self, event: Event) -> None:
        if self._writer is not None:
            self._read_losses()
            self._append(("back", self._runtime.global_step))
            self.note("rewound", "")
        self._go_on()

    # Ending.

    @_harmless
    def _note_interruption(self, event: Event) -> None:
        """Written at once, since the process may not live through its teardown."""
        runtime, exception = self._runtime, event.exception
        passing = self._ending and self._exception in (id(exception), id(getattr(exception, "__context__", None)))
        self._exception = id(exception)  # Not the exception itself, whose traceback may be what fills the device.
        if not (passing or isinstance(exception, Rewind)):
            where = path_of([*runtime.active_machines(), runtime.bus.machines[event.machine]])
            self._ending = endings.of_an_interruption(runtime, event, where, self._secrets)
            if self._ending["outcome"] == "failed":
                self._write_ending(self._ending)
                if self._writer is not None:
                    self._writer.hurry()

    def _go_on(self) -> None:
        """The exception was caught, or undone by a rewind."""
        self._ending = {}
        self._status.pop("updated_at", None)
        self._append(("ending", None))
        self._set_status(outcome="running", reason="")

    def _write_ending(self, ending: dict[str, Any]) -> None:
        self._append(("ending", ending))
        shown = self._trained if ending["outcome"] == "finished" and self._trained else ending
        self._set_status(outcome=shown["outcome"], reason=shown["reason"], updated_at=ending["time"])

    @_harmless
    def _end(self, event: Event) -> None:
        runtime = self._runtime
        if not self._began and event.state == "failed":
            self._open_for_a_failed_start()
        if self._writer is None:
            return
        with suppress(RuntimeError):  # The device may be what has failed.
            self._read_losses()
        ending = endings.of_a_finished_run(runtime) if event.state == "completed" else self._ending
        self._write_ending(ending)
        if runtime.state.fn is TrainerFn.FITTING:
            self._trained = {name: ending[name] for name in ("outcome", "reason")}
        writer, self._writer = self._writer, None
        if writer is not None:
            writer.close()

    def _open_for_a_failed_start(self) -> None:
        """Its log folder is removed, being empty, so the record goes where only the latest few are kept."""
        if not self.is_kept():
            return
        folder = storage.join(self.folder or self._spare_folder(), "failed_starts")
        if storage.is_local(folder):
            for path in sorted(storage.files_in(folder), key=os.path.getmtime)[: 1 - _FAILED_STARTS_KEPT]:
                if layout.parts_among([path]):
                    storage.remove(path)
        self._source = None
        self._open(_Place(folder, token_hex(4), time.time(), folder))
        self.path = None

    def __getstate__(self) -> dict[str, Any]:
        kept = ("folder", "without_logger", "launched", "path", "_id", "_status", "_trained", "_runtime")
        return {"_writer": None, **{name: each for name, each in vars(self).items() if name in kept}}


def _user() -> str:
    with suppress(KeyError, OSError):
        return getpass.getuser()
    return ""
