"""What every strategy can tell about a run's processes and devices."""

from __future__ import annotations

from typing import Any, TypeVar

import torch

from stepwell.strategies.choice import Choice
from stepwell.strategies.tensors import map_tensors
from stepwell_runtime.errors import MisconfigurationException
from stepwell_runtime.events import RunEvent
from stepwell_runtime.runtime import Runtime
from stepwell_runtime.subscription import Order

_Value = TypeVar("_Value")


class Strategy:
    """A choice of devices, as a plugin. Its collectives are those of one process, and it refuses to run on more."""

    def __init__(self, choice: Choice) -> None:
        self.choice = choice
        self.global_rank = self.local_rank = self.node_rank = 0
        self._runtime: Runtime | None = None

    def attach(self, runtime: Runtime) -> None:
        self._runtime = self._runtime or runtime  # A finder's trial borrows the trainer's strategy.
        if self.world_size > 1:
            runtime.on("run.ready", self._refuse, order=Order.PLACE - 50, durable=True)

    def connect(self, model: Any) -> None:
        """Gives the trainer a module without running it, so that `save_checkpoint` has one to save."""
        if self._runtime is None or self._runtime.running:
            raise MisconfigurationException("connect needs a trainer that is between runs. Pass the module to a run.")
        self._runtime.use(model, self._runtime.datamodule)

    def setup_optimizers(self, trainer: Runtime) -> None:
        """Replaces the optimizers and schedulers by new ones from `configure_optimizers`. Call it between batches."""
        trainer.optimization.configure()

    @property
    def name(self) -> str:
        """One of "single", "ddp", "ddp_spawn" and "fsdp"."""
        return self.choice.name

    @property
    def root_device(self) -> torch.device:
        """The device that this process computes on."""
        return self.choice.devices[self.local_rank]

    @property
    def num_processes(self) -> int:
        """The processes on one machine."""
        return len(self.choice.devices)

    @property
    def num_gpus(self) -> int:
        """The CUDA devices in use on one machine."""
        return sum(device.type == "cuda" for device in self.choice.devices)

    @property
    def world_size(self) -> int:
        return self.choice.world_size

    @property
    def is_global_zero(self) -> bool:
        return self.global_rank == 0

    def reduce(self, value: _Value, group: Any = None, reduce_op: Any = "mean") -> _Value:
        """`value`, combined over all processes."""
        return value

    def all_gather(self, value: Any, group: Any = None, sync_grads: bool = False) -> Any:
        """Every process's tensors. As in Lightning, one process adds no dimension."""
        return value if sync_grads else map_tensors(torch.Tensor.detach, value)

    def broadcast(self, value: _Value, src: int = 0) -> _Value:
        """The `value` of the process `src`."""
        return value

    def barrier(self, name: str | None = None) -> None:
        """Waits for all processes."""

    def _refuse(self, event: RunEvent) -> None:
        raise MisconfigurationException(
            f"The flags choose {self.name!r} with {self.world_size} processes ({self.num_processes} on each of "
            f"{self.choice.num_nodes} machine(s), on {self.root_device.type}), and this version of Stepwell runs "
            "one process only. Give devices=1 and num_nodes=1."
        )

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name} on {self.root_device}, world size {self.world_size}>"
