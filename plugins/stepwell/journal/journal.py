"""The plugin that records every transition."""

from __future__ import annotations

import contextlib
import logging
import os
import socket
import time
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import TYPE_CHECKING, Any

from stepwell.journal.ring import Ring, Template, template
from stepwell.orders import Slot
from stepwell.storage.blocks import BLOCK_BYTES
from stepwell_runtime.api import MisconfigurationException

if TYPE_CHECKING:
    from stepwell_runtime.api import Event, Machine, Runtime

log = logging.getLogger("stepwell")

_LEAST_BYTES = 4 * BLOCK_BYTES
_MESSAGE_BYTES = 1500
_TRACEBACK_BYTES = 5000


class Journal:
    """Appends every transition to the file at `path`, which never grows beyond `max_bytes`.

    The oldest transitions make room for new ones. If the file can't be written, the run goes on with a warning.
    Each of several ranks has its own file: `train.journal` becomes `train.rank0.journal`, and so on.
    """

    def __init__(self, path: str | os.PathLike[str], max_bytes: int = 8 * 2**20) -> None:
        if not isinstance(path, str | os.PathLike) or not os.fspath(path) or "://" in str(path):
            raise MisconfigurationException(f"A journal can't be kept at {path!r}. Give the path of a local file.")
        if isinstance(max_bytes, bool) or not isinstance(max_bytes, int) or max_bytes < _LEAST_BYTES:
            raise MisconfigurationException(
                f"max_bytes={max_bytes!r} is no size for a journal. Give a whole number from {_LEAST_BYTES}."
            )
        self.path = Path(os.path.abspath(os.path.expanduser(path)))
        self.max_bytes = max_bytes

    def attach(self, runtime: Runtime) -> None:
        recorder = _Recorder(self, runtime)
        on = partial(runtime.on, durable=True)
        on("run.ready", recorder.open, order=Slot.JOURNAL, name="Journal.open")
        on("*", recorder.record, order=Slot.JOURNAL, name="Journal.record", name_only=True)
        on("restore.ready", recorder.forget_cut, order=Slot.JOURNAL, name="Journal.forget_cut")
        for state in ("failed", "suspended"):
            on(f"*.{state}", recorder.record_cut, order=Slot.JOURNAL, name="Journal.record_cut")
        for state in ("completed", "failed", "suspended"):
            on(f"run.{state}", recorder.close, order=Slot.JOURNAL_CLOSE, name="Journal.close")


