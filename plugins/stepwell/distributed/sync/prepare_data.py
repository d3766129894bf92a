"""Calling `prepare_data` in one process of each machine, or in one of all, while the others wait."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from stepwell_runtime.api import Event, overridden


def prepare_once(event: Event, work: Callable[[], Any]) -> None:
    """Wraps the machine `prepare_data`, in place of its work."""
    runtime = event.trainer
    strategy = runtime.ranks
    for owner in (runtime.datamodule, runtime.module):
        if not overridden(owner, "prepare_data"):
            continue
        if strategy.local_rank == 0 and (owner.prepare_data_per_node or strategy.is_global_zero):
            # A rank whose generators had moved on would make another random split in `setup` than the rest.
            with runtime.generators.untouched():
                owner.prepare_data()
        strategy.barrier(f"{type(owner).__name__}.prepare_data")
