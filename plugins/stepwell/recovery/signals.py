"""Ctrl-C, SIGTERM and Slurm's SIGUSR1: each suspends the run at the end of the present batch."""

from __future__ import annotations

import logging
import os
import signal
import subprocess
import threading
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any

from stepwell.checkpoints import Checkpoints, cluster
from stepwell.loggers.lookup import loggers_of
from stepwell.orders import Slot
from stepwell.recovery.deadline import Deadline
from stepwell.recovery.shield import Shield
from stepwell.strategies.votes import VoteEvent, declare_votes
from stepwell_runtime.api import Event, LoaderEvent, MisconfigurationException, RunEvent, Runtime, TrainerFn

log = logging.getLogger("stepwell")

#: A trainer's grace period. Slurm, Kubernetes and torchrun send SIGKILL 30 seconds after SIGTERM, and the save needs
#: the rest of that time.
TRAINERS_GRACE_PERIOD = 20.0

_REQUEUE = getattr(signal, "SIGUSR1", None)
_REQUEUE_TIMEOUT_SECONDS = 60
#: How long a second Ctrl-C waits, if it comes at a moment from which no resume could be exact.
_PATIENCE_SECONDS = 1.0


class Signals:
    """Handles signals during a run on the main thread, and then puts the host's handlers back.

    A step that is still running `grace_period` seconds after a signal is interrupted, as by a second Ctrl-C. The
    loaders' workers ignore these signals, so that one which is sent to the whole job lets the batch finish.
    """

    def __init__(self, grace_period: float = 30.0) -> None:
        if isinstance(grace_period, bool) or not isinstance(grace_period, int | float) or not grace_period >= 0:
            raise MisconfigurationException(f"grace_period={grace_period!r} is not allowed. Give seconds, from 0.")
        self.grace_period = grace_period
        self._hosts: dict[int, Any] = {}
        self._pid = 0
        #: The signal that has come, and the exception that stands for it.
        self._received: int | None = None
        self._exception: BaseException | None = None
        self._deadline: Deadline | None = None
        self._shield: Shield | None = None
        self._overdue = self._put_off = self._tearing_down = self._trained = False

    def attach(self, runtime: Runtime) -> None:
        self._runtime = runtime
        on = partial(runtime.on, order=Slot.SIGNALS, durable=True)
        declare_votes(runtime)
        on("run.started", self._install)
        on("prepare_loader.completed", self._cover, order=Slot.SIGNALS_END)
        for machine in ("train_epoch", "validation_loader", "test_loader", "predict_loader"):
            runtime.bus.around(machine, self._go_through_loader, order=Slot.SIGNALS_END)
        on("vote", self._vote)
        on("voted", self._follow)
        on("restore.completed", self._note_training)
        on("teardown.ready", self._begin_teardown)
        for ending in ("completed", "failed", "suspended"):
            on(f"run.{ending}", self._end_run, order=Slot.SIGNALS_END)

    def _install(self, event: Event) -> None:
        self._received = self._exception = None
        self._overdue = self._put_off = self._tearing_down = self._trained = False
        if threading.current_thread() is not threading.main_thread():
            self._shield = Shield(self._runtime, ())
            return
        self._pid = os.getpid()
        requeue = [_REQUEUE] if _REQUEUE and cluster.slurm_job() and event.trainer.state.fn is TrainerFn.FITTING else []
        for number in (signal.SIGINT, signal.SIGTERM, *requeue):
            # None is a handler from outside Python, which couldn't be put back.
            if signal.getsignal(number) not in (None, signal.SIG_IGN):
                self._hosts[number] = signal.signal(number, self._handle)
        self._shield = Shield(self._runtime, self._hosts)

    def _cover(self, event: LoaderEvent) -> None:
        if self._shield is not None:
            self._shield.cover(event.loader)

    def _go_through_loader(self, event: LoaderEvent, work: Callable[[], Any]) -> Any:
        self._cover(event)  # A subscriber may have put in another one for this pass.
        try:
            return work()
        except Exception:
            if self._exception is None or self._runtime.bus.machines["fetch"].state != "failed":
                raise
            # The signal has also ended a process that the loader needs. A resume repeats the fetch.
            raise self._exception  # noqa: B904

    def _note_training(self, event: Event) -> None:
        self._trained = True

    def _vote(self, event: VoteEvent) -> None:
        if self._received is not None:
            event.ballot["signal"] = int(self._received)

    def _follow(self, event: VoteEvent) -> None:
        """A signal to one rank is a signal to all. If they got different ones, they go by the same of them."""
        if numbers := [ballot["signal"] for ballot in event.ballots if "signal" in ballot]:
            number = next((each for each in numbers if each == _REQUEUE), numbers[0])
            if number != self._received:
                self._received, self._exception = number, _exception_for(number)
                self._runtime.suspension = None
                self._runtime.suspend(None if self._goes_to_host else self._exception)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._pid:
            # A forked child that has no shield. It must outlive a Ctrl-C, since the batch is still to be finished.
            if number == signal.SIGTERM:
                signal.signal(number, signal.SIG_DFL)
                signal.raise_signal(number)
            return
        if number == _REQUEUE and self._tearing_down:
            return
        if self._received is None:
            self._received, self._exception = number, _exception_for(number)
            self._overlook_deaths()
            self._runtime.suspend(None if self._goes_to_host else self._exception)
            if not self._tearing_down and self.grace_period < threading.TIMEOUT_MAX:
                self._deadline = Deadline(self.grace_period, self._would_tear, partial(self._run_out, number))
        elif self._overdue:
            self._overdue = False
            if not self._tearing_down and self._exception is not None:
                raise self._exception
        elif number == signal.SIGINT and not self._put_off and self._is_a_bad_moment(frame):
            # The batch most likely ends by itself meanwhile, and the run then leaves in order.
            self._put_off = True
            self._cancel_deadline()
            self._deadline = Deadline(_PATIENCE_SECONDS, self._would_tear, partial(self._run_out, number))
        elif number == signal.SIGINT:
            self._exception = KeyboardInterrupt()
            raise self._exception

    def _overlook_deaths(self) -> None:
        if self._shield is not None:
            self._shield.overlook_deaths()

    def _would_tear(self) -> bool:
        return self._runtime.torn is not None

    def _is_a_bad_moment(self, frame: FrameType | None) -> bool:
        """Whether an exception now would cut an update short, or our own record of the run's progress."""
        bus = self._runtime.bus
        if self._tearing_down or not any(machine.resumable for machine in bus.open_machines):
            return False
        ours = frame is not None and str(frame.f_globals.get("__name__")).startswith(("stepwell.", "stepwell_runtime."))
        between_units = self._runtime.current_unit is None if bus.current is None else bus.current.durable
        # Half of a backward pass is undone only from the window's start, which another optimizer's step has left.
        optimization = self._runtime.optimization
        half_added = bus.machines["backward"].is_open and bool(optimization.stepped and optimization.accumulating)
        return ours or between_units or half_added or self._would_tear()

    def _run_out(self, number: int) -> None:
        self._overdue = True
        if hasattr(signal, "pthread_kill"):
            signal.pthread_kill(threading.main_thread().ident or 0, number)  # This also ends a blocking call.
        else:
            signal.raise_signal(number)

    @property
    def _goes_to_host(self) -> bool:
        host: Any = self._hosts.get(signal.SIGTERM)
        # submitit's handler only logs, and submitit records a function that returns as a job that has succeeded.
        only_logs = str(getattr(host, "__module__", "")).startswith("submitit.") and host.__name__ == "bypass"
        return self._received == signal.SIGTERM and callable(host) and not only_logs

    def _begin_teardown(self, event: Event) -> None:
        self._tearing_down = True
        self._cancel_deadline()
        self._overlook_deaths()
        if self._received is not None and self._received == _REQUEUE and event.exception is self._exception:
            self._requeue()

    def _cancel_deadline(self) -> None:
        deadline, self._deadline = self._deadline, None
        if deadline is not None:
            deadline.cancel()

    def _requeue(self) -> None:
        runtime = self._runtime
        job = cluster.slurm_job()
        assert job is not None
        connector = runtime.require_plugin(Checkpoints, "Requeueing") if self._trained else None
        if connector is not None and connector.writers.intact:
            path = connector.hpc_save(connector.root_dir, next(iter(loggers_of(runtime)), None), slurm_job=job)
            if not connector.writers.leads:
                return
            log.info("Saved %s for job %s.", path, job)
        try:
            command = ["scontrol", "requeue", job]
            subprocess.run(command, check=True, capture_output=True, text=True, timeout=_REQUEUE_TIMEOUT_SECONDS)
        except (OSError, subprocess.SubprocessError) as error:
            reason = getattr(error, "stderr", None) or error
            raise RuntimeError(f"Job {job} could not be requeued: {reason}. Run `scontrol requeue {job}`.") from error

    def _end_run(self, event: RunEvent) -> None:
        self._cancel_deadline()
        host = self._hosts[signal.SIGTERM] if self._goes_to_host else None
        while self._hosts:
            signal.signal(*self._hosts.popitem())
        received, exception = self._received, self._exception
        self._received = self._exception = None
        shield, self._shield = self._shield, None
        if shield is not None:
            # The run ends the workers that it knows of. Those inside a wrapper were spared the signal until now.
            shield.lift(end_workers=received is not None)
        if event.state == "failed":
            by_the_user = isinstance(event.exception, KeyboardInterrupt) and received is None
            if by_the_user or (host is not None and event.exception is exception):
                event.reraise = False
        if host is not None:
            host(signal.SIGTERM, None)
            if event.state == "suspended" or not event.reraise:
                log.warning(
                    "SIGTERM has ended this run unfinished, at step %d. The script goes on, since its own handler of "
                    "that signal has returned. To end the script instead, have the handler call sys.exit.",
                    self._runtime.global_step,
                )

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_deadline": None, "_shield": None}


def _exception_for(number: int) -> BaseException:
    if number == signal.SIGINT:
        return KeyboardInterrupt()
    return SystemExit(0 if number == _REQUEUE else 128 + number)
