"""`stepwell journal FILE`: how the runs in a journal ended, and their trace."""

from __future__ import annotations

import argparse
import os
import sys
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from stepwell.remote.position_text import path_text
from stepwell.remote.text import printable

if TYPE_CHECKING:
    from stepwell.journal.reader import RecordedRun

_HEADLINES = {
    "finished": "finished",
    "failed": "failed",
    "suspended": "suspended",
    "running": "still running",
    "killed": "killed (it recorded no ending, and nothing is writing to the journal)",
    "unknown": "ending unknown (the journal lacks its last part)",
}
_MOST_PROBLEMS = 10


def add_parser(subparsers: Any) -> None:
    summary = "show how the runs in a journal ended"
    parser = subparsers.add_parser("journal", help=summary, description=summary)
    parser.add_argument("file", metavar="FILE", help="a file that the Journal plugin wrote")
    parser.add_argument("--trace", metavar="OUT.json", help="also write Chrome trace events, which Perfetto opens")
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> int:
    from stepwell.journal import JournalError, read_journal
    from stepwell.journal.trace import write_trace

    try:
        contents = read_journal(args.file)
    except JournalError as error:
        return _refuse(str(error))
    for run in contents.runs:
        print(*map(printable, _describe(run)), sep="\n", end="\n\n")
    if not contents.runs:
        print("The journal holds no run.")
    for problem in contents.problems[:_MOST_PROBLEMS]:
        print(printable(problem))
    if len(contents.problems) > _MOST_PROBLEMS:
        print(f"{len(contents.problems) - _MOST_PROBLEMS} more parts can't be read.")
    if args.trace is None:
        return 0
    if os.path.exists(args.trace) and os.path.samefile(args.trace, args.file):
        return _refuse(f"--trace {args.trace!r} is the journal itself. Name another file.")
    try:
        with open(args.trace, "w", encoding="utf-8") as file:
            write_trace(contents.runs, file)
    except OSError as error:
        return _refuse(f"Can't write the trace to {args.trace!r}: {error.strerror}.")
    print(printable(f"Wrote {args.trace}. Open it at https://ui.perfetto.dev."))
    return 0


def _refuse(reason: str) -> int:
    print(printable(reason), file=sys.stderr)
    return 1


def _describe(run: RecordedRun) -> Iterator[str]:
    transitions = run.transitions
    yield f"Run {run.number}, {run.fn} of {run.module}: {_HEADLINES[run.outcome]}"
    yield f"  began    {_clock(run.started_at)}, as pid {run.pid} on {run.host}"
    if run.global_step is not None:
        yield f"  ended    {_clock(run.started_at + run.seconds)}, after {run.seconds:.1f} s, at step {run.global_step}"
    elif transitions:
        last = transitions[-1]
        moment = run.started_at + run.seconds
        name = last.machine if last.number is None else f"{last.machine} {last.number}"
        ago = f", {max(0.0, time.time() - moment):.1f} s ago" if run.outcome == "running" else ""
        yield f"  last     {name} {last.state}, at {_clock(moment)}{ago}"
    if run.path:
        yield f"  where    {path_text(run.path)}"
    if run.exception is not None:
        first, *rest = run.exception.split("\n")
        yield f"  {'raised' if run.global_step is None else 'why':<9}{first}"
        yield from (f"           {line}" for line in rest)
    yield f"  kept     {len(transitions):,} transitions{'' if run.whole else ', not all that there were'}"
    if run.traceback and run.outcome != "suspended":
        yield "  traceback, innermost call last:"
        yield from (f"  {line}" for line in run.traceback.rstrip().split("\n"))


def _clock(moment: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(moment))
