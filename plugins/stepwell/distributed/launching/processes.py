"""How this process was started, and child processes that can't outlive it."""

from __future__ import annotations

import ctypes
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from typing import Any

from stepwell.remote.tie import PR_SET_PDEATHSIG, tied

#: Names the parent where the kernel can't be asked to, so that the child watches it by itself.
_PARENT = "STEPWELL_PARENT_PID"


def is_interactive() -> bool:
    """Whether the code comes from a prompt or a notebook, so that there is no script to run again."""
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    return shell is not None or hasattr(sys, "ps1") or sys.argv[:1] in ([], [""], ["-"])


def start(command: Sequence[str], variables: Mapping[str, str], **options: Any) -> subprocess.Popen[bytes]:
    """Runs `command`, with `variables` added to its environment, for no longer than this process lives."""
    environment = {**os.environ, **variables}
    # As torchrun does: each process would otherwise take a thread for every core.
    environment.setdefault("OMP_NUM_THREADS", "1")
    if sys.platform != "linux":
        environment[_PARENT] = str(os.getpid())
    started: Future[subprocess.Popen[bytes]] = Future()

    def keep() -> None:
        # Linux kills the child when the *thread* that started it ends, so this one stays for as long as the child.
        try:
            child = subprocess.Popen(tied(command), env=environment, stdin=subprocess.DEVNULL, **options)
        except BaseException as error:
            started.set_exception(error)
        else:
            started.set_result(child)
            child.wait()

    threading.Thread(target=keep, name="stepwell-child", daemon=True).start()
    return started.result()


def follow(parent: int | None = None) -> None:
    """In a child: ends this process when `parent` ends. By default that is the one that called `start`."""
    if parent is None:
        if _PARENT not in os.environ:
            return
        parent = int(os.environ.pop(_PARENT))
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
        if os.getppid() != parent:
            os._exit(1)
    else:
        threading.Thread(target=_watch, args=(parent,), name="stepwell-parent", daemon=True).start()


def _watch(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)
