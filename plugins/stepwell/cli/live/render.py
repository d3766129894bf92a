"""Snapshots as lines for a terminal. Every line has been through `printable`."""

from __future__ import annotations

import os
import time
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import Any

from stepwell.remote.position_text import SEPARATOR, label, path, path_text
from stepwell.remote.text import printable

Snapshot = dict[str, Any]

_COUNTERS = ("ready", "started", "processed", "completed")
_STACK = "Stack of the training thread, innermost last"


def duration(seconds: float) -> str:
    if seconds < 1:
        return f"{max(seconds, 0) * 1000:.0f} ms"
    if seconds < 60:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(int(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def headline(snapshot: Snapshot) -> str:
    """The open machines from the outside in, and how long the innermost has been in its state."""
    innermost = snapshot["machines"][(snapshot["active"] or ["run"])[-1]]
    return printable(f"{path_text(path(snapshot))} ({duration(innermost['seconds'])})")


def report(snapshot: Snapshot, full: bool = False) -> list[str]:
    facts = [
        ("Run", f"{snapshot['id']}: {snapshot['fn']} of {snapshot['module']}, {status(snapshot)}"),
        ("Command", " ".join(snapshot["command"])),
        ("Progress", _progress(snapshot)),
        ("Handler", snapshot["handler"] or "none"),
    ]
    sections = {
        "Machines": _tree(snapshot, full),
        "Metrics": _numbers(snapshot["metrics"].items()),
        "Learning rates": _numbers(zip(snapshot["learning_rate_names"], snapshot["learning_rates"], strict=True)),
        "Changes from outside": snapshot["changes"][-10:],
        "Incidents": snapshot.get("incidents", []),
        "Exception": (snapshot["exception"] or "").split("\n") if snapshot["exception"] else [],
        _STACK: _stack(snapshot["stack"], full),
        **_workers(snapshot, full),
    }
    return [headline(snapshot), "", *columns(facts), *_sections(sections)]


def stall(snapshot: Snapshot, full: bool = False) -> list[str]:
    """What a rank has written about a stall."""
    sections = {"Machines": _tree(snapshot, full), _STACK: _stack(snapshot["stack"], full), **_workers(snapshot, full)}
    if full:
        sections.update((name, text.rstrip().split("\n")) for name, text in list(snapshot["stacks"].items())[1:])
    return [headline(snapshot), "", *columns([("Handler", snapshot["handler"] or "none")]), *_sections(sections)]


def _workers(snapshot: Snapshot, full: bool) -> dict[str, list[str]]:
    workers = snapshot.get("workers", ())
    return {
        f"Stack of the loader's worker {each['pid']}, innermost last": _stack(each["stack"], full) for each in workers
    }


def _sections(sections: dict[str, list[str]]) -> list[str]:
    lines = []
    for title, body in sections.items():
        if body:
            lines += ["", printable(title), *(f"  {printable(line)}" for line in body)]
    return lines


def listing(snapshots: list[Snapshot]) -> list[str]:
    """A row for each run. If some are ranks, two more columns say of which job."""
    rows: list[Sequence[object]] = [("PID", "ID", "SCRIPT", "MODULE", "STATUS", "EPOCH", "STEP", "AGE", "WHERE")]
    for each in snapshots:
        if "error" in each:
            rows.append((each["pid"], each["id"], "-", "-", "no answer", "-", "-", "-", each["error"]))
            continue
        script = os.path.basename(each["command"][0]) if each["command"] else ""
        what = (each["pid"], each["id"], script or "-", each["module"], status(each))
        age = duration(time.time() - each["started_at"])
        rows.append((*what, each["epoch"], each["global_step"], age, headline(each).rpartition(SEPARATOR)[2]))
    if any(each.get("job") for each in snapshots):
        parts = [("JOB", "RANK")]
        previous = None
        for each in snapshots:
            job = each.get("job")
            parts.append((job * (job != previous), f"{each['rank']} of {each['world_size']}") if job else ("-", "-"))
            previous = job
        rows = [(*part, *row) for part, row in zip(parts, rows, strict=True)]
    return columns(rows)


def status(snapshot: Snapshot) -> str:
    return "paused" if snapshot["paused"] else "pausing" if snapshot.get("pausing") else str(snapshot["status"])


def _progress(snapshot: Snapshot) -> str:
    epochs, steps, batches = (snapshot[key] for key in ("max_epochs", "max_steps", "batches_per_epoch"))
    parts = [f"epoch {snapshot['epoch']}", f"step {snapshot['global_step']}"]
    if snapshot["fn"] == "fit":
        parts = [
            part + f" of {limit}" * (limit is not None) for part, limit in zip(parts, (epochs, steps), strict=True)
        ]
        parts += [f"{batches} batches an epoch"] * (batches is not None)
    return ", ".join([*parts, f"running for {duration(time.time() - snapshot['started_at'])}"])


def _tree(snapshot: Snapshot, full: bool) -> list[str]:
    machines, active = snapshot["machines"], snapshot["active"]
    labels = {
        name: "  " * (depth - 1) + "└ " * bool(depth) + label(snapshot, name) for depth, name in enumerate(active)
    }
    for name, machine in machines.items():
        if machine["state"] == "failed" or (full and machine["state"] != "idle"):
            labels.setdefault(name, name)
    rows: list[Sequence[object]] = [("", "state", "for", *_COUNTERS)]
    for name, text in labels.items():
        machine = machines[name]
        rows.append((text, machine["state"], duration(machine["seconds"]), *map(machine["total"].get, _COUNTERS)))
    return columns(rows)


def _stack(frames: list[dict[str, Any]], full: bool) -> list[str]:
    lines = []
    last = len(frames) - 1
    for hidden, group in groupby(enumerate(frames), lambda at: at[1]["internal"] and not full and at[0] != last):
        if hidden:
            lines.append(f"... {len(list(group))} in Stepwell")
            continue
        for _, frame in group:
            lines.append(f"{frame['file']}:{frame['line']} in {frame['function']}")
            lines += [f"    {frame['code']}"] * bool(frame["code"])
    return lines


def _numbers(values: Iterable[tuple[str, float]]) -> list[str]:
    return columns((name, f"{value:.6g}") for name, value in values)


def columns(rows: Iterable[Sequence[object]]) -> list[str]:
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