class _Recorder:
    """One runtime's subscribers. None of them raises."""

    def __init__(self, journal: Journal, runtime: Runtime) -> None:
        self._journal = journal
        self._runtime = runtime
        self._path = journal.path
        self._ring: Ring | None = None
        self._origin = 0.0
        #: For each signal its record's template, and what reads the number of its epoch, batch or loader.
        self._signals: dict[str, tuple[Template, Callable[[], Any] | None]] = {}
        #: When the latest interruption began, whether it failed or suspended the run, and where.
        self._cut: tuple[BaseException | None, str, list[Any]] | None = None

    def open(self, event: Event) -> None:
        from stepwell.control.rank_sync import only_waits, strategy_of

        run = {
            "pid": os.getpid(),
            "host": socket.gethostname(),
            "fn": str(self._runtime.state.fn),
            "module": type(event.module).__name__[:200],
            "started_at": time.time(),
        }
        self._origin, self._cut = perf_counter(), None
        self._path = path = self._journal.path
        if (strategy := strategy_of(self._runtime)) is not None and not only_waits(self._runtime):
            self._path = path.parent / f"{path.stem}.rank{strategy.global_rank}{path.suffix}"
        try:
            self._ring = Ring(self._path, self._journal.max_bytes, run, self._open_passes)
        except Exception as error:
            self._give_up(error)

    def record(self, event: Event) -> None:
        ring = self._ring
        if ring is None:
            return
        try:
            known, read_number = self._signals.get(event.name) or self._meet(event)
            if read_number is None:
                ring.fill_in(known, perf_counter() - self._origin)
            elif type(number := read_number()) is int and 0 <= number <= 0xFFFFFFFF:
                ring.fill_in(known, perf_counter() - self._origin, number)
            else:
                ring.append((event.name, perf_counter() - self._origin, _whole(number)))
        except Exception as error:
            self._give_up(error)

    def _meet(self, event: Event) -> tuple[Template, Callable[[], Any] | None]:
        read_number = self._number_of(self._runtime.bus.machines[event.machine])
        self._signals[event.name] = template(event.name, read_number is not None), read_number
        return self._signals[event.name]

    def record_cut(self, event: Event) -> None:
        """Records an exception at the innermost machine, since the process may not live through its teardown."""
        runtime = self._runtime
        if self._ring is None or runtime.bus.machines["teardown"].is_open:
            return
        exception = event.exception
        known, state, _ = self._cut or (None, None, None)
        if state == event.state and (known is exception or (known and known is getattr(exception, "__context__", 0))):
            return  # It is on its way out.
        self._cut = exception, event.state, [*self._open_passes(), self._describe(runtime.bus.machines[event.machine])]
        if event.state == "failed":
            self._append("error", self._cut[2], *_texts(exception))

    def forget_cut(self, event: Event) -> None:
        self._cut = None

    def close(self, event: Event) -> None:
        if self._ring is None:
            return
        outcome = "finished" if event.state == "completed" else event.state
        path = [] if self._cut is None or outcome == "finished" else self._cut[2]
        self._append("end", path, *_texts(event.exception), outcome, self._runtime.global_step)
        self._release()

    def _append(self, kind: str, *rest: Any) -> None:
        try:
            if self._ring is not None:
                self._ring.append((kind, perf_counter() - self._origin, *rest))
        except Exception as error:
            self._give_up(error)

    def _give_up(self, error: Exception) -> None:
        reason = getattr(error, "strerror", None) or str(error)
        log.warning("Can't keep a journal at %r: %s. The run goes on without one.", str(self._path), reason)
        if self._ring is not None:
            with contextlib.suppress(Exception):
                self._ring.give_up(reason)
        self._release()

    def _release(self) -> None:
        ring, self._ring, self._cut = self._ring, None, None
        if ring is not None:
            ring.close()

    def _open_passes(self) -> list[Any]:
        return [self._describe(machine) for machine in self._runtime.active_machines()]

    def _describe(self, machine: Machine) -> tuple[str, str | None, Any]:
        number = self._number_of(machine)
        state = machine.reached if machine.state in ("failed", "suspended") else machine.state
        return machine.name, state, None if number is None else _whole(number())

    def _number_of(self, machine: Machine) -> Callable[[], Any] | None:
        if machine.name == "train_epoch":
            return partial(getattr, self._runtime, "current_epoch")
        if machine.name == "fetch" or machine.kind == "batch":
            return partial(getattr, machine.fields, "batch_idx")
        return partial(getattr, machine.fields, "dataloader_idx") if machine.kind == "loader" else None

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_ring": None, "_signals": {}}


def _whole(number: Any) -> int | None:
    """A user's own loop may keep anything in these fields."""
    return number if type(number) is int else None


def _texts(exception: BaseException | None) -> tuple[str | None, str | None]:
    """The exception's type and message, and its traceback."""
    if exception is None:
        return None, None
    try:
        message = str(exception)
    except Exception:
        message = "(its message can't be read)"
    summary = f"{type(exception).__name__}: {message}" if message else type(exception).__name__
    stack = traceback.extract_tb(exception.__traceback__)
    # The path of states stands for the loops' own frames, which would crowd out the user's.
    shown = [frame for frame in stack[:-1] if "stepwell_runtime" not in Path(frame.filename).parts] + stack[-1:]
    frames = "".join(traceback.format_list(shown))
    return _shortened(summary, _MESSAGE_BYTES, 0.75), _shortened(frames, _TRACEBACK_BYTES, 0.0)


def _shortened(text: str, size: int, share_of_head: float) -> str:
    data = text.encode(errors="backslashreplace")
    head = int(size * share_of_head)
    if len(data) > size:
        data = data[:head] + b" [...] " + data[head - size :]
    return data.decode(errors="ignore")
