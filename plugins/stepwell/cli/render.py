"""Snapshots as lines for a terminal. Every line has been through `printable`."""

from __future__ import annotations

import os
import time
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import Any

from stepwell.remote import printable

Snapshot = dict[str, Any]

_COUNTERS = ("ready", "started", "processed", "completed")
#: The machines that only lead from a batch to its work. The first line names one only if it's the innermost.
_PLUMBING = ("training_batch_loop", "optimizer_loop", "manual_optimization", "optimizer_step", "closure")


def duration(seconds: float) -> str:
    if seconds < 1:
        return f"{max(seconds, 0) * 1000:.0f} ms"
    if seconds < 60:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(int(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def headline(snapshot: Snapshot) -> str:
    """The open machines from the outside in, and how long the innermost has been in its state."""
    active, machines = snapshot["active"], snapshot["machines"]
    if not active:
        return f"run {machines['run']['state']} ({duration(machines['run']['seconds'])})"
    names = [name for name in active[:-1] if name not in _PLUMBING] + active[-1:]
    path = " › ".join(f"{_label(snapshot, name)} {machines[name]['state']}" for name in names)
    return printable(f"{path} ({duration(machines[active[-1]]['seconds'])})")


def report(snapshot: Snapshot, full: bool = False) -> list[str]:
    facts = [
        ("Run", f"{snapshot['id']}: {snapshot['fn']} of {snapshot['module']}, {_status(snapshot)}"),
        ("Command", " ".join(snapshot["command"])),
        ("Progress", _progress(snapshot)),
        ("Handler", snapshot["handler"] or "none"),
    ]
    sections = {
        "Machines": _tree(snapshot, full),
        "Metrics": _numbers(snapshot["metrics"].items()),
        "Learning rates": _numbers(zip(snapshot["learning_rate_names"], snapshot["learning_rates"], strict=True)),
        "Changes from outside": snapshot["changes"][-10:],
        "Exception": (snapshot["exception"] or "").split("\n") if snapshot["exception"] else [],
        "Stack of the training thread, innermost last": _stack(snapshot["stack"], full),
    }
    lines = [headline(snapshot), "", *_columns(facts)]
    for title, body in sections.items():
        if body:
            lines += ["", title, *(f"  {printable(line)}" for line in body)]
    return lines


def listing(snapshots: list[Snapshot]) -> list[str]:
    rows: list[Sequence[object]] = [("PID", "ID", "SCRIPT", "MODULE", "STATUS", "EPOCH", "STEP", "AGE", "WHERE")]
    for each in snapshots:
        if "error" in each:
            rows.append((each["pid"], each["id"], "-", "-", "no answer", "-", "-", "-", each["error"]))
            continue
        script = os.path.basename(each["command"][0]) if each["command"] else ""
        what = (each["pid"], each["id"], script or "-", each["module"], _status(each))
        age = duration(time.time() - each["started_at"])
        rows.append((*what, each["epoch"], each["global_step"], age, headline(each).rpartition(" › ")[2]))
    return _columns(rows)


def _status(snapshot: Snapshot) -> str:
    return "paused" if snapshot["paused"] else "pausing" if snapshot["pausing"] else str(snapshot["status"])


def _progress(snapshot: Snapshot) -> str:
    epochs, steps, batches = (snapshot[key] for key in ("max_epochs", "max_steps", "batches_per_epoch"))
    parts = [f"epoch {snapshot['epoch']}", f"step {snapshot['global_step']}"]
    if snapshot["fn"] == "fit":
        parts = [
            part + f" of {limit}" * (limit is not None) for part, limit in zip(parts, (epochs, steps), strict=True)
        ]
        parts += [f"{batches} batches an epoch"] * (batches is not None)
    return ", ".join([*parts, f"running for {duration(time.time() - snapshot['started_at'])}"])


def _label(snapshot: Snapshot, name: str) -> str:
    """A machine's name, with the index that the user's code sees for its open pass."""
    if name == "train_epoch":
        return f"{name} {snapshot['epoch']}"
    if name.endswith("_batch"):
        return f"{name} {max(snapshot['machines'][name]['current']['ready'] - 1, 0)}"
    return name


def _tree(snapshot: Snapshot, full: bool) -> list[str]:
    machines, active = snapshot["machines"], snapshot["active"]
    labels = {
        name: "  " * (depth - 1) + "└ " * bool(depth) + _label(snapshot, name) for depth, name in enumerate(active)
    }
    for name, machine in machines.items():
        if machine["state"] == "failed" or (full and machine["state"] != "idle"):
            labels.setdefault(name, name)
    rows: list[Sequence[object]] = [("", "state", "for", *_COUNTERS)]
    for name, label in labels.items():
        machine = machines[name]
        rows.append((label, machine["state"], duration(machine["seconds"]), *map(machine["total"].get, _COUNTERS)))
    return _columns(rows)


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
    return _columns((name, f"{value:.6g}") for name, value in values)


def _columns(rows: Iterable[Sequence[object]]) -> list[str]:
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
