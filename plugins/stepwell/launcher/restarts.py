"""`--restarts`: running the command in a child process, and again whenever that dies. Imports no torch."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress

from stepwell.launcher.store import Store
from stepwell.remote.tie import describe_end, tied
from stepwell_runtime.api import MisconfigurationException

#: Set in the child, and so in the ranks that it starts, which therefore supervise nothing themselves.
RESTART_COUNT = "STEPWELL_RESTART_COUNT"
#: So many restarts in a row may end where the one before them did.
MOST_WITHOUT_PROGRESS = 3

_PAUSE_SECONDS = 1.0
STOPS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
#: How a script ends that somebody has stopped on purpose.
STOPPED = {code for number in STOPS for code in (-number, 128 + number)}


def needs_supervisor(restarts: int) -> bool:
    """Whether this process is to start the script again. The ranks of a launcher leave that to torchrun's agent."""
    if not restarts or RESTART_COUNT in os.environ:
        return False
    if "TORCHELASTIC_RUN_ID" in os.environ:
        if os.environ.get("TORCHELASTIC_MAX_RESTARTS") == "0":
            raise MisconfigurationException(
                f"torchrun restarts these ranks, and its --max-restarts is 0. Give it --max-restarts {restarts}."
            )
        return False
    if any(os.environ.get(name, "1") != "1" for name in ("WORLD_SIZE", "SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE")):
        raise MisconfigurationException(
            "--restarts can't bring back one rank of a job without the others. Start the ranks with "
            f"torchrun --max-restarts {restarts} -m stepwell run --restarts {restarts} ..."
        )
    return True


def supervise(arguments: list[str], restarts: int, store: Store) -> int:
    """Runs `stepwell run` with `arguments` until it ends well, and ends as its last start did."""
    code, _ = start_until_done(arguments, restarts, store)
    if code < 0 and -code in STOPS:  # A shell's loop stops only if its command was killed by the signal.
        signal.signal(-code, signal.SIG_DFL)
        signal.raise_signal(-code)
    return code if code >= 0 else 128 - code


def start_until_done(
    arguments: list[str], restarts: int, store: Store, started: Callable[[int, int], None] | None = None
) -> tuple[int, bool]:
    """The last start's code, and whether a signal asked for the end. `started` hears each start's PID and number."""
    child: subprocess.Popen[bytes] | None = None
    stopped = False

    def pass_on(number: int, frame: object) -> None:
        nonlocal stopped
        stopped = stopped or number in STOPS
        if child is not None and not _terminal_has_sent(number):
            child.send_signal(number)

    for number in (*STOPS, signal.SIGUSR1, signal.SIGUSR2):
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, pass_on)
    flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    command, progress, stuck = [sys.executable, *flags, "-m", "stepwell", "run", *arguments], None, 0
    for count in range(restarts + 1):
        child = subprocess.Popen(tied(command), env={**os.environ, RESTART_COUNT: str(count)})
        if stopped:  # The signal came too early to be passed on.
            child.terminate()
        if started is not None:
            started(child.pid, count)
        code = child.wait()
        if code == 0 or code in STOPPED or stopped or not restarts:
            break
        before, progress = progress, _progress(store)
        stuck = stuck + 1 if progress == before else 0
        how = describe_end(code)
        if stuck == MOST_WITHOUT_PROGRESS or count == restarts:
            why = f"{stuck} restarts in a row got no further" if count < restarts else f"--restarts is {restarts}"
            print(f"stepwell: The script {how}. Giving up, since {why}.", file=sys.stderr)
            break
        print(f"stepwell: The script {how}. Restart {count + 1} of {restarts}.", file=sys.stderr)
        time.sleep(_PAUSE_SECONDS * stuck)
        if stopped:
            break
    return code, stopped


def _progress(store: Store) -> set[tuple[str, int, bool]]:
    """How far the saved fits have got."""
    return {(fit.id, fit.step, fit.outcome == "finished") for fit in store.fits() if fit.step}


def _terminal_has_sent(number: int) -> bool:
    """The child has had a Ctrl-C as well, and would take another for a second one."""
    with suppress(OSError), open("/dev/tty", "rb") as terminal:
        return number in (signal.SIGINT, signal.SIGQUIT) and os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False
