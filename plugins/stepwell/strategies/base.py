"""What every strategy can tell about a run's processes and devices."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch

from stepwell.strategies.choice import Choice
from stepwell.strategies.votes import declare_votes
from stepwell_runtime.api import MisconfigurationException, Ranks, Runtime, handed_out, internal, map_tensors

_Value = TypeVar("_Value")


@handed_out
class Strategy(Ranks):
    """A choice of devices, as a plugin. Its collectives are those of one process."""

    def __init__(self, choice: Choice) -> None:
        self.choice = choice
        #: The same on all ranks of a job, once they have met.
        self.job_id = ""
        self._runtime: Runtime | None = None

    def attach(self, runtime: Runtime) -> None:
        self._runtime = self._runtime or runtime  # A finder's trial borrows the trainer's strategy.
        runtime.ranks = self
        declare_votes(runtime)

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
    def shards_weights(self) -> bool:
        return self.world_size > 1 and self.name == "fsdp"

    def reduce(self, value: _Value, group: Any = None, reduce_op: Any = "mean") -> _Value:
        """`value`, combined over all processes."""
        return value

    def all_gather(self, value: Any, group: Any = None, sync_grads: bool = False) -> Any:
        """Every process's tensors. As in Lightning, one process adds no dimension."""
        return value if sync_grads else map_tensors(torch.Tensor.detach, value)

    @internal
    def meet(self, label: str) -> None:
        """Holds a meeting now. All processes must call it."""

    @contextmanager
    def block_backward_sync(self) -> Iterator[None]:
        """Inside, `manual_backward` leaves the gradients on each process, to be shared by the next one outside."""
        assert self._runtime is not None
        optimization = self._runtime.optimization
        before, optimization.local_gradients = optimization.local_gradients, True
        try:
            yield
        finally:
            optimization.local_gradients = before

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name} on {self.root_device}, world size {self.world_size}>"
