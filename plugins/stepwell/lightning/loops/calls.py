"""The calls of a batch: straight to the module where the strategy and the precision plugin would add nothing."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from torch import Tensor

from stepwell.lightning.package import call_as, is_profiled, is_stock

_Loop = TypeVar("_Loop", bound=type)
PRECISION = ("Precision", "PrecisionPlugin")
_CONTEXTS = {"training_step": "train", "validation_step": "val", "test_step": "test", "predict_step": "predict"}
_TRANSFER_HOOKS = "on_before_batch_transfer transfer_batch_to_device on_after_batch_transfer"


def fixed_children(loop: _Loop) -> _Loop:
    """For a loop that is given no children during a run, and so needn't watch every assignment."""
    if "__setattr__" in vars(loop):
        del loop.__setattr__
    return loop


def step_caller(trainer: Any, name: str) -> Callable[..., Any]:
    strategy, module = trainer.strategy, trainer.lightning_module
    if (
        not is_profiled(trainer)
        and strategy.model is module
        and is_stock(strategy, name, "Strategy")
        and is_stock(strategy.precision_plugin, f"forward_context {_CONTEXTS[name]}_step_context", *PRECISION)
    ):
        return lambda *args: call_as(module, name, getattr(module, name), *args)
    return partial(trainer._package.call._call_strategy_hook, trainer, name)


def takes_batch_idx(trainer: Any, name: str) -> bool:
    takes = trainer._package.module("utilities.signature_utils").is_param_in_hook_signature
    return bool(takes(getattr(trainer.lightning_module, name), "batch_idx", min_args=2))


class Transfer:
    """Converts a batch and moves it to the device."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._device = trainer, trainer.strategy.root_device
        self._move = trainer._package.module("utilities").move_data_to_device
        module = trainer.lightning_module
        self._plain = (
            not is_profiled(trainer)
            and is_stock(trainer.precision_plugin, "convert_input", *PRECISION)
            and is_stock(trainer.strategy, "batch_to_device", "Strategy")
            and is_stock(module, "_on_before_batch_transfer _apply_batch_transfer_handler", "LightningModule")
            and all(is_stock(each, _TRANSFER_HOOKS, "DataHooks") for each in (module, trainer.datamodule))
        )

    def __call__(self, batch: Any, index: int) -> Any:
        trainer, device = self._trainer, self._device
        if self._plain:
            if type(batch) is Tensor and batch.device == device:
                return batch
            if type(batch) in (list, tuple) and all(type(each) is Tensor and each.device == device for each in batch):
                return batch[:]  # A hook that edits the list mustn't edit the dataset's own.
            return self._move(batch, device)
        if trainer._package.version >= (2, 1):
            batch = trainer.precision_plugin.convert_input(batch)
        batch = trainer.lightning_module._on_before_batch_transfer(batch, dataloader_idx=index)
        return trainer._package.call._call_strategy_hook(trainer, "batch_to_device", batch, dataloader_idx=index)


def end_iteration(holder: Any) -> None:
    """After its first iteration a holder is no longer restarting."""
    if hasattr(holder, "on_iteration_done"):
        holder.on_iteration_done()
    else:
        holder._restarting = False
