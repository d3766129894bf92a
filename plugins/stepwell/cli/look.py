"""`stepwell ps` and `stepwell inspect`."""

from __future__ import annotations

import argparse
import json
import math
import shutil
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from stepwell.cli import choice, render
from stepwell.remote import NoAnswer, RemoteError, RunAddress, ask, live_runs, printable

_CLEAR = "\x1b[H\x1b[J"


def add_parser(subparsers: Any) -> None:
    ps = subparsers.add_parser("ps", help="list your live runs")
    ps.add_argument("--json", action="store_true", help="print a list of snapshots")
    choice.add_timeout(ps)
    ps.set_defaults(run=_ps)

    inspect = subparsers.add_parser("inspect", help="show where a run is, even a hung one")
    choice.add_run(inspect)
    inspect.add_argument("--json", action="store_true", help="print the snapshot; with --watch, one on each line")
    inspect.add_argument("--watch", action="store_true", help="keep showing it until the run ends")
    inspect.add_argument("--interval", type=choice.seconds, default=1.0, metavar="SECONDS", help="for --watch")
    inspect.add_argument("--full", action="store_true", help="also show closed machines and Stepwell's own frames")
    inspect.set_defaults(run=_inspect)


def _ps(args: argparse.Namespace) -> int:
    runs = live_runs()
    # All at once, so that silent runs cost one timeout together.
    with ThreadPoolExecutor(min(len(runs), 256) or 1) as pool:
        snapshots = [each for each in pool.map(partial(_entry, timeout=args.timeout), runs) if each is not None]
    if args.json:
        print(_json(snapshots, indent=2))
    else:
        print("\n".join(render.listing(snapshots)) if snapshots else printable(choice.no_runs()))
    return 0


def _entry(run: RunAddress, timeout: float) -> dict[str, Any] | None:
    try:
        return ask(run, "snapshot", timeout)
    except RemoteError as error:
        return {"pid": run.pid, "id": run.id, "error": str(error)} if run in live_runs() else None


def _inspect(args: argparse.Namespace) -> int:
    run = choice.choose(args.pid)
    if args.watch:
        return _watch(run, args)
    snapshot = ask(run, "snapshot", args.timeout)
    print(_json(snapshot, indent=2) if args.json else "\n".join(render.report(snapshot, args.full)))
    return 0


def _watch(run: RunAddress, args: argparse.Namespace) -> int:
    while True:
        try:
            snapshot = ask(run, "snapshot", args.timeout)
        except NoAnswer as error:
            print(printable(error), file=sys.stderr)
        except RemoteError:
            if run in live_runs():
                raise
            print(f"Run {run.id} has ended.", file=sys.stderr)
            return 0
        else:
            print(_json(snapshot) if args.json else _frame(render.report(snapshot, args.full)), flush=True)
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
