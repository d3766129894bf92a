"""Where a run is, in words: `run started › train_epoch 3 started › train_batch 41 started › backward started`."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

SEPARATOR = " › "

#: The machines that only lead from a batch to its work. A path names one only if it's the innermost.
_BATCHES = ("train_batch", "validation_batch", "test_batch", "predict_batch")
_PLUMBING = ("training_batch_loop", "optimizer_loop", "manual_optimization", "optimizer_step", "closure")


def pass_text(machine: str, number: int | None = None, state: str | None = None) -> str:
    """One pass. `number` is its epoch, batch or loader, if it has one."""
    return " ".join(str(part) for part in (machine, number, state) if part is not None)


def path_text(passes: Iterable[object]) -> str:
    return SEPARATOR.join(map(str, passes))


def path(snapshot: dict[str, Any]) -> list[str]:
    """The open machines with their states, from the outside in."""
    *outer, innermost = snapshot["active"] or ["run"]
    names = [*(name for name in outer if name not in _PLUMBING), innermost]
    return [f"{label(snapshot, name)} {snapshot['machines'][name]['state']}" for name in names]


def short_path(snapshot: dict[str, Any]) -> str:
    """The batch and the innermost machine, which is where ranks differ."""
    batches = [label(snapshot, name) for name in snapshot["active"][:-1] if name in _BATCHES]
    return path_text([*batches, path(snapshot)[-1]])


def label(snapshot: dict[str, Any], name: str) -> str:
    """A machine's name, with the index that the user's code sees for its open pass."""
    if name == "train_epoch":
        return pass_text(name, snapshot["epoch"])
    if name in _BATCHES:
        return pass_text(name, max(snapshot["machines"][name]["current"]["ready"] - 1, 0))
    return name
