"""The attributes of Lightning's Trainer that Lightning's own classes read, given to a trainer that runs them."""

from __future__ import annotations

import builtins
import os
import sys
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Any

from torch.utils.data import DataLoader

from stepwell.callbacks import ProgressBar
from stepwell.interop.kinds import is_a
from stepwell.loggers.plugin import steps_done
from stepwell.metrics.methods import LogMethods
from stepwell.orders import Slot
from stepwell.strategies import move_to_device
from stepwell_runtime.api import Event, LoaderEvent, Order, fixed_name, overridden

if TYPE_CHECKING:
    from stepwell.trainer import Trainer


class TrainerShims:
    """One object stands in for the connectors, the results and the profiler that Lightning's code reaches for."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._datahook_selector = trainer, self
        self._steps = 0
        for name in ("_data_connector", "_logger_connector", "_accelerator_connector", "_results"):
            setattr(trainer, name, self)
        trainer.profiler = trainer.profiler or self
        trainer.precision_plugin.forward_context = nullcontext  # type: ignore[attr-defined]
        for method in (self.reduce_boolean_decision, self.remove_checkpoint, self.batch_to_device):
            setattr(trainer.strategy, method.__name__, method)
        trainer.on("setup.ready", self._begin_run, order=Slot.BEFORE_PLACE, durable=True)
        trainer.on("prepare_loader.ready", _seed_workers, order=Slot.BEFORE_PLACE, durable=True)
        trainer.on("teardown.ready", self._end_run, order=Order.PLACE, durable=True)

    def _begin_run(self, event: Event) -> None:
        trainer = self._trainer
        trainer.training_loop.epoch_loop._should_check_val_epoch = self._validates_this_epoch  # type: ignore[attr-defined]
        if is_a(event.module, "LightningModule") or any(is_a(each, "Callback") for each in trainer.callbacks):
            for signal in ("train.ready", "train_epoch.ready", "train_batch.ready", "train_epoch.processed"):
                trainer.on(signal, self._count, order=Order.PLACE, durable=True, this_run=True, name_only=True)
        self._count(event)
        for logger in filter(_ignores_checkpoints, trainer.loggers):
            vars(logger)["after_save_checkpoint"] = None  # Or training would wait for each file to be written.
        if trainer.world_size > 1:
            # Lightning reads the rank from the environment as it's imported, which a spawned worker's doesn't have.
            import_module("lightning_utilities.core.rank_zero").rank_zero_only.rank = trainer.global_rank
            self._share_versions()

    def _share_versions(self) -> None:
        trainer = self._trainer
        numbered = [each for each in trainer.loggers if is_a(each, "CSVLogger") or is_a(each, "TensorBoardLogger")]
        versions = trainer.strategy.broadcast([each.version for each in numbered if trainer.is_global_zero])
        for logger, version in zip(numbered, versions, strict=False):
            logger._version = version

    def _end_run(self, event: Event) -> None:
        """Leaves the loggers as they were, and the trainer with what the module's own methods read of it."""
        trainer = self._trainer
        for logger in trainer.loggers:
            if is_a(logger, "Logger") and vars(logger).get("after_save_checkpoint", True) is None:
                del logger.after_save_checkpoint
        trainer.strategy._lightning_optimizers = trainer.optimizers  # type: ignore[attr-defined]
        if isinstance(bar := trainer.progress_bar_callback, ProgressBar) and not hasattr(bar, "print"):
            vars(bar)["print"] = print

    @fixed_name("Insides._count")
    def _count(self, event: Event) -> None:
        self._steps = steps_done(self._trainer)
        self._trainer.training_loop.epoch_loop._batches_that_stepped = self._steps  # type: ignore[attr-defined]

    def _validates_this_epoch(self) -> bool:
        trainer = self._trainer
        every = self._trainer.check_val_every_n_epoch
        return bool(trainer.enable_validation and (every is None or (trainer.current_epoch + 1) % every == 0))

    @property
    def is_distributed(self) -> bool:
        return bool(self._trainer.world_size > 1)

    @property
    def should_update_logs(self) -> bool:
        every = self._trainer.log_every_n_steps
        return bool(every and ((self._steps + 1) % every == 0 or self._trainer.should_stop))

    def should_reset_tensors(self, hook: str) -> bool:
        return False

    def log(self, hook: str, name: str, value: Any, sync_dist_fn: Any = None, **options: Any) -> None:
        LogMethods.log(self._trainer.module, name, value, **options)

    def get_instance(self, hook: str) -> Any:
        datamodule = self._trainer.datamodule
        own = overridden(datamodule, hook) and not getattr(datamodule, hook).__qualname__.startswith("DataHooks.")
        return datamodule if own else self._trainer.module

    def profile(self, action_name: str) -> AbstractContextManager[str]:
        return nullcontext(action_name)

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        decisions = self._trainer.strategy.exchange(bool(decision), "reduce_boolean_decision")
        return builtins.all(decisions) if all else any(decisions)

    def remove_checkpoint(self, filepath: Any) -> None:
        self._trainer.checkpoint_connector.remove(filepath)

    def batch_to_device(self, batch: Any, device: Any = None, dataloader_idx: int = 0) -> Any:
        return move_to_device(batch, device or self._trainer.strategy.root_device)


def _ignores_checkpoints(logger: Any) -> bool:
    owner = getattr(getattr(logger, "after_save_checkpoint", None), "__qualname__", "").partition(".")[0]
    return is_a(logger, "Logger") and owner in ("Logger", "TensorBoardLogger")


def _seed_workers(event: LoaderEvent) -> None:
    """What Lightning's `seed_everything(workers=True)` asks a trainer for."""
    loader = event.loader
    names = ("lightning.fabric.utilities.seed", "lightning_fabric.utilities.seed")
    seeds = next((sys.modules[name] for name in names if name in sys.modules), None)
    asked = seeds is not None and os.environ.get("PL_SEED_WORKERS") == "1"
    if seeds and asked and isinstance(loader, DataLoader) and loader.num_workers and loader.worker_init_fn is None:
        loader.worker_init_fn = partial(seeds.pl_worker_init_function, rank=event.trainer.global_rank)
