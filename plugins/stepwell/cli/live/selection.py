"""Which run a command is about, and how long to wait for it."""

from __future__ import annotations

import argparse
import math

from stepwell.remote import RemoteError, RunAddress, folder, live_runs
from stepwell.remote.jobs import Job, jobs_of

#: With Python's start, this keeps a command under a second.
TIMEOUT = 0.7


def add_run(parser: argparse.ArgumentParser, also: str = "") -> None:
    about = f"a PID, or the ID of a run or a job{also}; not needed if only one is live"
    parser.add_argument("pid", nargs="?", metavar="PID", help=about)
    add_timeout(parser)


def add_timeout(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--timeout", type=seconds, default=TIMEOUT, metavar="SECONDS", help="how long to wait (default: %(default)s)"
    )


def seconds(text: str) -> float:
    value = float(text)
    if math.isnan(value) or not 0 < value <= 86400:
        raise argparse.ArgumentTypeError(f"{text!r} is out of range. Give seconds above 0, and up to 86400.")
    return value


def no_runs() -> str:
    return f"No live runs in {folder.location()}."


def choose(wanted: str | None) -> tuple[Job, RunAddress | None]:
    """The job that `wanted` belongs to, and the rank or the run that it names, if it names one."""
    jobs = jobs_of(live_runs())
    if not jobs:
        raise RemoteError(f"{no_runs()} A run must be yours, on this machine, and use the same folder.")
    matching: list[tuple[Job, RunAddress | None]] = []
    for job in jobs:
        if wanted in (None, job.id) or (job.caller is not None and _names(wanted, job.caller)):
            matching.append((job, None))
        else:
            matching += [(job, run) for run in job.ranks.values() if _names(wanted, run)]
    if len(matching) == 1:
        return matching[0]
    if not matching:
        raise RemoteError(f"No live run is {wanted!r}. Give one of: {', '.join(job.first.id for job in jobs)}.")
    names = ", ".join((run or job.first).id for job, run in matching)
    raise RemoteError(f"{len(matching)} runs are live. Give one of: {names}. `stepwell ps` describes them.")


def _names(wanted: str | None, run: RunAddress) -> bool:
    return wanted in (run.id, str(run.pid))
