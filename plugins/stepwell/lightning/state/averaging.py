"""Lightning's `StochasticWeightAveraging` changes the trainer in `on_train_epoch_start`, which a load has to follow."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch.optim.swa_utils import SWALR

from stepwell_runtime.api import Event, Order, fixed_name


class Averaging:
    """Lives for one load. `own` are the module's schedulers, which the callback replaces with its own."""

    def __init__(self, runtime: Any, callback: Any, own: Callable[[], list[Any]]) -> None:
        self._runtime, self._callback, self._own = runtime, callback, own
        self._statistics: list[tuple[torch.nn.Module, dict[str, Any]]] = []
        on = partial(runtime.on, durable=True, this_run=True, once=True)
        on("restore.started", self._arrange, order=Order.PLACE - 1)
        on("train_epoch.ready", self._keep_statistics, order=Order.PLACE - 1)
        on("train_epoch.started", self._put_statistics_back, order=Order.PLACE - 1)

    @fixed_name("Averaging._arrange")
    def _arrange(self, event: Event) -> None:
        """Gives the trainer the scheduler whose state is about to be loaded."""
        trainer, callback = self._runtime.trainer, self._callback
        if callback.momenta:  # The run goes back from the extra epoch for BatchNorm.
            callback.reset_momenta()
            callback.momenta, trainer.accumulate_grad_batches = {}, callback._accumulate_grad_batches
            trainer.fit_loop.max_batches -= 1
            trainer.fit_loop._skip_backward = False
        callback._initialized = callback._scheduler_state is not None
        if not callback._initialized:
            callback._swa_scheduler = callback.n_averaged = None
            trainer.lr_scheduler_configs[:] = self._own()
            return
        device = trainer.lightning_module.device
        callback._average_model = callback._average_model.to(callback._device or device)
        callback.n_averaged = torch.tensor(callback._init_n_averaged, device=device)
        callback._swa_scheduler = SWALR(
            trainer.optimizers[0], callback._swa_lrs, anneal_strategy=callback._annealing_strategy
        )
        types = import_module(f"{trainer._package_name}.utilities.types")
        trainer.lr_scheduler_configs[:] = [types.LRSchedulerConfig(callback._swa_scheduler)]

    @fixed_name("Averaging._keep_statistics")
    def _keep_statistics(self, event: Event) -> None:
        """The start hook of the extra epoch clears BatchNorm's, and is heard again."""
        runtime = self._runtime
        if event.resumed and runtime.machine("train_batch").progress.current.completed:
            norms = (
                each for each in runtime.module.modules() if isinstance(each, torch.nn.modules.batchnorm._BatchNorm)
            )
            self._statistics = [(each, {name: kept.clone() for name, kept in each.named_buffers()}) for each in norms]

    @fixed_name("Averaging._put_statistics_back")
    def _put_statistics_back(self, event: Event) -> None:
        for norm, statistics in self._statistics:
            for name, kept in statistics.items():
                norm.get_buffer(name).copy_(kept)
