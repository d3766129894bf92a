"""A job's ranks side by side, as lines for a terminal."""

from __future__ import annotations

import time
from collections.abc import Sequence
from itertools import groupby
from typing import Any

from stepwell.cli.live import render
from stepwell.cli.live.render import Snapshot
from stepwell.remote.comparison import compare, is_waiting, name_ranks, still_for
from stepwell.remote.position_text import short_path
from stepwell.remote.stack import telling_line
from stepwell.remote.text import printable

#: Beyond this many rows, neighbouring ranks that stand at the same place share one.
_MOST_ROWS = 16
#: A stall's files that are this much older than its newest are left from an earlier stall.
_OUTDATED_SECONDS = 120.0
_WAITS = {"collective": "waits in a collective", "backward": "waits or computes"}


def live(job: str, world_size: int, snapshots: list[Snapshot]) -> dict[str, Any]:
    return {
        "job": job,
        "world_size": world_size,
        "differs": compare(snapshots, world_size)._asdict(),
        "ranks": snapshots,
    }


def stalled(snapshots: list[Snapshot]) -> dict[str, Any]:
    newest = max(snapshots, key=lambda each: each["written_at"])
    world_size = newest["world_size"]
    oldest = newest["written_at"] - _OUTDATED_SECONDS
    snapshots = [each for each in snapshots if each["written_at"] >= oldest]
    ranks, reason = compare(snapshots, world_size, stalled=True)
    if missing := sorted(set(range(world_size)) - {each["rank"] for each in snapshots}):
        why = "stopped, cut off from this folder, or in native code that holds the GIL"
        ranks = ranks or missing
        reason = f"{reason} Nothing was written by {name_ranks(missing)}: {why}."
    return {
        "job": newest["job"],
        "world_size": world_size,
        "written_at": newest["written_at"],
        "differs": {"ranks": ranks, "reason": reason},
        "ranks": snapshots,
    }


def report(job: dict[str, Any], full: bool, chosen: int | None = None) -> list[str]:
    """The comparison, and then all about one rank: the `chosen` one, or else one that differs."""
    snapshots = job["ranks"]
    odd = job["differs"]["ranks"]
    is_live = "written_at" not in job
    when = "on this machine" if is_live else f"stalled {render.duration(time.time() - job['written_at'])} ago"
    lines = [
        printable(job["differs"]["reason"]),
        "",
        printable(f"Job {job['job']}: {name_ranks(each['rank'] for each in snapshots)} of {job['world_size']}, {when}"),
        *_table(snapshots, odd, is_live),
    ]
    lines += [printable(f"Rank {each['rank']}: {each['error']}") for each in snapshots if "error" in each]
    answered = [each for each in snapshots if "error" not in each]
    if not answered:
        return lines
    shown = min(answered, key=lambda each: (each["rank"] != chosen, each["rank"] not in odd))
    lines += ["", f"Rank {shown['rank']}"]
    return lines + (render.report(shown, full) if is_live else render.stall(shown, full))


def _table(snapshots: list[Snapshot], odd: list[int], is_live: bool) -> list[str]:
    rows: list[Sequence[object]] = [("", "RANK", "PID" if is_live else "HOST:PID", "STEP", "STATUS", "WHERE", "CODE")]
    crowded = len(snapshots) > _MOST_ROWS
    for _, group in groupby(snapshots, lambda each: _likeness(each, odd) if crowded else each["rank"]):
        first, *rest = group
        label = name_ranks(each["rank"] for each in (first, *rest)).partition(" ")[2]
        process = str(first["pid"]) if is_live else f"{first['host']}:{first['pid']}"
        rows.append((">" * (first["rank"] in odd), label, process + " ..." * bool(rest), *_cells(first, is_live)))
    return render.columns(rows)


def _likeness(snapshot: Snapshot, odd: list[int]) -> object:
    if "error" in snapshot:
        return None
    return snapshot["rank"] in odd, snapshot["global_step"], snapshot["active"], snapshot["stack"][-1:]


def _cells(snapshot: Snapshot, is_live: bool) -> Sequence[object]:
    if "error" in snapshot:
        return "-", "no answer", "-", "-"
    status = _WAITS[snapshot["blocked_in"]] if is_waiting(snapshot, not is_live) else render.status(snapshot)
    code = telling_line(snapshot["stack"])
    return snapshot["global_step"], status, f"{short_path(snapshot)} ({render.duration(still_for(snapshot))})", code
