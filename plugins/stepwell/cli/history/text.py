"""What the commands that read records have in common."""

from __future__ import annotations

import argparse
import os
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from stepwell.remote.text import printable

RUN_HELP = "an id from `stepwell runs` or its start, a run's log folder, or its record"
_Command = Callable[[argparse.Namespace], int]


def add_command(subparsers: Any, name: str, summary: str, run: _Command) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = subparsers.add_parser(name, help=summary, description=summary)
    parser.add_argument("--dir", default=".", metavar="DIR", help="where to look for runs; by default, below here")
    parser.set_defaults(run=partial(_refusing, run))
    return parser


def _refusing(run: _Command, args: argparse.Namespace) -> int:
    from stepwell.history import HistoryError

    try:
        return run(args)
    except BrokenPipeError:
        raise
    except Exception as error:
        # What an object store's library raises, as for missing credentials, has no common base.
        remote = any("://" in each for each in vars(args).values() if isinstance(each, str))
        if not (remote or isinstance(error, HistoryError | OSError)):
            raise
        print(f"stepwell: {printable(error)}", file=sys.stderr)
        return 1


def clock(moment: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(moment))


def short_path(path: str) -> str:
    return path.removeprefix(os.getcwd() + os.sep)


def folder_of(path: str) -> str:
    return os.path.dirname(short_path(path)) or "."


def print_table(rows: Iterable[Sequence[str]]) -> None:
    table = [[cell if cell.isprintable() else printable(cell) for cell in row] for row in rows]
    widths = [min(max(map(len, column)), 60) for column in zip(*table, strict=True)]
    print("\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in table))
