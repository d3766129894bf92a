"""The hooks that a module or a data module may override. `stepwell.hooks` calls most; the core and strategies, some."""

from __future__ import annotations

from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from stepwell.strategies import move_to_device
from stepwell_runtime.api import placeholder


class DataHooks:
    """The hooks that modules and data modules share."""

    @placeholder
    def on_before_batch_transfer(self, batch: Any, dataloader_idx: int = 0) -> Any:
        """Returns the batch, changed as you like, before it is moved to the device."""
        return batch

    @placeholder
    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int = 0) -> Any:
        """Returns the batch on `device`. Override it for a type of batch that isn't moved by default."""
        return move_to_device(batch, device)

    @placeholder
    def on_after_batch_transfer(self, batch: Any, dataloader_idx: int = 0) -> Any:
        """Returns the batch, changed as you like, once it is on the device."""
        return batch

    @placeholder
    def on_exception(self, exception: BaseException) -> None:
        """The run has been torn down because of `exception`."""

    @placeholder
    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """May add to `checkpoint` before it is written."""

    @placeholder
    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """May read or change `checkpoint` before its weights are loaded."""


class ModuleHooks(DataHooks):
    """An override may leave out its last parameters. Callbacks hear each hook before the module does."""

    @placeholder
    def configure_callbacks(self) -> Any:
        """Returns a callback or a list. Each replaces those of its class that the trainer has."""
        return []

    @placeholder
    def on_hpc_save(self, checkpoint: dict[str, Any]) -> None:
        """May add to a cluster checkpoint before it is written."""

    @placeholder
    def on_hpc_load(self, checkpoint: dict[str, Any]) -> None:
        """May read a cluster checkpoint that is being resumed."""

    @placeholder
    def training_step_end(self, output: Any) -> Any:
        """Gets what `training_step` returned. What it returns, unless that is `None`, is used instead."""
        return output

    @placeholder
    def validation_step_end(self, output: Any) -> Any:
        """Gets what `validation_step` returned. What it returns, unless that is `None`, is used instead."""
        return output

    @placeholder
    def test_step_end(self, output: Any) -> Any:
        """Gets what `test_step` returned. What it returns, unless that is `None`, is used instead."""
        return output

    # Modes.

    @placeholder
    def on_validation_model_eval(self) -> None:
        """Enters evaluation mode for a validation."""
        cast(nn.Module, self).eval()

    @placeholder
    def on_validation_model_train(self) -> None:
        """A validation is over. Each submodule's mode is put back after this."""

    @placeholder
    def on_test_model_eval(self) -> None:
        """Enters evaluation mode for a test."""
        cast(nn.Module, self).eval()

    @placeholder
    def on_test_model_train(self) -> None:
        """A test is over. Each submodule's mode is put back after this."""

    @placeholder
    def on_predict_model_eval(self) -> None:
        """Enters evaluation mode for a prediction."""
        cast(nn.Module, self).eval()

    @placeholder
    def on_predict_model_train(self) -> None:
        """A prediction is over. Each submodule's mode is put back after this."""

    @placeholder
    def on_validation_model_zero_grad(self) -> None:
        """A validation begins in `fit`, and no accumulation window is open. An override may free the gradients."""
        cast(nn.Module, self).zero_grad()

    # A run.

    @placeholder
    def on_post_move_to_device(self) -> None:
        """The module is on its device."""

    @placeholder
    def on_fit_start(self) -> None:
        """The module is on its device and has its optimizers. The loaders come next."""

    @placeholder
    def on_train_dataloader(self) -> None:
        """Before the run first asks for its training loaders."""

    @placeholder
    def on_val_dataloader(self) -> None:
        """Before the run first asks for its validation loaders."""

    @placeholder
    def on_test_dataloader(self) -> None:
        """Before the run first asks for its test loaders."""

    @placeholder
    def on_predict_dataloader(self) -> None:
        """Before the run first asks for its prediction loaders."""

    @placeholder
    def on_pretrain_routine_start(self) -> None:
        """In `fit`, once any checkpoint is restored."""

    @placeholder
    def on_pretrain_routine_end(self) -> None:
        """Right after `on_pretrain_routine_start`."""

    @placeholder
    def on_sanity_check_start(self) -> None:
        """Before the short validation that precedes training."""

    @placeholder
    def on_sanity_check_end(self) -> None:
        """After the short validation that precedes training."""

    @placeholder
    def on_fit_end(self) -> None:
        """A `fit` has ended normally. `teardown` comes next."""

    @placeholder
    def on_keyboard_interrupt(self) -> None:
        """A `KeyboardInterrupt` is being handled. `on_exception` comes next."""

    # Training.

    @placeholder
    def on_train_start(self) -> None:
        """Training begins or resumes, after the sanity check."""

    @placeholder
    def on_epoch_start(self) -> None:
        """A training epoch, a validation, the sanity check or a test begins."""

    @placeholder
    def on_train_epoch_start(self) -> None:
        """An epoch begins, or is resumed."""

    @placeholder
    def on_batch_start(self) -> None:
        """Right before `on_train_batch_start`."""

    @placeholder
    def on_train_batch_start(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> int | None:
        """The batch is on the module's device. Return -1 to skip it and the rest of the epoch."""

    @placeholder
    def on_before_zero_grad(self, optimizer: Optimizer) -> None:
        """The optimizer's gradients are about to be cleared."""

    @placeholder
    def on_before_backward(self, loss: Tensor) -> None:
        """A backward pass is about to begin from `loss`."""

    @placeholder
    def on_after_backward(self) -> None:
        """The gradients are there, and under 16-bit precision still scaled."""

    @placeholder
    def on_before_optimizer_step(self, optimizer: Optimizer, optimizer_idx: int = 0) -> None:
        """An update follows. The gradients are unscaled, and not yet clipped."""

    @placeholder
    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        """The optimizers have had their turns, and `global_step` has moved."""

    @placeholder
    def on_batch_end(self) -> None:
        """Right after `on_train_batch_end`."""

    @placeholder
    def training_epoch_end(self, outputs: list[Any]) -> None:
        """Takes the epoch's outputs: a list, or with several optimizers a list for each."""

    @placeholder
    def on_train_epoch_end(self) -> None:
        """The epoch's batches and its validation are over."""

    @placeholder
    def on_epoch_end(self) -> None:
        """A training epoch, a validation, the sanity check or a test is over."""

    @placeholder
    def on_train_end(self) -> None:
        """The last epoch is over."""

    # Validation, and the sanity check.

    @placeholder
    def on_validation_start(self) -> None:
        """A validation begins, in evaluation mode and without gradients."""

    @placeholder
    def on_validation_epoch_start(self) -> None:
        """Before the first validation loader."""

    @placeholder
    def on_validation_batch_start(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        """The validation batch is on the module's device."""

    @placeholder
    def on_validation_batch_end(self, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        """`outputs` is what `validation_step` returned."""

    @placeholder
    def validation_epoch_end(self, outputs: list[Any]) -> None:
        """Takes the validation outputs: a list, or with several loaders a list for each."""

    @placeholder
    def on_validation_epoch_end(self) -> None:
        """After the last validation loader."""

    @placeholder
    def on_validation_end(self) -> None:
        """The validation is over. The module is still in evaluation mode."""

    # Testing.

    @placeholder
    def on_test_start(self) -> None:
        """A test begins, in evaluation mode and without gradients."""

    @placeholder
    def on_test_epoch_start(self) -> None:
        """Before the first test loader."""

    @placeholder
    def on_test_batch_start(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        """The test batch is on the module's device."""

    @placeholder
    def on_test_batch_end(self, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        """`outputs` is what `test_step` returned."""

    @placeholder
    def test_epoch_end(self, outputs: list[Any]) -> None:
        """Takes the test outputs: a list, or with several loaders a list for each."""

    @placeholder
    def on_test_epoch_end(self) -> None:
        """After the last test loader."""

    @placeholder
    def on_test_end(self) -> None:
        """The test is over. The module is still in evaluation mode."""

    # Prediction.

    @placeholder
    def on_predict_start(self) -> None:
        """A prediction begins, in evaluation mode and without gradients."""

    @placeholder
    def on_predict_epoch_start(self) -> None:
        """Before the first prediction loader."""

    @placeholder
    def on_predict_batch_start(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        """The prediction batch is on the module's device."""

    @placeholder
    def on_predict_batch_end(self, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        """`outputs` is what `predict_step` returned."""

    @placeholder
    def on_predict_epoch_end(self, outputs: Any = None) -> None:
        """After the last loader. An override that takes `outputs` gets a list for each loader."""

    @placeholder
    def on_predict_end(self) -> None:
        """The prediction is over. The module is still in evaluation mode."""
