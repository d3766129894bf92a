"""Having Linux kill a child process when its parent dies, and saying how one ended."""

from __future__ import annotations

import os
import signal
import sys
from collections.abc import Sequence

PR_SET_PDEATHSIG = 1
#: Ties itself to the parent and then becomes the command, which keeps the tie. Python's `preexec_fn` could do the
#: same, but may deadlock in a process that has threads.
_TIE = f"""
import ctypes, os, sys
ctypes.CDLL(None).prctl({PR_SET_PDEATHSIG}, ctypes.c_ulong(9))
if os.getppid() == int(sys.argv[1]):
    os.execv(sys.argv[2], sys.argv[2:])
"""


def tied(command: Sequence[str]) -> list[str]:
    """A command that runs `command` until the thread that starts it ends. Elsewhere than on Linux, `command` itself."""
    tie = [sys.executable, "-I", "-S", "-c", _TIE, str(os.getpid())] if sys.platform == "linux" else []
    return [*tie, *command]


def describe_end(code: int) -> str:
    """How a process ended, from the code that `subprocess` reports."""
    if code >= 0:
        return f"exited with code {code}"
    return f"was killed by {next((each.name for each in signal.Signals if each == -code), f'signal {-code}')}"
