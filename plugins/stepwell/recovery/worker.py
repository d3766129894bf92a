"""A loader's worker that ignores the job's signals from its first moment, and ends when its parent says so or dies.

A new process inherits which signals are blocked. So they are blocked around its start, until it has its handlers.
"""

from __future__ import annotations

import multiprocessing
import os
import signal
import threading
import weakref
from collections.abc import Collection, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import cache, partial
from multiprocessing import context, forkserver, resource_tracker, util
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any

from torch.utils.data._utils import signal_handling

from stepwell.recovery import worker_stacks

_POLL_SECONDS = 0.5
#: How long a worker that was told to end has for that, before it is killed.
_PATIENCE_SECONDS = 1.0


@contextmanager
def _blocked(numbers: Collection[int]) -> Iterator[None]:
    before = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def start_tracker(numbers: Collection[int]) -> None:
    """Starts multiprocessing's resource tracker, which by itself outlives SIGINT and SIGTERM but not SIGUSR1."""
    with _blocked(numbers):
        resource_tracker.ensure_running()


class _Worker(BaseProcess):
    _popen: Any

    def __init__(self, numbers: Collection[int], *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._numbers = numbers

    def start(self) -> None:
        self._orders, orders = multiprocessing.Pipe()
        util.register_after_fork(orders, Connection.close)  # A forked worker would hold both ends.
        with self._orders:
            self._launch()
        # Not this class's `terminate`, which multiprocessing passes by when the interpreter exits.
        self._popen.terminate = partial(_terminate, weakref.proxy(self._popen), orders)
        worker_stacks.listen_to(self, orders)

    def _launch(self) -> None:
        with _blocked(self._numbers):
            super().start()

    def run(self) -> None:
        signal.set_wakeup_fd(-1)  # A forked copy of it would tell the parent's event loop of this process's signals.
        # torch's handlers include one that dies of SIGTERM. They are installed here, and not again after ours.
        torchs: Any = signal_handling
        torchs._set_worker_signal_handlers()
        torchs._set_worker_signal_handlers = _nothing
        for number in self._numbers:
            # Not SIG_IGN, which the programs that a dataset runs would inherit.
            signal.signal(number, _nothing)
            signal.siginterrupt(number, False)
        worker_stacks.answer_on(self._orders)
        threading.Thread(target=self._follow, args=(os.getppid(),), name="stepwell-parent", daemon=True).start()
        signal.pthread_sigmask(signal.SIG_UNBLOCK, self._numbers)
        super().run()

    def _follow(self, starter: int) -> None:
        """torch looks for the parent only between batches, and takes a fork server for it."""
        parent = multiprocessing.parent_process()
        assert parent is not None
        # The pipes stay open after the parent's death if another of its forked children holds them.
        while os.getppid() == starter and not wait([self._orders, parent.sentinel], _POLL_SECONDS):
            pass
        os._exit(0)  # As torch's handler does. For any other code, torch raises in the parent.


def _terminate(process: Any, orders: Connection) -> None:
    with suppress(OSError):
        orders.send_bytes(b"")
    if process.wait(_PATIENCE_SECONDS) is None:
        process.kill()


def _nothing(*_: Any) -> None:
    pass


class _Forked(_Worker, context.ForkProcess):
    pass


class _Spawned(_Worker, context.SpawnProcess):
    def _launch(self) -> None:
        # A start lasts until the child has read the dataset, which is for ever if the script fails to import there.
        # So the signals are blocked in another thread, and this one can still be interrupted.
        started: Future[None] = Future()
        launch = super()._launch

        def attempt() -> None:
            try:
                launch()
            except BaseException as error:
                started.set_exception(error)
            else:
                started.set_result(None)

        threading.Thread(target=attempt, name="stepwell-spawn", daemon=True).start()
        started.result()


class _Served(_Worker, context.ForkServerProcess):
    def _launch(self) -> None:
        # The server must outlive the signals too, and it hands on the blocked ones to all that it forks. So it can't
        # be the one that serves the host's own processes.
        hosts: Any = forkserver._forkserver
        server = _own_server(os.getpid(), frozenset(self._numbers))
        connect = forkserver.connect_to_new_process
        server.set_forkserver_preload(hosts._preload_modules)
        with _blocked(self._numbers):
            server.ensure_running()
        forkserver.connect_to_new_process = server.connect_to_new_process
        try:
            BaseProcess.start(self)
        finally:
            forkserver.connect_to_new_process = connect


@cache
def _own_server(pid: int, blocked: frozenset[int]) -> forkserver.ForkServer:
    """One for each process, since a forked child can't use its parent's, and for each set of signals."""
    return forkserver.ForkServer()


KINDS: dict[str, type[_Worker]] = {"fork": _Forked, "spawn": _Spawned, "forkserver": _Served}
