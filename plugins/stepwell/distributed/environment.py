"""What a launcher has told this process about its place in the job, and the store at which the ranks meet."""

from __future__ import annotations

import os
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from stepwell.strategies.choice import Choice


@dataclass(frozen=True)
class Placement:
    rank: int
    local_rank: int
    node_rank: int
    world_size: int
    address: str
    port: int
    #: Whether the store is the launcher's. If not, rank 0 serves it.
    launchers_store: bool = False
    #: How often the launcher has restarted the job.
    attempt: int = 0


def find_placement(choice: Choice) -> Placement | None:
    """This process's place, or `None` if nothing has launched it as a rank."""
    given = os.environ
    if "RANK" not in given or "LOCAL_RANK" not in given:
        return None
    return Placement(
        rank=int(given["RANK"]),
        local_rank=int(given["LOCAL_RANK"]),
        node_rank=int(given.get("GROUP_RANK", 0)),
        world_size=int(given["WORLD_SIZE"]),
        address=given["MASTER_ADDR"],
        port=int(given["MASTER_PORT"]),
        launchers_store=given.get("TORCHELASTIC_USE_AGENT_STORE") == "True",
        attempt=int(given.get("TORCHELASTIC_RESTART_COUNT", 0)),
    )


#: The stores that this process serves, by port. Other ranks may come to one at any time, so it is never closed.
_served: dict[int, Any] = {}


def connect(placement: Placement, timeout: timedelta) -> Any:
    """A new connection to the job's store."""
    address, port = placement.address, placement.port
    if placement.rank == 0 and not placement.launchers_store and port not in _served:
        _served[port] = dist.TCPStore(address, port, None, True, timeout, wait_for_workers=False, multi_tenant=True)
    # A launcher's store outlives an attempt, and still holds the addresses of its dead processes.
    return dist.PrefixStore(f"stepwell/{placement.attempt}", dist.TCPStore(address, port, None, False, timeout))
