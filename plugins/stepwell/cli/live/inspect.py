"""`stepwell ps` and `stepwell inspect`."""

from __future__ import annotations

import argparse
import json
import math
import os
import shutil
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from stepwell.cli.live import ranks, render, selection
from stepwell.remote import NoAnswer, RemoteError, RunAddress, ask, live_runs
from stepwell.remote.jobs import Job, jobs_of
from stepwell.remote.stalls import read_stall
from stepwell.remote.text import printable

_CLEAR = "\x1b[H\x1b[J"
#: What was seen, as data and as lines.
_View = tuple[dict[str, Any], list[str]]


def add_parser(subparsers: Any) -> None:
    ps = subparsers.add_parser("ps", help="list your live runs")
    ps.add_argument("--json", action="store_true", help="print a list of snapshots")
    selection.add_timeout(ps)
    ps.set_defaults(run=_ps)

    inspect = subparsers.add_parser("inspect", help="show where a run is, even a hung one")
    selection.add_run(inspect, ", or the folder of a job that has stalled")
    inspect.add_argument("--rank", type=int, help="the rank to show in detail; by default, the one that differs")
    inspect.add_argument("--json", action="store_true", help="print the snapshot; with --watch, one on each line")
    inspect.add_argument("--watch", action="store_true", help="keep showing it until the run ends")
    inspect.add_argument("--interval", type=selection.seconds, default=1.0, metavar="SECONDS", help="for --watch")
    inspect.add_argument("--full", action="store_true", help="also show closed machines and Stepwell's own frames")
    inspect.set_defaults(run=_inspect)


def _ps(args: argparse.Namespace) -> int:
    snapshots = _survey(jobs_of(live_runs()), args.timeout)
    if args.json:
        print(_json(snapshots, indent=2))
    else:
        print("\n".join(render.listing(snapshots)) if snapshots else printable(selection.no_runs()))
    return 0


def _survey(jobs: list[Job], timeout: float) -> list[dict[str, Any]]:
    """A snapshot or an error for each run that is still live."""
    asked = [partial(_entry, job, rank, timeout) for job in jobs for rank in job.ranks]
    # All at once, so that silent runs cost one timeout together, and ranks are seen at nearly the same moment.
    with ThreadPoolExecutor(min(len(asked), 256) or 1) as pool:
        return [each for each in pool.map(lambda entry: entry(), asked) if each is not None]


def _entry(job: Job, rank: int, timeout: float) -> dict[str, Any] | None:
    run = job.ranks[rank]
    part = {"job": job.id, "rank": rank, "world_size": job.world_size}
    try:
        return {**ask(run, "snapshot", timeout), **part}
    except RemoteError as error:
        silent = isinstance(error, NoAnswer)
        entry = {"pid": run.pid, "id": run.id, "error": str(error), "timed_out": silent, **part}
        return entry if run in live_runs() else None


def _inspect(args: argparse.Namespace) -> int:
    if args.pid is not None and _is_a_folder(args.pid):
        view = partial(_stall_view, args)
    else:
        job, named = selection.choose(args.pid)
        view = partial(_job_view, job, named, args)
    if args.watch:
        return _watch(view, args)
    data, lines = view()
    print(_json(data, indent=2) if args.json else "\n".join(lines))
    return 0


def _is_a_folder(word: str) -> bool:
    return os.sep in word or (os.path.isdir(word) and not word.isdecimal())


class _Ended(RemoteError):
    pass


def _job_view(job: Job, named: RunAddress | None, args: argparse.Namespace) -> _View:
    if job.id is None:
        # It may have become a rank since, or have started some.
        job = next((each for each in jobs_of(live_runs()) if job.first in (*each.ranks.values(), each.caller)), job)
    else:
        job = next((each for each in jobs_of(live_runs()) if each.id == job.id), job)
    if not (snapshots := _survey([job], args.timeout)):
        raise _Ended(f"Run {job.id or job.first.id} has ended.")
    if all("error" in each for each in snapshots):
        raise (NoAnswer if snapshots[0]["timed_out"] else RemoteError)(snapshots[0]["error"])
    if job.id is None:
        return snapshots[0], render.report(snapshots[0], args.full)
    compared = ranks.live(job.id, job.world_size, snapshots)
    chosen = next((rank for rank, run in job.ranks.items() if run == named), args.rank)
    return compared, ranks.report(compared, args.full, chosen)


def _stall_view(args: argparse.Namespace) -> _View:
    compared = ranks.stalled(read_stall(args.pid))
    return compared, ranks.report(compared, args.full, args.rank)


def _watch(view: Callable[[], _View], args: argparse.Namespace) -> int:
    while True:
        try:
            data, lines = view()
        except NoAnswer as error:
            print(printable(error), file=sys.stderr)
        except _Ended as error:
            print(printable(error), file=sys.stderr)
            return 0
        else:
            print(_json(data) if args.json else _frame(lines), flush=True)
        time.sleep(args.interval)


def _frame(lines: list[str]) -> str:
    if not sys.stdout.isatty():
        return "\n".join([*lines, ""])
    columns, rows = shutil.get_terminal_size()
    room = max(rows - 2 - len(lines[0]) // columns, 8)
    if len(lines) > room:  # The first line and the innermost frames matter most.
        lines = [*lines[: room - 5], "...", *lines[-4:]]
    return _CLEAR + "\n".join([lines[0], *(line[:columns] for line in lines[1:])])


def _json(value: Any, indent: int | None = None) -> str:
    return json.dumps(_finite(value), indent=indent, allow_nan=False)


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become the texts that `float` and JavaScript's `Number` read."""
    if isinstance(value, dict):
        return {key: _finite(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_finite(each) for each in value]
    return json.dumps(value) if isinstance(value, float) and not math.isfinite(value) else value
