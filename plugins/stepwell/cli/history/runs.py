"""`stepwell runs`: the runs below a folder, ended ones too."""

from __future__ import annotations

import argparse
import json
import sys
from typing import Any

from stepwell.cli.history import text
from stepwell.remote.text import printable

_LONGEST_REASON = 70


def add_parser(subparsers: Any) -> None:
    parser = text.add_command(subparsers, "runs", "list the runs below a folder, and how each ended", _run)
    parser.add_argument("folder", nargs="?", metavar="DIR", help="the same as --dir")
    parser.add_argument("--json", action="store_true", help="print a list of objects")


def _run(args: argparse.Namespace) -> int:
    from stepwell.history import find_runs

    problems: list[str] = []
    runs = find_runs(args.folder or args.dir, problems)
    if args.json:
        print(json.dumps([vars(each) for each in runs]))
    elif runs:
        rows = [("ID", "OUTCOME", "STEP", "LAST SEEN", "MODULE", "FOLDER", "")]
        for run in runs:
            reason = run.reason if run.outcome in ("failed", "stopped") else ""
            reason = reason if len(reason) <= _LONGEST_REASON else f"{reason[: _LONGEST_REASON - 1]}…"
            cells = run.outcome, str(run.global_step), text.clock(run.updated_at)[:-3], run.module
            rows.append((run.id, *cells, text.folder_of(run.path), reason))
        text.print_table(rows)
    elif not problems:
        print(printable(f"No runs below {args.folder or args.dir}. A run keeps a record in its log folder."))
    for problem in problems:
        print(f"stepwell: {printable(problem)}", file=sys.stderr)
    return int(bool(problems) and not runs)
