"""The strategy in which each rank keeps only a slice of every weight, gradient and optimizer state."""

from __future__ import annotations

from collections.abc import Collection
from datetime import timedelta
from functools import partial
from typing import Any

import torch

from stepwell.distributed.base import Distributed
from stepwell.distributed.fsdp import units
from stepwell.distributed.rank_checkpoints import RankWriters
from stepwell_runtime.api import Event, MisconfigurationException, Order, Runtime, TrainerFn


class FSDP(Distributed):
    """Shards the module with torch's `fully_shard`. The module stays sharded after the run.

    Args:
        shard: the layers that are gathered one at a time: their classes, a function that takes a layer and returns
            a bool, or the least number of parameters of a block in a `ModuleList`, `ModuleDict` or `Sequential`.
            By default that is 100,000, unless `configure_model` has sharded some layers itself.
        reshard_after_forward: with `False`, a layer stays gathered from its forward pass to its backward pass.
        mp_policy: a `torch.distributed.fsdp.MixedPrecisionPolicy`, for the types that are gathered and reduced.
        compare_steps: whether the ranks compare notes after each forward pass, so that some may skip a batch, and
            a rank that has called other layers is named at once. With `False` a step has no such exchange.
        process_group_backend: by default "nccl" on CUDA devices, and "gloo" elsewhere.
        timeout: how long a collective may wait for a rank that is alive.
        link_timeout: for how many seconds another machine may be silent before it counts as gone.
    """

    _NAME = "fsdp"

    def __init__(
        self,
        *,
        shard: Any = None,
        reshard_after_forward: bool = True,
        mp_policy: Any = None,
        compare_steps: bool = True,
        process_group_backend: str | None = None,
        timeout: timedelta = timedelta(minutes=30),
        link_timeout: float = 12.0,
    ) -> None:
        super().__init__(process_group_backend=process_group_backend, timeout=timeout, link_timeout=link_timeout)
        if not isinstance(reshard_after_forward, bool):
            raise MisconfigurationException(f"{reshard_after_forward=} is not allowed. Give True or False.")
        if not isinstance(compare_steps, bool):
            raise MisconfigurationException(f"{compare_steps=} is not allowed. Give True or False.")
        if not (mp_policy is None or hasattr(mp_policy, "param_dtype")):
            raise MisconfigurationException(f"{mp_policy=} is not allowed. Give a MixedPrecisionPolicy, or None.")
        self.shard = units.checked(shard)
        self.reshard_after_forward = reshard_after_forward
        self.mp_policy = mp_policy
        self.compare_steps = compare_steps

    @property
    def mesh(self) -> Any:
        """The `DeviceMesh` of all ranks, to give to `fully_shard` in `configure_model`."""
        if self.group is None or self.group.broken:
            raise MisconfigurationException("There is a mesh only in a run of several ranks. Ask in configure_model.")
        from torch.distributed.device_mesh import init_device_mesh

        return init_device_mesh(self.root_device.type, (self.world_size,))

    def own_buffers(self) -> Collection[str]:
        assert self._runtime is not None
        return {name for name, _ in self._runtime.module.named_buffers(remove_duplicate=False)}

    def _writers(self, runtime: Runtime) -> RankWriters:
        from stepwell.distributed.fsdp.saving import Shards

        return Shards(runtime, self)

    def _subscribe(self, runtime: Runtime) -> None:
        on = partial(runtime.on, durable=True, this_run=True, order=Order.PLACE)
        # FSDP writes gathered weights into the same tensors each time, which those of inference mode don't allow.
        on("teardown.started", partial(_set_inference_mode, runtime.inference_mode))
        runtime.inference_mode = False

    def _move(self, module: Any) -> None:
        if self.group is None:
            super()._move(module)
            return
        if self.root_device.type == "cpu" and not hasattr(torch.cpu.Stream, "record_event"):
            raise MisconfigurationException(
                f"In torch {torch.__version__}, FSDP doesn't run on the CPU. Give strategy='ddp', or upgrade torch."
            )
        from stepwell.distributed.fsdp.evaluation import Evaluation
        from stepwell.distributed.fsdp.model import ShardedModel
        from stepwell.distributed.fsdp.training import Training

        runtime = module.trainer
        model = ShardedModel.of(module, self)
        Evaluation(runtime, self, model)
        if runtime.state.fn is TrainerFn.FITTING:
            Training(runtime, self, model, self._count_reduction, self._send_receipt)

    def _release(self, event: Event) -> None:
        if self.group is None:  # Shards stay on their device, where the next run needs them.
            super()._release(event)


def _set_inference_mode(value: bool, event: Event) -> None:
    event.trainer.inference_mode = value
