"""Which run a command is about, and how long to wait for it."""

from __future__ import annotations

import argparse
import math

from stepwell.remote import RemoteError, RunAddress, folder, live_runs

#: With Python's start, this keeps a command under a second.
TIMEOUT = 0.7


def add_run(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("pid", nargs="?", metavar="PID", help="a PID or a run's ID; not needed with one live run")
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


def choose(wanted: str | None) -> RunAddress:
    runs = live_runs()
    if not runs:
        raise RemoteError(f"{no_runs()} A run must be yours, on this machine, and use the same folder.")
    matching = [run for run in runs if wanted in (None, run.id, str(run.pid))]
    if len(matching) == 1:
        return matching[0]
    if not matching:
        raise RemoteError(f"No live run is {wanted!r}. Give one of: {', '.join(run.id for run in runs)}.")
    names = ", ".join(run.id for run in matching)
    raise RemoteError(f"{len(matching)} runs are live. Give one of: {names}. `stepwell ps` describes them.")
