"""The process that stays with a job: it holds the job's lock, starts and restarts the script, and notes how that ended.

It is no child of the host, which therefore may end first, and has nothing to wait for.
"""

from __future__ import annotations

import os
import signal
from contextlib import suppress

from stepwell.cli import run
from stepwell.launcher.job_folder import JobFolder
from stepwell.launcher.restarts import STOPPED, STOPS, start_until_done
from stepwell.launcher.script import Command
from stepwell.launcher.store import Store


def main(path: str, ready: int) -> None:
    """Closes the descriptor `ready` when the script has a process."""
    if os.fork():
        os._exit(0)
    os.setsid()
    # The host's ways with signals are inherited, and aren't the job's.
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    for number in (*STOPS, signal.SIGCHLD):
        signal.signal(number, signal.SIG_DFL)
    folder = JobFolder(path)
    command = folder.read("job")["command"]
    options, arguments = run.parse(command)
    store = Store(Command(options.module or options.script, bool(options.module), arguments))

    def started(pid: int, count: int) -> None:
        folder.write("process", supervisor=os.getpid(), pid=pid, restart=count)
        if not count:
            os.close(ready)

    code, asked = start_until_done(command, options.restarts, store, started)
    endings, _ = folder.lines("endings")
    last = endings[-1]["name"] if endings else None
    if code in STOPPED or (code == 0 and (last == "run.suspended" or (asked and last != "run.completed"))):
        outcome = "stopped"
    else:
        outcome = "finished" if code == 0 else "killed" if code < 0 else "failed"
    with suppress(OSError):
        folder.write("ending", outcome=outcome, code=code)
    if outcome != "finished":
        os.killpg(0, signal.SIGKILL)  # Whatever the script had no time to end, and this process.
    os._exit(0)
