"""One worker of a spawned run: it runs its copy of the caller's trainer as a rank, and reports back."""

from __future__ import annotations

import multiprocessing.spawn
import os
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, Any, cast

import torch

from stepwell.control.relay import Sender
from stepwell.distributed.launching import processes, rendezvous, spawn_outcome
from stepwell.distributed.launching.environment import Placement
from stepwell.orders import Slot
from stepwell_runtime.api import (
    DeadlockDetectedException,
    Event,
    GeneratorStates,
    MisconfigurationException,
    Order,
    Run,
    RunOptions,
    Runtime,
    TrainerStatus,
    add_note,
)

if TYPE_CHECKING:
    from stepwell.distributed.base import Distributed
    from stepwell.distributed.launching.spawn import Spawner

#: Whether this is a worker that is importing the caller's script.
importing_main = False
SPOILED_FORK = (
    "CUDA has been used in this process, and a forked one couldn't use it again. Even torch.cuda.is_available() "
    "counts, unless PYTORCH_NVML_BASED_CUDA_CHECK=1 is set; torch.cuda.device_count() doesn't. Restart, and leave the "
    "GPUs alone until the trainer runs, or give strategy='ddp' in a script."
)


@dataclass
class Job:
    """What the caller gives each worker."""

    runtime: Runtime
    spawner: Spawner
    options: RunOptions
    generators: GeneratorStates


@dataclass
class Report:
    """How a worker's run has ended."""

    status: TrainerStatus
    result: Any = None
    exception: BaseException | None = None
    #: Whether the exception arose in this worker, and whether the worker died without a word.
    own: bool = False
    died: bool = False
    #: From each machine's first worker: what `spawn_outcome.gather` found, packed.
    outcome: bytes | None = None


def describe_main() -> dict[str, Any]:
    """For `multiprocessing.spawn.prepare`. Its counterpart there would fix the whole process's start method."""
    script = sys.modules["__main__"]
    described: dict[str, Any] = {"sys_argv": sys.argv}
    if (spec := getattr(script, "__spec__", None)) is not None:
        described["init_main_from_name"] = spec.name
    elif os.path.isfile(path := getattr(script, "__file__", None) or ""):
        described["init_main_from_path"] = path
    return described


def main(descriptor: int, listener: int) -> None:
    """Where a spawned worker begins."""
    processes.follow()
    os.set_inheritable(descriptor, False)
    pipe = Connection(descriptor)
    placement, script = spawn_outcome.unpack(pipe.recv_bytes())
    packed = [pipe.recv_bytes()]

    def load() -> Job:
        global importing_main
        # A trainer that the script makes at its top level would take this worker for a launcher's, and refuse.
        importing_main = True
        world_size = os.environ.pop("WORLD_SIZE")
        multiprocessing.spawn.prepare(script)
        importing_main, os.environ["WORLD_SIZE"] = False, world_size
        try:
            job: Job = spawn_outcome.unpack(packed.pop())
        except (AttributeError, ImportError) as error:
            raise MisconfigurationException(
                f"A worker of 'ddp_spawn' can't find what it was sent: {error}. Define classes and functions at the "
                "top level of a module, outside `if __name__ == \"__main__\":`, or give strategy='ddp'."
            ) from error
        return job

    _Rank(pipe, placement, listener).serve(load)


def forked(
    job: Job,
    placement: Placement,
    variables: dict[str, str],
    pipe: Connection,
    listener: int,
    foreign: list[Connection],
    parent: int,
) -> None:
    """Where a forked worker begins."""
    processes.follow(parent)
    # The caller passes Ctrl-C on, so a terminal's would come twice. Its handler for SIGTERM is its own business.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.set_wakeup_fd(-1)
    os.environ.update(variables)
    torch.set_num_threads(1)  # OpenMP's threads don't survive a fork, and a call that waits for them hangs.
    for each in foreign:
        each.close()
    if placement.rank and listener >= 0:
        os.close(listener)

    def load() -> Job:
        # The caller can't tell: is_available() starts CUDA's driver, and leaves is_initialized() false.
        if cast("Distributed", job.runtime.ranks).root_device.type == "cuda" and torch.cuda._is_in_bad_fork():
            raise MisconfigurationException(SPOILED_FORK)
        return job

    _Rank(pipe, placement, -1 if placement.rank else listener).serve(load)


