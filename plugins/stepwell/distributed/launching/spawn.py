"""A run whose ranks are all new processes: the caller hands them its trainer, waits, and takes over what they reached.

Each worker makes the whole run, so the caller's own subscribers hear nothing of it, except for those that steer it.
"""

from __future__ import annotations

import math
import multiprocessing
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection, wait
from typing import TYPE_CHECKING, Any

import torch

from stepwell.control.relay import Receiver, Relayed
from stepwell.distributed.launching import environment, processes, rendezvous, spawn_outcome, spawn_worker
from stepwell.distributed.launching.environment import Placement
from stepwell.distributed.launching.processes import is_interactive
from stepwell.distributed.launching.spawn_worker import Job, Report
from stepwell.loggers.lookup import loggers_of
from stepwell.orders import Slot
from stepwell.remote.tie import describe_end
from stepwell_runtime.api import (
    DeadlockDetectedException,
    Event,
    MisconfigurationException,
    RunEvent,
    Runtime,
    Suspension,
    TrainerFn,
    TrainerStatus,
)

if TYPE_CHECKING:
    from stepwell.distributed.base import Distributed

_POLL_SECONDS = 0.05
#: For the other workers, once one has reported. It leaves time to interrupt a step that is stuck.
_LEAST_WAIT_SECONDS = 20.0
#: The plugins that hear the caller's run too.
_STEERING = frozenset({"Spawner", "Control", "Signals", "Inspector"})
_WAY_OUT = "Define it at the top level of a module, or give strategy='ddp' or 'ddp_fork', which pickle nothing."
#: The path comes first, since Stepwell itself may be found only through it.
_BOOT = """
import signal, sys
signal.signal(signal.SIGINT, signal.SIG_IGN)
sys.path[:] = sys.argv[3:]
from stepwell.distributed.launching.spawn_worker import main
main(int(sys.argv[1]), int(sys.argv[2]))
"""


@dataclass
class _Worker:
    rank: int
    pipe: Connection
    kill: Callable[[], None]
    #: Waits for the process, and returns its code.
    wait: Callable[[], int]
    report: Report | None = None

    def tell(self, packed: bytes) -> None:
        with suppress(OSError):  # If it has died, reading from it will show.
            self.pipe.send_bytes(packed)


