"""Where a snapshot says that a run is, in words."""

from __future__ import annotations

from typing import Any

#: The machines that only lead from a batch to its work. A path names one only if it's the innermost.
_BATCHES = ("train_batch", "validation_batch", "test_batch", "predict_batch")
_PLUMBING = ("training_batch_loop", "optimizer_loop", "manual_optimization", "optimizer_step", "closure")


def path(snapshot: dict[str, Any]) -> list[str]:
    """The open machines with their states, from the outside in."""
    *outer, innermost = snapshot["active"] or ["run"]
    names = [*(name for name in outer if name not in _PLUMBING), innermost]
    return [f"{label(snapshot, name)} {snapshot['machines'][name]['state']}" for name in names]


def short_path(snapshot: dict[str, Any]) -> str:
    """The batch and the innermost machine, which is where ranks differ."""
    batches = [label(snapshot, name) for name in snapshot["active"][:-1] if name in _BATCHES]
    return " › ".join([*batches, path(snapshot)[-1]])


def label(snapshot: dict[str, Any], name: str) -> str:
    """A machine's name, with the index that the user's code sees for its open pass."""
    if name == "train_epoch":
        return f"{name} {snapshot['epoch']}"
    if name in _BATCHES:
        return f"{name} {max(snapshot['machines'][name]['current']['ready'] - 1, 0)}"
    return name
