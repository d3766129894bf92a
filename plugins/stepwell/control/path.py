"""The open passes of a running trainer, in one line."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from stepwell.remote.position_text import pass_text, path_text

if TYPE_CHECKING:
    from stepwell_runtime.api import Machine


def path_of(machines: Iterable[Machine]) -> str:
    return path_text(map(_describe, machines))


def _describe(machine: Machine) -> str:
    name = machine.name
    number = None
    if name == "train_epoch":
        number = machine.bus.runtime.current_epoch
    elif name == "fetch" or machine.kind == "batch":
        number = machine.fields.batch_idx
    elif machine.kind == "loader":
        number = machine.fields.dataloader_idx
    state = machine.reached if machine.state in ("failed", "suspended") else machine.state
    return pass_text(name, number, state)
