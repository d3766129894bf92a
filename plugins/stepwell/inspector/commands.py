"""The fixed set of things that a client can ask of a run."""

from __future__ import annotations

import inspect
import itertools
import logging
import math
import os
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any

from stepwell.checkpoints import Checkpoints
from stepwell.control import Control, RunEnded
from stepwell.control.rank_sync import only_waits
from stepwell.history.plugin import History
from stepwell.inspector import rates, view
from stepwell.inspector.server import Answer
from stepwell.loggers.lookup import loggers_of
from stepwell.recovery import AutoSave
from stepwell.remote import RemoteError, RunAddress
from stepwell.remote.jobs import Member
from stepwell.remote.stack import describe_traceback
from stepwell.remote.text import printable
from stepwell_runtime.api import Runtime, Suspension

log = logging.getLogger("stepwell")

_NAMES = ("snapshot", "pause", "step", "resume", "stop", "save", "set", "watch")
#: A stuck run would otherwise gather saves without end, and do them all when it wakes.
_MAX_WAITING = 16


class Commands:
    """One run's commands. Each returns at once, and leaves all work on the model to the training thread."""

    def __init__(self, runtime: Runtime, control: Control, address: RunAddress) -> None:
        self._runtime, self._control, self._address = runtime, control, address
        self._thread, self._started_at = threading.get_ident(), time.time()
        #: Set once the run has joined a job of several ranks.
        self.member: Member | None = None
        self._exception: str | None = None
        self._exception_stack: list[dict[str, Any]] = []
        #: How the latest saves and changes of the rate went, by the number in their replies.
        self._calls: dict[str, dict[str, Any]] = {}
        self._numbers = itertools.count(1)
        self._passes_before = view.passes_before(runtime)
        self._changes: deque[str] = deque(maxlen=100)
        self._waiting: list[Future[Any]] = []
        self._saves = 0
        self._history = runtime.find_plugin(History)
        self._fitting = runtime.state.fn == "fit"

    def note(self, exception: BaseException) -> None:
        cause = exception.exception if isinstance(exception, Suspension) else exception
        if cause is not None:
            self._exception_stack = describe_traceback(cause)
            self._exception = "".join(traceback.format_exception_only(cause)).strip()[:10_000]

    def forget_exception(self) -> None:
        self._exception, self._exception_stack = None, []

    def respond(self, command: str, arguments: dict[str, Any]) -> Answer:
        if command not in _NAMES:
            raise RemoteError(f"There is no command {command!r:.80}. Give one of: {', '.join(_NAMES)}.")
        if command not in ("snapshot", "stop") and only_waits(self._runtime):
            raise RemoteError("This process only waits for the ranks that it starts. Ask one of those, once it is up.")
        method: Callable[..., Answer] = getattr(self, f"_{command}")
        if command != "snapshot" or arguments:
            try:
                inspect.signature(method).bind(**arguments)
            except TypeError as error:
                raise RemoteError(f"The arguments of {command} are wrong: {error!s:.200}.") from None
        return method(**arguments)

    def _snapshot(self, at_end: Any = False) -> Answer:
        """With `at_end`, the server holds the reply back until the run ends."""
        return lambda: {
            **view.describe(self._runtime, self._thread),
            "pid": self._address.pid,
            "id": self._address.id,
            **self._part_in_job(),
            "started_at": self._started_at,
            "paused": self._control.paused,
            "pausing": self._control.pausing,
            "since_pause": self._control.since_pause,
            "stopping": self._runtime.suspension is not None,
            "unsaved": self._stops_unsaved(),
            "exception": self._exception,
            "exception_stack": self._exception_stack,
            "calls": self._calls,
            "passes_before": self._passes_before,
            "changes": list(self._changes.copy()),
            "record": self._history and self._history.path,
        }

    def _watch(self, written: Any = None) -> Answer:
        """Done at once, or with `written` when the record no longer has that many bytes."""
        if written is not None and type(written) is not int:
            raise RemoteError(f"written={written!r:.80} isn't a number of bytes. Give that of an earlier reply.")

        def answer() -> dict[str, Any]:
            now = 0 if self._history is None else self._history.written
            pausing = self._control.pausing  # Read first, since it ends as the hold begins.
            reply = self._reply(now != written, written=now, pausing=pausing)
            return {**reply, "ending": self._ended() or self._runtime.suspension is not None}

        return answer

    def _part_in_job(self) -> dict[str, Any]:
        member = self.member or Member()
        return {"job": member.job or None, "rank": member.rank or 0, "world_size": member.world_size}

    def _pause(self) -> Answer:
        with suppress(TimeoutError):
            self._control.pause(timeout=0)
        self._record("pause")
        return self._until_held

    def _step(self, n: Any = 1) -> Answer:
        if type(n) is not int or n < 1:
            raise RemoteError(f"n={n!r:.80} isn't a number of batches. Give a whole number from 1.")
        with suppress(TimeoutError):
            self._control.step(n, timeout=0)
        self._record(f"step {n}")
        return self._until_held

    def _resume(self) -> Answer:
        if self._runtime.suspension is not None:
            raise RemoteError("The run is stopping, which can't be taken back. Start it again once it has ended.")
        self._control.resume()
        self._record("resume")
        return lambda: self._reply(True)

    def _stop(self) -> Answer:
        self._control.stop()
        self._record("stop")
        return self._until_stopped

    def _save(self, path: Any = None) -> Answer:
        saver = self._runtime.find_plugin(Checkpoints)
        if saver is None:
            raise RemoteError("This run has no Checkpoints plugin, so it can't save. Use a Trainer.")
        if path is None:
            self._saves += 1
            path = os.path.join(saver.root_dir, f"saved-{self._address.id}-{self._saves}.ckpt")
        if not (isinstance(path, str) and 0 < len(path) < 4096) or "\0" in path:
            raise RemoteError(f"A checkpoint can't be saved to {path!r:.80}. Give the path of a file.")
        number, future = self._call(f"save {path}", partial(_save_to, path))
        return lambda: self._reply(self._is_done(future), path=path, call=number)

    def _set(self, name: Any, value: Any, optimizer: Any = None) -> Answer:
        if name != "lr":
            raise RemoteError(f"{name!r:.80} can't be set from outside. Only lr can.")
        if type(value) not in (int, float) or not 0 <= value < math.inf:
            raise RemoteError(f"lr={value!r:.80} isn't a learning rate. Give a finite number from 0, such as 1e-4.")
        if optimizer is not None and type(optimizer) is not int:
            raise RemoteError(f"optimizer={optimizer!r:.80} isn't an optimizer's index. Give a whole number from 0.")
        runtime = self._runtime
        if not self._fitting:
            raise RemoteError(f"This run is a {runtime.state.fn}, and only a fit has a learning rate.")
        work = partial(_set_rate, float(value), optimizer)
        rate = f"{value:g}" if float(f"{value:g}") == value else repr(float(value))  # A replay reads it back.
        number, future = self._call(f"set lr {rate}" + f" for optimizer {optimizer}" * (optimizer is not None), work)
        return lambda: (
            self._reply(True, rates=future.result()) if self._is_done(future) else self._reply(False, call=number)
        )

    def _call(self, what: str, work: Callable[[Runtime], Any]) -> tuple[str, Future[Any]]:
        """Has every rank's training thread do `work` between two batches, and records how that went."""

        self._waiting = [each for each in self._waiting if not each.done()]
        if len(self._waiting) >= _MAX_WAITING:
            raise RemoteError(f"{_MAX_WAITING} commands are waiting for the present batch to end. Ask again after it.")
        recorded: Future[Any] = Future()
        number = str(next(self._numbers))

        def finish(future: Future[Any]) -> None:
            error = future.exception()
            outcome = {"error": error and _words(error)[:1000]}
            # A new dict, since a snapshot may be reading the old one.
            self._calls = {**dict(list(self._calls.items())[1 - _MAX_WAITING :]), number: outcome}
            if not isinstance(error, RunEnded):
                self._record(what if error is None else f"{what} failed: {error}")
            if error is None:
                recorded.set_result(future.result())
            else:
                recorded.set_exception(error)

        self._control.call(work, all_ranks=True).add_done_callback(finish)
        self._waiting.append(recorded)
        return number, recorded

    def _until_held(self) -> dict[str, Any]:
        pausing = self._control.pausing  # Read first, since it ends as the hold begins.
        if self._control.paused:
            return self._reply(True)
        if self._ended():
            raise RemoteError("The run ended before it could be held.")
        if not pausing:
            raise RemoteError("Somebody resumed the run before it was held.")
        return self._reply(False)

    def _until_stopped(self) -> dict[str, Any]:
        if self._runtime.bus.machines["run"].state == "failed":
            raise RemoteError("The run failed before it had stopped. See its own output.")
        return self._reply(self._ended(), unsaved=self._stops_unsaved())

    def _stops_unsaved(self) -> bool:
        return self._fitting and self._runtime.find_plugin(AutoSave) is None

    def _is_done(self, future: Future[Any]) -> bool:
        ended = self._ended()
        if not future.done():
            if ended:
                raise RemoteError("The run ended before it came to the command.")
            return False
        if (error := future.exception()) is not None:
            raise RemoteError(_words(error))
        return True

    def _ended(self) -> bool:
        return self._control.training_thread is None

    def _reply(self, done: bool, **more: Any) -> dict[str, Any]:
        return {"done": done, "paused": self._control.paused, "global_step": self._runtime.global_step, **more}

    def _record(self, what: str) -> None:
        text = f"{printable(what[:1000])} (at step {self._runtime.global_step})"
        self._changes.append(f"{time.strftime('%H:%M:%S')} {text}")

        def tell() -> None:
            if self._history is not None:
                self._history.note("command", what[:1000])
            log.warning("From outside: %s", text)

        # The run may be stuck in a log handler or on a full pipe, and the server must not get stuck behind it.
        scribe = threading.Thread(target=tell, name="stepwell-log", daemon=True)
        scribe.start()
        scribe.join(0.1)


def _words(error: BaseException) -> str:
    return str(error) if isinstance(error, RemoteError) else f"{type(error).__name__}: {error}"


def _save_to(path: str, runtime: Runtime) -> None:
    runtime.require_plugin(Checkpoints, "Saving").save(path, together=True)


def _set_rate(value: float, optimizer: int | None, runtime: Runtime) -> dict[str, float]:
    rates.change(runtime, value, optimizer)
    for logger in loggers_of(runtime) if runtime.is_global_zero else ():
        try:
            logger.log_metrics(metrics={"outside/lr": value}, step=runtime.global_step)
        except Exception as error:  # The rate is set, and the reply must not say otherwise.
            log.warning("%s could not record the new learning rate: %s", type(logger).__name__, error)
    return rates.current(runtime)
