"""Computing on one device of any type."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from stepwell.orders import Slot
from stepwell.strategies.base import Strategy
from stepwell.strategies.choice import Choice, choose
from stepwell.strategies.tensors import move_module, move_to_device
from stepwell.strategies.transfer import Stage, route
from stepwell_runtime.api import BatchEvent, Event, Order, RunEvent, Runtime, fixed_name

_CPU = torch.device("cpu")
#: Named one by one, since the glob "*_batch.ready" would take in a user's machines too.
BATCHES_READY = tuple(f"{stage}_batch.ready" for stage in ("train", "validation", "test", "predict"))


class OnDevice(Strategy):
    """Puts the module and each batch on `root_device`, and leaves module and optimizers on the CPU after the run."""

    def attach(self, runtime: Runtime) -> None:
        super().attach(runtime)
        runtime.on("place.started", self._place, order=Order.PLACE, durable=True)
        if self.root_device.type == "cuda":
            runtime.bus.around("run", self._as_current_device, order=Order.PLACE)

    def _as_current_device(self, event: RunEvent, work: Callable[[], Any]) -> Any:
        if self.world_size > 1:
            # It stays, like the process group: NCCL's object collectives use the current device, also after the run.
            torch.cuda.set_device(self.root_device)
            return work()
        with torch.cuda.device(self.root_device):
            return work()

    def _place(self, event: Event) -> None:
        runtime = event.trainer
        device = self.root_device
        subscribe = partial(runtime.on, durable=True, this_run=True)
        if device.type != "cpu":
            # Subscribed before the move, which may run out of memory halfway.
            subscribe("teardown.completed", self._release, order=Slot.RELEASE_DEVICE)
            subscribe("predict_batch.completed", _keep_prediction_on_cpu, order=Order.PLACE)
        self._move(event.module)
        if stages := route(runtime, device):
            for signal in BATCHES_READY:
                subscribe(signal, partial(_transfer, stages), order=Order.PLACE, name="SingleDevice.transfer")

    def _move(self, module: Any) -> None:
        move_module(module, self.root_device)

    def _release(self, event: Event) -> None:
        move_module(event.module, _CPU, event.trainer.optimizers)
        if self.root_device.type == "cuda":
            # cuBLAS keeps a workspace in torch's allocator, and there is no public way to free it.
            getattr(torch._C, "_cuda_clearCublasWorkspaces", bool)()
        getattr(getattr(torch, self.root_device.type, None), "empty_cache", bool)()


class SingleDevice(OnDevice):
    """Runs in this process, on `device`."""

    def __init__(self, device: torch.device | str = "cpu", *, name: str = "single") -> None:
        super().__init__(Choice(name, choose(device, devices=1).devices))


def _transfer(stages: list[Stage], event: BatchEvent) -> None:
    batch, dataloader_idx = event.batch, event.dataloader_idx
    for stage in stages:
        batch = stage(batch, dataloader_idx)
    event.batch = batch


@fixed_name("_keep_prediction_on_cpu")
def _keep_prediction_on_cpu(event: BatchEvent) -> None:
    """A whole data set's predictions needn't fit on the device."""
    kept = getattr(event.trainer.predict_loop, "predictions", None)
    if kept and kept[-1]:
        kept[-1][-1] = move_to_device(kept[-1][-1], _CPU)
