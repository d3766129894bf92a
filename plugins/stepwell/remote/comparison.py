"""Finds the rank that holds a job up, from one snapshot of each. A rank that didn't answer has only `error`.

Snapshots of a healthy job always differ a little, so nothing is concluded from places until ranks have stood still.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

Snapshot = dict[str, Any]

#: How long a rank must have stood in a collective to count as waiting.
WAITING_SECONDS = 2.0
#: How long all ranks must have stood still for their places alone to count.
STILL_SECONDS = 10.0

_PHASES = ("setup", "place", "configure_optimizers", "load_data", "restore", "teardown")
_STATES = {"ready": 1, "started": 2, "processed": 3, "completed": 4}


class Verdict(NamedTuple):
    """The ranks that differ, if any, and one sentence about the job."""

    ranks: list[int]
    reason: str


def compare(snapshots: Sequence[Snapshot], world_size: int, stalled: bool = False) -> Verdict:
    """With `stalled`, the job is known to be stuck, however briefly."""
    if silent := [each for each in snapshots if "error" in each]:
        if len(silent) == len(snapshots):
            return Verdict([], "No rank answers.")
        return _accuse(silent, "doesn't answer", "don't answer")
    failed = [each for each in snapshots if each.get("exception") and "DeadlockDetected" not in each["exception"]]
    if 0 < len(failed) < len(snapshots):
        return _accuse(failed, "has failed", "have failed")
    if all(each["paused"] for each in snapshots):
        return Verdict([], f"All are paused at step {snapshots[0]['global_step']}.")
    waiting = [each for each in snapshots if is_waiting(each, stalled)]
    if awaited := [each for each in snapshots if each not in waiting and _is_awaited(each, waiting, stalled)]:
        others = f"{name_ranks(each['rank'] for each in waiting)} {'waits' if len(waiting) == 1 else 'wait'}"
        return _accuse(awaited, f"is elsewhere while {others} for it", f"are elsewhere while {others} for them")
    if not stalled and any(still_for(each) < STILL_SECONDS for each in snapshots):
        return Verdict([], "No rank stands out.")
    return _by_position(snapshots, world_size)


def still_for(snapshot: Snapshot) -> float:
    """The seconds since any of the rank's machines moved, or since it was let go from a pause."""
    seconds = [machine["seconds"] for machine in snapshot["machines"].values()]
    if not snapshot["paused"] and snapshot.get("since_pause") is not None:
        seconds.append(snapshot["since_pause"])
    return float(min(seconds))


def is_waiting(snapshot: Snapshot, stalled: bool = False) -> bool:
    """Whether the rank has stood in a collective for a while, or in `backward`, which ends in one."""
    long_enough = stalled or still_for(snapshot) >= WAITING_SECONDS
    return bool(snapshot["blocked_in"]) and long_enough and not snapshot["paused"]


def name_ranks(ranks: Iterable[int]) -> str:
    """As in "rank 1" and "ranks 0-3, 7"."""
    spans: list[list[int]] = []
    for rank in (numbers := sorted(ranks)):
        if spans and spans[-1][-1] == rank - 1:
            spans[-1].append(rank)
        else:
            spans.append([rank])
    parts = [f"{span[0]}-{span[-1]}" if len(span) > 2 else ", ".join(map(str, span)) for span in spans]
    return f"rank{'s' * (len(numbers) != 1)} {', '.join(parts)}"


def _accuse(culprits: Sequence[Snapshot], one: str, several: str) -> Verdict:
    ranks = [each["rank"] for each in culprits]
    return Verdict(ranks, f"{name_ranks(ranks).capitalize()} {one if len(ranks) == 1 else several}.")


def _is_awaited(rank: Snapshot, waiting: Sequence[Snapshot], stalled: bool) -> bool:
    if any(each["blocked_in"] == "collective" for each in waiting):
        return bool(rank["blocked_in"] != "collective")  # Or else it has only just arrived.
    # The others may just have a long backward pass, which this rank is about to begin or has finished.
    stands = not rank["blocked_in"] and (stalled or still_for(rank) >= WAITING_SECONDS)
    return stands and any(_progress(rank) <= _progress(each) for each in waiting)


def _by_position(snapshots: Sequence[Snapshot], world_size: int) -> Verdict:
    places = Counter(map(_position, snapshots)).most_common()
    if len(places) == 1:
        elsewhere = len(snapshots) < world_size and all(each["blocked_in"] for each in snapshots)
        return Verdict([], "All stand at the same place." + " They may wait for a rank that isn't shown." * elsewhere)
    if places[0][1] > len(snapshots) / 2:
        odd = [each for each in snapshots if _position(each) != places[0][0]]
        return _accuse(odd, "stands at another place than the rest", "stand at another place than the rest")
    least = min(map(_progress, snapshots))
    behind = [each for each in snapshots if _progress(each) == least]
    if len(behind) == len(snapshots):
        return Verdict([], "They stand at different places, and none is behind.")
    return _accuse(behind, "is behind", "are behind")


def _position(snapshot: Snapshot) -> tuple[Any, ...]:
    states = [(name, snapshot["machines"][name]["state"]) for name in snapshot["active"]]
    return snapshot["global_step"], snapshot["handler"], snapshot["blocked_in"], *states


def _progress(snapshot: Snapshot) -> tuple[int, ...]:
    """Grows as a rank goes on, and leaves out the counters that may rightly differ between ranks."""
    machines = snapshot["machines"]
    batch = machines["train_batch"]
    in_step = [machines[name] for name in ("forward", "zero_grad", "backward")] if batch["state"] == "started" else []
    return (
        sum(_STATES.get(machines[name]["state"], 0) for name in _PHASES),
        *(sum(machines[name]["total"].values()) for name in ("train_batch", "train_epoch")),
        snapshot["global_step"],
        sum(_STATES.get(each["state"], 0) for each in in_step if each["seconds"] <= batch["seconds"]),
    )
