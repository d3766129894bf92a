"""The strategy in which every rank has the whole model, and their gradients are averaged."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from datetime import timedelta
from typing import Any

from stepwell.distributed.base import Distributed
from stepwell.distributed.ddp.wrapper import DDPWrapper
from stepwell.distributed.launching.spawn import Spawner
from stepwell.distributed.own_tensors import own_names
from stepwell_runtime.api import MisconfigurationException, Runtime, internal


class DDP(Distributed):
    """Trains through torch's `DistributedDataParallel`, which is given `options`.

    Args:
        find_unused_parameters: for steps that leave some parameters out. By default it is on only with several
            optimizers or manual optimization.
        start_method: how the ranks start if no launcher has done that. "popen" runs the script again, and "spawn"
            and "fork" start workers for each run.
        process_group_backend: by default "nccl" on CUDA devices, and "gloo" elsewhere.
        timeout: how long a collective may wait for a rank that is alive.
        link_timeout: for how many seconds another machine may be silent before it counts as gone.
    """

    def __init__(
        self,
        *,
        find_unused_parameters: bool | None = None,
        start_method: str = "popen",
        process_group_backend: str | None = None,
        timeout: timedelta = timedelta(minutes=30),
        link_timeout: float = 12.0,
        **options: Any,
    ) -> None:
        super().__init__(process_group_backend=process_group_backend, timeout=timeout, link_timeout=link_timeout)
        self.find_unused_parameters = find_unused_parameters
        self.options = options
        if start_method not in ("popen", "spawn", "fork"):
            raise MisconfigurationException(f"{start_method=} is unknown. Give 'popen', 'spawn' or 'fork'.")
        self.start_method = start_method
        if start_method != "popen":
            self.choice = replace(self.choice, name="ddp_spawn")

    def attach(self, runtime: Runtime) -> None:
        super().attach(runtime)
        if self.start_method != "popen" and self.world_size > 1:
            self.only_waits = True
            Spawner(runtime, self, self.start_method)

    @property
    @internal
    def shares_buffers(self) -> bool:
        """Whether each step begins with rank 0's buffers. Newer torch has a second name for the option."""
        newer = self.options.get("forward_sync_buffers")
        return bool(self.options.get("broadcast_buffers") in (None, True) if newer is None else newer)

    def own_buffers(self) -> Collection[str]:
        if self._runtime is None:
            return ()
        module = self._runtime.module
        buffers = () if self.shares_buffers else module.named_buffers(remove_duplicate=False)
        return own_names(module) | {name for name, _ in buffers}

    def _subscribe(self, runtime: Runtime) -> None:
        DDPWrapper(runtime, self, self._count_reduction, self._send_receipt)
