"""What a launcher has told this process about its place in the job."""

from __future__ import annotations

import logging
import os
from dataclasses import dataclass, replace
from typing import NamedTuple

from stepwell.distributed.launching import slurm
from stepwell.strategies.choice import Choice, choose, count_devices
from stepwell_runtime.api import MisconfigurationException

log = logging.getLogger("stepwell")

LOOPBACK = "127.0.0.1"
_USUAL_PORT = 29500  # torchrun's
_SRUN = "srun"
#: Only a launcher that starts every rank sets any of these.
_OF_A_PROCESS = ("LOCAL_RANK", "LOCAL_WORLD_SIZE", "TORCHELASTIC_RUN_ID")


@dataclass(frozen=True)
class Placement:
    """One process's ranks, and where the job's store is."""

    rank: int
    local_rank: int
    node_rank: int
    world_size: int
    address: str
    #: 0 until a free one has been found.
    port: int
    #: Whether the store is the launcher's. If not, rank 0 serves it.
    launchers_store: bool = False
    #: Sets this meeting of the ranks apart from earlier ones at the same store.
    attempt: str = ""
    #: How many processes this machine has, if this one is to start the others.
    starts: int = 0

    def sibling(self, local_rank: int) -> Placement:
        """The place of another process of this machine."""
        return replace(self, rank=self.rank + local_rank, local_rank=local_rank, starts=0)

    def variables(self, per_node: int) -> dict[str, str]:
        """As torchrun sets them."""
        values = {
            "RANK": self.rank,
            "LOCAL_RANK": self.local_rank,
            "GROUP_RANK": self.node_rank,
            "WORLD_SIZE": self.world_size,
            "LOCAL_WORLD_SIZE": per_node,
            "MASTER_ADDR": self.address,
            "MASTER_PORT": self.port,
            "TORCHELASTIC_USE_AGENT_STORE": False,
        }
        return {name: str(value) for name, value in values.items()}


class Launcher(NamedTuple):
    """Who has started the job's processes, and how many."""

    name: str
    world_size: int
    #: `None` if it doesn't say.
    per_node: int | None


#: Holds one entry once this process has started ranks itself. They find the same in their environment.
own_launch: list[Launcher] = []


def find_launcher() -> Launcher | None:
    given = os.environ
    if own_launch:
        return own_launch[0]
    if _has_rank() and not given.keys().isdisjoint(_OF_A_PROCESS):
        name = "torchrun" if "TORCHELASTIC_RUN_ID" in given else "The launcher"
        per_node = _number("LOCAL_WORLD_SIZE") if "LOCAL_WORLD_SIZE" in given else None
        # One process alone may be meant to start the others, as a batch script's is.
        return Launcher(name, size, per_node) if (size := _number("WORLD_SIZE")) > 1 or name == "torchrun" else None
    if slurm.tasks() > 1 and not (_has_rank() and _number("WORLD_SIZE") != slurm.tasks()):
        return Launcher(_SRUN, slurm.tasks(), slurm.tasks_per_node())
    return None


