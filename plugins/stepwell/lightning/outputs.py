"""Has Lightning's loggers and `ModelCheckpoint` send "logged", "output_error" and "checkpoint_due"."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from stepwell.checkpoints import Checkpoints, soundness
from stepwell.checkpoints.attempts import attempt
from stepwell.loggers import LoggedEvent
from stepwell.metrics import reading
from stepwell_runtime.api import Event, Order

_LOGGING = ("log_metrics", "log_hyperparams", "log_graph", "after_save_checkpoint", "save", "finalize")
_SAVING = ("_save_topk_checkpoint", "_save_last_checkpoint")
#: What a `ModelCheckpoint` knows of its files.
_FILES = (
    *("best_model_path", "best_model_score", "best_k_models", "kth_best_model_path", "kth_value"),
    *("last_model_path", "_last_checkpoint_saved"),
)


class _DroppedError(Exception):
    """Leaves the callback before it removes the file that the new one was to replace."""


class LightningOutputs:
    def attach(self, runtime: Any) -> None:
        self._runtime, self._failed_saves = runtime, 0
        soundness.declare_due(runtime)
        runtime.bus.declare("logged", LoggedEvent)
        runtime.bus.declare("reading", reading.ReadingEvent)

    def write_now(self, line: dict[str, float]) -> None:
        """Gives the loggers a row of its own, at the last step."""
        trainer = self._runtime.trainer
        step = max(trainer.fit_loop.epoch_loop._batches_that_stepped - 1, 0)
        for logger in trainer.loggers:
            logger.log_metrics(dict(line), step=step)

    @contextmanager
    def serving(self) -> Iterator[None]:
        runtime, trainer, self._failed_saves = self._runtime, self._runtime.trainer, 0
        with ExitStack() as self._stack:
            if runtime.bus.subscribers("output_error"):
                for logger in trainer.loggers:
                    self._stack.enter_context(_around(logger, _LOGGING, partial(self._log, type(logger).__name__)))
                runtime.on("train.completed", self._tell_count, order=Order.PERSIST, durable=True, this_run=True)
            if runtime.bus.subscribers("output_error") or runtime.bus.subscribers("checkpoint_due"):
                # By then the module has added its own callbacks.
                runtime.on("place.ready", self._follow_savers, durable=True, this_run=True, once=True)
            if trainer.loggers and trainer.is_global_zero:
                runtime.on("restore.completed", self._follow_logger, durable=True, this_run=True, once=True)
            try:
                yield
            finally:
                del self._stack

    def _follow_logger(self, event: Event) -> None:
        if self._runtime.bus.subscribers("logged") and (loggers := self._runtime.trainer.loggers):
            self._stack.enter_context(_around(loggers[0], ("log_metrics",), self._tell_values))

    def _tell_values(self, work: Any) -> None:
        work()
        given = {**dict(zip(("metrics", "step"), work.args, strict=False)), **work.keywords}
        step = self._runtime.global_step if given.get("step") is None else given["step"]
        self._runtime.bus.send("logged", metrics=given.get("metrics", {}), step=step)
        if not work.args:  # The row of Lightning's own connector, which has just waited for the device.
            reading.read(self._runtime, [])

    def _follow_savers(self, event: Event) -> None:
        runtime, enter = self._runtime, self._stack.enter_context
        for saver in runtime.trainer.callbacks:
            if isinstance(saver, runtime.trainer._package.callbacks.ModelCheckpoint):
                files = _KeptFiles(runtime, saver)
                enter(_around(saver, ("load_state_dict",), files.load_all_but_the_files))
                enter(_around(saver, _SAVING[:1], files.save_in_place))
                enter(_around(saver, _SAVING, partial(self._save, saver)))

    def _log(self, source: str, work: Callable[[], Any]) -> None:
        attempt(self._runtime, "logger", source, work)

    def _save(self, saver: Any, work: Callable[[], Any]) -> None:
        self._runtime.bus.send("checkpoint_due")
        before = _files_of(saver)
        try:
            with _around(self._runtime.trainer.strategy, ("save_checkpoint",), partial(self._write, saver)):
                work()
        except _DroppedError:
            vars(saver).update(before)

    def _write(self, saver: Any, work: Callable[[], Any]) -> None:
        def on_all_ranks() -> None:
            failure = None
            try:
                work()
            except OSError as error:
                failure = error
            if any(failures := self._runtime.ranks.exchange(failure, "whether a save has failed")):
                raise failure or next(filter(None, failures))

        self._tell_count()
        done = attempt(self._runtime, "checkpoint", str(saver.dirpath), on_all_ranks, errors=OSError)
        self._failed_saves = 0 if done else self._failed_saves + 1
        if not done:
            raise _DroppedError

    def _tell_count(self, event: Event | None = None) -> None:
        """A save of the launcher's, which goes to another folder, starts the runtime's own count over."""
        self._runtime.require_plugin(Checkpoints).failed_saves = self._failed_saves

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_stack": None}


class _KeptFiles:
    """A rewind doesn't take the disk back, so a `ModelCheckpoint` must go on knowing which files it has."""

    def __init__(self, runtime: Any, saver: Any) -> None:
        self._runtime, self._saver = runtime, saver
        #: The files of this run, each with its step.
        self._written: dict[str, int] = {}

    def load_all_but_the_files(self, work: Callable[[], Any]) -> None:
        files = _files_of(self._saver) if self._written else {}
        work()
        vars(self._saver).update(files)

    def save_in_place(self, work: Any) -> None:
        """A step that is repeated replaces its file, where Lightning would put a "-v1" beside it."""
        saver, step = self._saver, self._runtime.global_step
        path = saver.format_checkpoint_name(work.keywords.get("monitor_candidates") or work.args[-1])
        if self._runtime.ranks.broadcast(self._written.get(path, -1) >= step):
            saver.best_k_models.pop(path, None)
            with _around(saver, ("file_exists",), lambda asking: None):
                work()
        else:
            work()
        if saver._last_global_step_saved == step:
            self._written[path] = step


def _files_of(saver: Any) -> dict[str, Any]:
    return {name: copy.copy(each) for name, each in vars(saver).items() if name in _FILES}


@contextmanager
def _around(owner: Any, names: tuple[str, ...], wrapper: Callable[[Callable[[], Any]], None]) -> Iterator[None]:
    """Inside, a call of one of these methods of `owner` is handed to `wrapper` to make."""
    own = vars(owner)
    assigned = {name: own[name] for name in names if name in own}
    own.update({name: partial(_hand_over, wrapper, getattr(owner, name)) for name in names})
    try:
        yield
    finally:
        for name in names:
            own.pop(name, None)
        own.update(assigned)


def _hand_over(wrapper: Any, method: Any, /, *args: Any, **kwargs: Any) -> None:
    wrapper(partial(method, *args, **kwargs))