class _Rank:
    def __init__(self, pipe: Connection, placement: Placement, listener: int) -> None:
        self._pipe = pipe
        self._placement = placement
        self._listener = listener
        self._runtime = cast(Runtime, None)  # Until the job has arrived.
        self._urgent: BaseException | None = None
        self._interruptible = False
        self._sending = threading.Lock()
        self._relay = Sender(self._send)
        self._obeying = threading.Thread(target=self._obey, name="stepwell-caller", daemon=True)

    def serve(self, load: Callable[[], Job]) -> None:
        try:
            report = self._run(load())
            packed = spawn_outcome.pack(report)
        except BaseException as error:
            packed = spawn_outcome.pack(self._failure(error))
        self._relay.finish()
        self._pipe.send_bytes(packed)
        # The caller hangs up when all have reported. Until then, others may need this one's store.
        if self._obeying.ident is None:
            self._obeying.start()
        self._obeying.join()

    def _run(self, job: Job) -> Report:
        self._runtime = runtime = job.runtime
        fn = job.options.fn
        job.spawner.step_aside(self._placement)
        if self._listener >= 0:
            os.set_inheritable(self._listener, False)
            rendezvous.serve(socket.socket(fileno=self._listener), cast("Distributed", runtime.ranks).timeout)
        # The copy was made in the midst of the caller's `run.ready`.
        runtime.bus.current = runtime.suspension = None
        runtime.bus.machines["run"].abandon()
        runtime.use(runtime.module, runtime.datamodule)
        runtime.generators.clear()
        runtime.generators.write(job.generators)
        runtime.on("run.started", self._begin, order=Order.REPORT, durable=True)
        runtime.on("setup.ready", self._announce, order=Slot.PREPARE, durable=True)
        runtime.on("teardown.ready", self._end, order=Slot.PREPARE, durable=True)
        layout = spawn_outcome.layout_of(runtime.module)
        try:
            result = Run(runtime, job.options)()
            report = Report(runtime.state.status, result)
        except BaseException as error:
            report = self._failure(error)
        if self._placement.local_rank == 0:
            try:
                report.outcome = spawn_outcome.pack(spawn_outcome.gather(runtime, fn, layout))
            except Exception as error:
                if report.exception is None:
                    add_note(error, "The run is over, but its state can't be sent to the caller. Give strategy='ddp'.")
                    raise
        return report

    def _failure(self, error: BaseException) -> Report:
        cause = error.__cause__ if isinstance(error, DeadlockDetectedException) else None
        # The note names the rank that failed first. On the others, the cause is only a broken connection.
        first = cause is not None and str(error).startswith(f"Rank {self._placement.rank} failed with")
        own = first or not isinstance(error, DeadlockDetectedException)
        error = cause if first and cause is not None else error
        trace = "".join(traceback.format_tb(error.__traceback__)).rstrip()
        try:
            copy = spawn_outcome.unpack(spawn_outcome.pack(error))
            faithful = type(copy) is type(error) and str(copy) == str(error)
        except Exception:
            faithful = False
        if not faithful:
            error = RuntimeError(f"{type(error).__name__}: {error}")
        add_note(error, f"Raised in the worker of rank {self._placement.rank}:\n{trace}")
        return Report(TrainerStatus.INTERRUPTED, exception=error, own=own)

    def _begin(self, event: Event) -> None:
        self._interruptible = True
        signal.signal(signal.SIGUSR2, self._interrupt)
        self._obeying.start()

    def _announce(self, event: Event) -> None:
        self._send(cast("Distributed", self._runtime.ranks).job_id)

    def _send(self, message: Any) -> None:
        with self._sending:
            self._pipe.send_bytes(spawn_outcome.pack(message))

    def _end(self, event: Event) -> None:
        self._interruptible = False

    def _obey(self) -> None:
        with suppress(EOFError, OSError):
            while True:
                command, value = spawn_outcome.unpack(self._pipe.recv_bytes())
                if not self._interruptible:
                    continue
                if command == "relay":
                    self._relay.follow(self._runtime, *value)
                elif command == "interrupt":
                    self._urgent = value
                    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGUSR2)
                elif isinstance(value, SystemExit) and value.code == 0:
                    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGUSR1)  # Slurm's, to requeue.
                else:
                    self._runtime.suspend(value)

    def _interrupt(self, *_: Any) -> None:
        if self._interruptible and self._urgent is not None:
            raise self._urgent