def count_pods() -> int:
    """On how many machines Kubeflow, or a service like it, has started this script once. 1 without such a launcher.

    It sets RANK to the machine's number, and no LOCAL_RANK. Its WORLD_SIZE counts the machines too, unless the job
    names a number of processes for each.
    """
    if not _has_rank() or not os.environ.keys().isdisjoint(_OF_A_PROCESS) or slurm.tasks() == _number("WORLD_SIZE"):
        return 1
    return max(_number("WORLD_SIZE") // (_per_pod() or 1), 1)


def _has_rank() -> bool:
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def _per_pod() -> int | None:
    """A PyTorchJob's nprocPerNode, if it is a number."""
    text = os.environ.get("PET_NPROC_PER_NODE", "")
    return int(text) if text.isdecimal() and _has_rank() else None


def follow_launcher(choice: Choice) -> Choice:
    """What one device comes to when neither a strategy nor devices were asked for: a rank, if there is a launcher."""
    launcher = find_launcher()
    if (size := launcher.world_size if launcher else count_pods()) == 1:
        return choice
    if (kind := choice.devices[0].type) not in ("cpu", "mps"):
        return replace(choice, name="ddp")
    log.warning(
        "This script was started as one of %d, and this trainer runs alone on the %s, as a rank 0. Give "
        "strategy='ddp' for them to train together, or devices=1 if they are meant to be separate.",
        *(size, kind.upper()),
    )
    return choice


def _fit_to_pods(choice: Choice, devices_given: bool, nodes_given: bool) -> Choice:
    if (pods := count_pods()) == 1:
        return choice
    if nodes_given and choice.num_nodes != pods:
        raise MisconfigurationException(
            f"RANK and WORLD_SIZE are set without LOCAL_RANK, so this script was started once on each of {pods} "
            f"machines, and the flags ask for num_nodes={choice.num_nodes}. Leave num_nodes out, or if those "
            "variables count processes, set LOCAL_RANK too."
        )
    count = None if devices_given else _per_pod()
    return Choice(choice.name, choose(choice.devices[0].type, count).devices if count else choice.devices, pods)


def fit_to_launcher(choice: Choice, devices_given: bool, nodes_given: bool) -> Choice:
    """`choice`, with the launcher's numbers for the flags that were left out. Refuses flags that contradict it."""
    launcher = find_launcher()
    if launcher is None:
        return _fit_to_pods(choice, devices_given, nodes_given)
    if choice.name == "ddp_spawn" and 1 in (launcher.world_size, choice.world_size):
        return choice
    if choice.name == "ddp_spawn":
        raise MisconfigurationException(
            f"{launcher.name} has started {launcher.world_size} processes, and strategy='ddp_spawn' would have each "
            "start more. Give strategy='ddp'."
        )
    unsaid = launcher.world_size // choice.num_nodes if nodes_given and not devices_given else len(choice.devices)
    per_node = launcher.per_node or max(unsaid, 1)
    nodes, uneven = divmod(launcher.world_size, per_node)
    if uneven or (devices_given and len(choice.devices) != per_node) or (nodes_given and choice.num_nodes != nodes):
        started = f"{per_node} on this machine" if launcher.per_node else "in all"
        raise MisconfigurationException(
            f"{launcher.name} has started {launcher.world_size} process(es), {started}, and the flags ask for "
            f"devices={len(choice.devices)} and num_nodes={choice.num_nodes}. Leave both out and give "
            "strategy='ddp' or 'fsdp', or start as many processes as they ask for."
        )
    devices = choice.devices
    kind = choice.devices[0].type
    if not devices_given:
        # With --gpus-per-task, each task sees only its own GPU, under the index 0.
        confined = launcher.name == _SRUN and count_devices(kind) == 1
        devices = devices[:1] * per_node if confined else choose(kind, per_node).devices
    return Choice(choice.name, devices, nodes)


def find_placement(choice: Choice) -> Placement | None:
    """This process's place. `None` if it's alone, or if nothing says which of several machines it is on."""
    launcher = find_launcher()
    given = os.environ
    size = choice.world_size
    per_node = len(choice.devices)
    if size == 1:
        return None
    if launcher is None or own_launch or launcher.world_size == 1:
        return _as_first_of_its_machine(choice)
    if launcher.name == _SRUN:
        first = LOOPBACK if choice.num_nodes == 1 else slurm.first_host(_text("SLURM_STEP_NODELIST"))
        rank, local_rank, node_rank = (_number(f"SLURM_{name}") for name in ("PROCID", "LOCALID", "NODEID"))
        address = given.get("MASTER_ADDR") or first
        port = _number("MASTER_PORT", slurm.port())
        return Placement(rank, local_rank, node_rank, size, address, port)
    rank = _below("RANK", size, "WORLD_SIZE")
    return Placement(
        rank=rank,
        local_rank=_below("LOCAL_RANK", per_node, "devices") if "LOCAL_RANK" in given else 0,
        node_rank=_number("GROUP_RANK", rank // per_node),
        world_size=size,
        address=_text("MASTER_ADDR"),
        port=_number("MASTER_PORT", _USUAL_PORT),
        launchers_store=given.get("TORCHELASTIC_USE_AGENT_STORE") == "True",
    )


def unplaced(choice: Choice) -> MisconfigurationException:
    """The error for a run whose `find_placement` gave nothing."""
    return MisconfigurationException(
        f"num_nodes={choice.num_nodes} needs this script to be started on each machine, and nothing says which one "
        "this is. Start it with torchrun or srun, or set MASTER_ADDR to the first machine's address and NODE_RANK "
        f"to a number from 0 to {choice.num_nodes - 1}."
    )


def _as_first_of_its_machine(choice: Choice) -> Placement | None:
    per_node = len(choice.devices)
    size = choice.world_size
    if choice.num_nodes == 1:
        return Placement(0, 0, 0, size, LOOPBACK, 0, starts=per_node)
    name = "RANK" if count_pods() > 1 else "NODE_RANK"
    if name == "NODE_RANK" and not os.environ.keys() >= {name, "MASTER_ADDR"}:
        return None
    node = _below(name, choice.num_nodes, "num_nodes")
    port = _number("MASTER_PORT", _USUAL_PORT)
    return Placement(node * per_node, 0, node, size, _text("MASTER_ADDR"), port, starts=per_node)


def _text(name: str) -> str:
    if not (value := os.environ.get(name, "")):
        raise MisconfigurationException(f"This process was started as a rank, but without {name}. Set that variable.")
    return value


def _number(name: str, default: int | None = None) -> int:
    if default is not None and not os.environ.get(name):
        return default
    if not (value := _text(name)).isdecimal():
        raise MisconfigurationException(f"The environment variable {name} is {value!r}. Set it to a whole number.")
    return int(value)


def _below(name: str, limit: int, what: str) -> int:
    if (value := _number(name)) >= limit:
        raise MisconfigurationException(f"{name} is {value}, and {what} is {limit}. Set it to a number below that.")
    return value