class Spawner:
    """Makes each run of a trainer in workers that are started by "spawn" or "fork"."""

    def __init__(self, runtime: Runtime, strategy: Distributed, method: str) -> None:
        self._runtime = runtime
        self._strategy = strategy
        self._method = method
        self._workers: list[_Worker] = []
        self._packed = b""
        self._joined = False
        self._receiver: Receiver | None = None
        self._subscriptions = [
            runtime.on("run.ready", self._start, order=Slot.LAUNCH, durable=True),
            runtime.on("run.failed", self._clear_away, order=Slot.LAUNCH, durable=True),
            runtime.bus.around("run", self._wait_instead, order=Slot.LAUNCH),
            runtime.bus.around_handlers(self._leave_to_workers),
        ]

    def step_aside(self, placement: Placement) -> None:
        """In a worker: makes this copy of the trainer an ordinary rank."""
        for subscription in self._subscriptions:
            subscription.remove()
        self._strategy.only_waits = False
        self._strategy.use_placement(placement)

    def _leave_to_workers(self, event: Event, work: Callable[[], Any]) -> None:
        owner = getattr(getattr(self._runtime.bus.current, "handler", None), "__self__", None)
        if event.machine != "run" or any(each.__name__ in _STEERING for each in type(owner).__mro__):
            work()

    # Starting.

    def _start(self, event: RunEvent) -> None:
        runtime = self._runtime
        options = event.options
        placement = self._strategy.placement
        self._refuse(options.return_predictions)
        if placement is None:
            raise environment.unplaced(self._strategy.choice)
        if options.fn is TrainerFn.PREDICTING:
            options = replace(options, return_predictions=False)
        for logger in loggers_of(runtime):
            getattr(logger, "hand_over", bool)()  # Or each worker would write the rows that it holds.
        job, self._joined = Job(runtime, self, options, runtime.generators.read()), False
        packed = self._pack(job) if self._method == "spawn" else b""
        with ExitStack() as stack:
            listener = stack.enter_context(rendezvous.listen(placement)) if placement.rank == 0 else None
            if listener is not None:
                placement = replace(placement, port=listener.getsockname()[1])
            for local_rank in range(placement.starts):
                start = self._spawn if self._method == "spawn" else self._fork
                start(job, placement.sibling(local_rank), -1 if listener is None else listener.fileno())
        self._packed = packed

    def _refuse(self, return_predictions: bool | None) -> None:
        if spawn_worker.importing_main:
            raise MisconfigurationException(
                "A worker of 'ddp_spawn' imports the script, and that has begun another run. "
                'Put the code that calls the trainer under `if __name__ == "__main__":`.'
            )
        if return_predictions:
            raise MisconfigurationException(
                "return_predictions=True can't be met by 'ddp_spawn', whose workers end with the run. Write the "
                "predictions from a BasePredictionWriter, or give strategy='ddp'."
            )
        if self._method == "spawn" and is_interactive():
            raise MisconfigurationException(
                "'ddp_spawn' has its workers import the script, and an interactive session has none. "
                "Give strategy='ddp_notebook'."
            )
        if self._method == "fork" and torch.cuda.is_initialized():
            raise MisconfigurationException(spawn_worker.SPOILED_FORK)

    def _pack(self, job: Job) -> bytes:
        try:
            return spawn_outcome.pack(job)
        except Exception as error:
            culprit = next((name for name, part in _parts(job) if not spawn_outcome.can_pack(part)), "the trainer")
            raise MisconfigurationException(
                f"'ddp_spawn' pickles all that a run needs, and {culprit} can't be pickled: {error}. {_WAY_OUT}"
            ) from error

    def _spawn(self, job: Job, placement: Placement, listener: int) -> None:
        ours, theirs = multiprocessing.Pipe()
        listener = -1 if placement.rank else listener
        command = [sys.executable, "-c", _BOOT, str(theirs.fileno()), str(listener), *map(os.fspath, sys.path)]
        with theirs:
            passed = [each for each in (theirs.fileno(), listener) if each >= 0]
            child = processes.start(command, placement.variables(self._strategy.num_processes), pass_fds=passed)
        self._workers.append(_Worker(placement.rank, ours, child.kill, child.wait))
        self._workers[-1].tell(spawn_outcome.pack((placement, spawn_worker.describe_main())))

    def _fork(self, job: Job, placement: Placement, listener: int) -> None:
        ours, theirs = multiprocessing.Pipe()
        foreign = [ours, *(each.pipe for each in self._workers)]
        variables = placement.variables(self._strategy.num_processes)
        arguments = (job, placement, variables, theirs, listener, foreign, os.getpid())
        child = multiprocessing.get_context("fork").Process(target=spawn_worker.forked, args=arguments)
        with theirs:
            child.start()

        def end() -> int:
            child.join()
            return child.exitcode or 0

        self._workers.append(_Worker(placement.rank, ours, child.kill, end))

    # Waiting.

    def _wait_instead(self, event: RunEvent, work: Callable[[], Any]) -> Any:
        runtime, workers = self._runtime, self._workers
        self._receiver = Receiver(runtime)
        try:
            packed, self._packed = self._packed, b""
            for worker in workers if packed else ():
                worker.tell(packed)
            try:
                self._listen()
            except (KeyboardInterrupt, SystemExit) as urgent:
                # A second Ctrl-C, or the end of the grace period. The workers still save, unless there is a third.
                runtime.suspension = Suspension(urgent)
                self._tell_all("interrupt", urgent)
                self._listen(passed_on=True)
        finally:
            self._clear_away(event)
        return self._conclude(event.options.fn, [each.report for each in workers if each.report is not None])

    def _listen(self, passed_on: bool = False) -> None:
        """Until each worker has reported or died."""
        runtime = self._runtime
        suspension = self._runtime.suspension if passed_on else None
        end = math.inf
        while waiting := {each.pipe: each for each in self._workers if each.report is None}:
            if runtime.suspension is not suspension and (suspension := runtime.suspension) is not None:
                self._tell_all("suspend", suspension.exception)
            for news in self._receiver.news() if self._receiver else ():
                self._workers[0].tell(spawn_outcome.pack(("relay", news)))
            for pipe in wait(waiting, _POLL_SECONDS):
                self._hear(waiting[pipe])  # type: ignore[index]
            if not self._joined and any(each.report for each in self._workers):
                return  # The others would wait for that one.
            if any(each.report for each in self._workers):
                # The others may still be saving, but one that is frozen would never report.
                end = min(end, time.monotonic() + max(self._strategy.timeout.total_seconds(), _LEAST_WAIT_SECONDS))
                if time.monotonic() > end:
                    self._give_up_on_the_rest()

    def _give_up_on_the_rest(self) -> None:
        for worker in self._workers:
            if worker.report is None:
                worker.kill()
                error = DeadlockDetectedException(f"Rank {worker.rank} didn't end with the others, and was killed.")
                worker.report = Report(TrainerStatus.INTERRUPTED, exception=error, died=True)

    def _hear(self, worker: _Worker) -> None:
        try:
            message = spawn_outcome.unpack(worker.pipe.recv_bytes())
        except (EOFError, OSError):
            error = DeadlockDetectedException(f"Rank {worker.rank} {describe_end(worker.wait())}.")
            worker.report = Report(TrainerStatus.INTERRUPTED, exception=error, own=True, died=True)
            return
        if isinstance(message, Report):
            worker.report = message
        elif isinstance(message, Relayed) and self._receiver:
            self._receiver.deliver(message)
        else:
            self._strategy.job_id, self._joined = message, True

    def _tell_all(self, command: str, exception: BaseException | None) -> None:
        for worker in self._workers:
            worker.tell(spawn_outcome.pack((command, exception)))

    def _clear_away(self, event: Event) -> None:
        workers, self._workers, self._packed = self._workers, [], b""
        self._receiver = None
        for worker in workers:
            if worker.report is None:
                worker.kill()
            worker.pipe.close()
        try:
            for worker in workers:
                worker.wait()
        finally:
            for worker in workers:
                worker.kill()

    def _conclude(self, fn: TrainerFn, reports: list[Report]) -> Any:
        runtime = self._runtime
        if (outcome := next((each.outcome for each in reports if each.outcome), None)) is not None:
            spawn_outcome.adopt(runtime, fn, spawn_outcome.unpack(outcome))
        failed = [each for each in reports if each.exception is not None]
        # The cause, and not the other ranks' news of it.
        chief = next((each for each in failed if each.own), failed[0] if failed else reports[0])
        asked = runtime.suspension
        exception = chief.exception
        if isinstance(exception, Exception) and not (chief.died and asked is not None and not self._joined):
            raise exception
        if exception is None and chief.status is TrainerStatus.FINISHED:
            return chief.result
        if asked is not None:
            exception = asked.exception
            chief.status = TrainerStatus.SUSPENDED if exception is None else TrainerStatus.INTERRUPTED
        runtime.state.status = chief.status
        raise Suspension(exception)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_workers": [], "_packed": b"", "_receiver": None}


def _parts(job: Job) -> Iterator[tuple[str, Any]]:
    """What a job is made of, with what to call it, so that an error can name the part at fault."""
    runtime, options = job.runtime, job.options
    for name, value in vars(runtime.module).items():
        if not name.startswith("_"):
            yield f"the module's attribute {name!r}", value
    yield "the module", runtime.module
    yield "the data module", options.datamodule
    yield from ((f"the {stage} loader", loader) for stage, loader in options.loaders.items())
    for kind in ("callback", "logger"):
        yield from ((f"the {kind} {type(each).__name__}", each) for each in getattr(runtime, f"{kind}s", ()))
    for name in runtime.bus.namespace:
        for each in runtime.bus.subscribers(name):
            # A plugin's method would drag the whole trainer along, and so take the blame for any of its parts.
            functions = [function for function in (each.handler, each.when) if not hasattr(function, "__self__")]
            yield f"the handler {each.name} of {each.pattern!r}, or its condition,", functions
