"""A journal as Chrome trace events: a process for each run, and a slice for each pass."""

from __future__ import annotations

import json
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, TextIO

from stepwell.journal.reader import OPEN_STATES, RecordedRun, Stretch
from stepwell.remote.position_text import path_text


def write_trace(runs: list[RecordedRun], file: TextIO) -> None:
    file.write('{"displayTimeUnit": "ms", "traceEvents": [')
    separator = "\n"
    origin = min((run.started_at for run in runs), default=0.0)
    for run in runs:
        for event in _events(run, run.started_at - origin):
            file.write(separator + json.dumps({**event, "pid": run.number, "tid": run.number}))
            separator = ",\n"
    file.write("\n]}\n")


def _events(run: RecordedRun, offset: float) -> Iterator[dict[str, Any]]:
    yield {"ph": "M", "name": "process_name", "args": {"name": f"{run.fn} of {run.module}, {run.outcome}"}}
    yield {"ph": "M", "name": "thread_name", "args": {"name": f"pid {run.pid}"}}
    latest = 0.0
    for stretch in run.stretches:
        for phase, name, seconds, arguments in _edges(stretch):
            latest = max(latest, seconds)
            yield {"ph": phase, "name": name, "cat": "pass", "ts": _microseconds(offset + latest), "args": arguments}
    arguments = {"path": path_text(run.path), "exception": run.exception or ""}
    moment = _microseconds(offset + max(latest, run.seconds))
    yield {"ph": "i", "s": "p", "name": run.outcome, "cat": "ending", "ts": moment, "args": arguments}


def _edges(stretch: Stretch) -> Iterator[tuple[str, str, float, dict[str, Any]]]:
    """Beginnings and ends that always nest, also where the stretch starts or stops inside a pass."""
    if not stretch.transitions:
        return
    #: For each open pass, outermost first, when it entered each state.
    stack: dict[str, dict[str, float]] = {}

    def begin(machine: str, number: int | None, seconds: float) -> tuple[str, str, float, dict[str, Any]]:
        stack[machine] = {}
        return "B", machine, seconds, {} if number is None else {"number": number}

    def end(state: str, seconds: float) -> tuple[str, str, float, dict[str, Any]]:
        machine, entered = stack.popitem()
        spans = zip(entered, pairwise([*entered.values(), seconds]), strict=True)
        spent = {f"{name}_us": _microseconds(until - since) for name, (since, until) in spans}
        return "E", machine, seconds, {"ended": state, **spent}

    for machine, state, number in stretch.open:
        if machine not in stack and state in OPEN_STATES:
            yield begin(machine, number, stretch.transitions[0].seconds)
    for machine, state, number, seconds in stretch.transitions:
        if machine not in stack:
            yield begin(machine, number, seconds)
        while next(reversed(stack)) != machine:
            yield end("unrecorded", seconds)
        if state in OPEN_STATES:
            stack[machine][state] = seconds
        else:
            yield end(state, seconds)
    while stack:
        yield end("unrecorded", stretch.transitions[-1].seconds)


def _microseconds(seconds: float) -> int:
    return round(seconds * 1e6)
