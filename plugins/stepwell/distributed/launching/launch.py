"""Bringing a job's ranks together, and first starting this machine's if no launcher has: each runs the script again."""

from __future__ import annotations

import atexit
import ctypes
import logging
import multiprocessing
import os
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta

import torch

from stepwell.distributed.launching import environment, processes, rendezvous
from stepwell.distributed.launching.environment import Launcher, Placement
from stepwell.distributed.launching.store import Store
from stepwell.remote.tie import describe_end
from stepwell_runtime.api import DeadlockDetectedException, MisconfigurationException

log = logging.getLogger("stepwell")

#: How long the other ranks get to save and end, once this one's script has ended with an exception.
_GRACE_SECONDS = 20.0
_TELL_AFTER_SECONDS = 10.0

# The ranks run the whole script, so they belong to the process and not to a trainer.
_children: Children | None = None


def assemble(placement: Placement, timeout: timedelta) -> tuple[Placement, Store]:
    """Returns once all ranks are there, with what they need to form their groups."""
    global _children
    processes.follow()
    first = placement.starts > 1 and _children is None
    command = _command() if first else []
    if _children is not None:
        placement = _children.placement
    if placement.rank == 0 and not placement.launchers_store and placement.port not in rendezvous.served:
        placement = replace(placement, port=rendezvous.serve(rendezvous.listen(placement), timeout))
    if first:
        _children = Children(placement, command)
    # It is too late for OMP_NUM_THREADS here, and the script may set a number itself. A child has been through both.
    threads = {f"threads/{placement.rank}": str(torch.get_num_threads())} if placement.local_rank == 1 else {}
    roll_call = rendezvous.RollCall(placement, timeout, check_children)
    try:
        placement = roll_call.hold(threads)
    except BaseException:
        if _children is not None:
            _children.kill()
        raise
    if first:
        torch.set_num_threads(int(roll_call.store.get(f"threads/{placement.rank + 1}")))
    return placement, roll_call.store


def check_children() -> None:
    """While the ranks join: raises if one that this process has started has ended."""
    if _children is not None:
        _children.check()


def a_child_failed() -> bool:
    """Whether a rank that this process has started has ended badly."""
    return _children is not None and any(child.returncode for child in _children._processes.values())


class Children:
    """This machine's other ranks."""

    def __init__(self, placement: Placement, command: list[str]) -> None:
        self.placement = placement
        self._pid = os.getpid()
        folder = _first_folder()
        environment.own_launch.append(Launcher("An earlier run of this script", placement.world_size, placement.starts))
        self._processes: dict[int, subprocess.Popen[bytes]] = {}
        atexit.register(self._see_out)
        for sibling in map(placement.sibling, range(1, placement.starts)):
            self._processes[sibling.rank] = processes.start(command, sibling.variables(placement.starts), cwd=folder)

    def check(self) -> None:
        for rank, child in self._processes.items():
            if (code := child.poll()) is not None:
                raise DeadlockDetectedException(
                    f"Rank {rank} {describe_end(code)} before it had joined the others. It runs this same "
                    "script, and must come to this same call of the trainer: see its output above."
                )

    def kill(self) -> None:
        for child in self._processes.values():
            child.kill()
            child.wait()

    def _see_out(self) -> None:
        """At exit: waits for the rest of the children's scripts, and makes a failure of theirs this process's."""
        if os.getpid() != self._pid:
            return
        failed = hasattr(sys, "last_value")
        rendezvous.served.clear()  # A child that waits for another run finds that there will be none.
        try:
            if not self._wait(_GRACE_SECONDS if failed else _TELL_AFTER_SECONDS) and not failed:
                log.warning(
                    "The script has ended on rank %d, which waits for the ranks it started.", self.placement.rank
                )
                self._wait(None)
        finally:
            self.kill()
        ends = [(rank, child.returncode) for rank, child in self._processes.items() if child.returncode]
        if ends and not failed:
            rank, code = ends[0]
            log.error("Rank %d %s.", rank, describe_end(code))
            _exit_with(code if code > 0 else 128 - code)

    def _wait(self, seconds: float | None) -> bool:
        end = None if seconds is None else time.monotonic() + seconds
        try:
            for child in self._processes.values():
                child.wait(None if end is None else max(end - time.monotonic(), 0))
        except subprocess.TimeoutExpired:
            return False
        return True


def _exit_with(code: int) -> None:
    """Python ignores a `SystemExit` at this point, and `os._exit` would skip closing the script's files."""
    with suppress(AttributeError, OSError, TypeError):
        library = ctypes.CDLL(None)
        if not library["__cxa_atexit"](library["_exit"], ctypes.c_void_p(code), None):
            return
    sys.stdout.flush()
    os._exit(code)


def _command() -> list[str]:
    """The command that started this process, with the interpreter's options."""
    if processes.is_interactive():
        where = "an interactive session, which has none"
        instead = "ddp_notebook"
    elif "PYTEST_CURRENT_TEST" in os.environ and "_pytest" in sys.modules:
        where = "pytest, which would run all its tests again"
        instead = "ddp_spawn"
    elif multiprocessing.parent_process() is not None:
        where = "a worker of multiprocessing, which has none of its own"
        instead = "ddp_spawn"
    else:
        return [sys.executable, *sys.orig_argv[1:]]
    raise MisconfigurationException(
        f"'ddp' and 'fsdp' start the other ranks by running the script again, and this is {where}. "
        f"Give strategy={instead!r} or devices=1, or put the code in a script."
    )


def _first_folder() -> str | None:
    """Where the command was given, as far as that can be told: the script may have changed folders since."""
    main = sys.modules["__main__"]
    path = getattr(main, "__file__", None) or ""
    spec = getattr(main, "__spec__", None)
    if spec is not None and "-m" in sys.orig_argv:
        # Python has put that folder on the path. A module that was found elsewhere will be found again.
        root = path.removesuffix(f"{os.sep}{spec.name.replace('.', os.sep)}.py")
        return root if root == sys.path[0] else None
    relative = (each for each in sys.orig_argv[1:] if path.endswith(os.sep + each))
    return next((path.removesuffix(each) for each in relative), None)
