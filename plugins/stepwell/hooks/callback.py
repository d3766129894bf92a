"""The base of callbacks. `table.py` says at which signal each hook is heard."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.optim import Optimizer

from stepwell.hooks.adapter import Hooks
from stepwell_runtime.api import MisconfigurationException, Runtime, placeholder

if TYPE_CHECKING:
    from stepwell.trainer import Trainer


class Callback:
    """Override the hooks that you need; the others cost nothing. An override may leave out its last parameters."""

    #: Marks this very class. A callback replaces those of its base classes, but not a plain `Callback`.
    _is_base = True
    #: The module of the run in progress.
    _logs_to: Any = None

    def attach(self, runtime: Runtime) -> None:
        """Makes a callback a plugin too, as in `Runtime(plugins=[callback])`."""
        Hooks.adopt(self, runtime)

    def subscribe(self, trainer: Runtime) -> None:
        """Called as each run begins. Use the bus here, with `this_run=True`, for whatever has no hook."""

    def log(self, *args: Any, **kwargs: Any) -> None:
        """The running module's `log`."""
        self._running_module().log(*args, **kwargs)

    def log_dict(self, *args: Any, **kwargs: Any) -> None:
        """The running module's `log_dict`."""
        self._running_module().log_dict(*args, **kwargs)

    def _running_module(self) -> Any:
        if self._logs_to is None:
            raise MisconfigurationException(f"{type(self).__name__} can't log outside a run. Log from a hook.")
        return self._logs_to

    # State.

    @property
    def state_key(self) -> str:
        """Names this callback's state in a checkpoint, and its subscriptions."""
        return type(self).__qualname__

    def _generate_state_key(self, **settings: Any) -> str:
        """A `state_key` that tells apart instances of one class. Callbacks written for Lightning call it so."""
        return f"{type(self).__qualname__}{settings!r}"

    @placeholder
    def state_dict(self) -> dict[str, Any]:
        """What to keep in checkpoints."""
        return {}

    @placeholder
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes back what `state_dict` returned, when a `fit` resumes."""

    @placeholder
    def on_save_checkpoint(self, trainer: Trainer, pl_module: Any, checkpoint: dict[str, Any]) -> Any:
        """May change `checkpoint`, or return a state to be kept in it."""

    @placeholder
    def on_load_checkpoint(self, trainer: Trainer, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        """Gets what `on_save_checkpoint` returned, or if that was nothing, the whole checkpoint."""

    # Building the trainer.

    @placeholder
    def on_init_start(self, trainer: Trainer) -> None:
        """The trainer is being built, and its flags can be read."""

    @placeholder
    def on_init_end(self, trainer: Trainer) -> None:
        """Right after `on_init_start`."""

    # A run.

    @placeholder
    def on_before_accelerator_backend_setup(self, trainer: Trainer, pl_module: Any) -> None:
        """Before `prepare_data`."""

    @placeholder
    def setup(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        """Between the data module's `setup` and the module's. `stage` is "fit", "validate", "test" or "predict"."""

    @placeholder
    def on_fit_start(self, trainer: Trainer, pl_module: Any) -> None:
        """The module is on its device and has its optimizers. The loaders come next."""

    @placeholder
    def on_pretrain_routine_start(self, trainer: Trainer, pl_module: Any) -> None:
        """In `fit`, once any checkpoint is restored."""

    @placeholder
    def on_pretrain_routine_end(self, trainer: Trainer, pl_module: Any) -> None:
        """Right after `on_pretrain_routine_start`."""

    @placeholder
    def on_sanity_check_start(self, trainer: Trainer, pl_module: Any) -> None:
        """Before the short validation that precedes training."""

    @placeholder
    def on_sanity_check_end(self, trainer: Trainer, pl_module: Any) -> None:
        """After the short validation that precedes training."""

    @placeholder
    def on_fit_end(self, trainer: Trainer, pl_module: Any) -> None:
        """A `fit` has ended normally. `teardown` comes next."""

    @placeholder
    def teardown(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        """A run is ending, however it ends."""

    @placeholder
    def on_keyboard_interrupt(self, trainer: Trainer, pl_module: Any) -> None:
        """A `KeyboardInterrupt` is being handled. `on_exception` comes next."""

    @placeholder
    def on_exception(self, trainer: Trainer, pl_module: Any, exception: BaseException) -> None:
        """The run has been torn down because of `exception`."""

    # Training.

    @placeholder
    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        """Training begins or resumes, after the sanity check."""

    @placeholder
    def on_epoch_start(self, trainer: Trainer, pl_module: Any) -> None:
        """A training epoch, a validation, the sanity check or a test begins."""

    @placeholder
    def on_train_epoch_start(self, trainer: Trainer, pl_module: Any) -> None:
        """An epoch begins, or is resumed."""

    @placeholder
    def on_batch_start(self, trainer: Trainer, pl_module: Any) -> None:
        """Right before `on_train_batch_start`."""

    @placeholder
    def on_train_batch_start(
        self, trainer: Trainer, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        """The batch is on the module's device."""

    @placeholder
    def on_before_zero_grad(self, trainer: Trainer, pl_module: Any, optimizer: Optimizer) -> None:
        """The optimizer's gradients are about to be cleared."""

    @placeholder
    def on_before_backward(self, trainer: Trainer, pl_module: Any, loss: Tensor) -> None:
        """A backward pass is about to begin from `loss`."""

    @placeholder
    def on_after_backward(self, trainer: Trainer, pl_module: Any) -> None:
        """The gradients are there, and under 16-bit precision still scaled."""

    @placeholder
    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: Any, optimizer: Optimizer, optimizer_idx: int = 0
    ) -> None:
        """An update follows. The gradients are unscaled, and not yet clipped."""

    @placeholder
    def on_train_batch_end(
        self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        """The optimizers have had their turns, and `global_step` has moved."""

    @placeholder
    def on_batch_end(self, trainer: Trainer, pl_module: Any) -> None:
        """Right after `on_train_batch_end`."""

    @placeholder
    def on_train_epoch_end(self, trainer: Trainer, pl_module: Any) -> None:
        """The epoch's batches and its validation are over."""

    @placeholder
    def on_epoch_end(self, trainer: Trainer, pl_module: Any) -> None:
        """A training epoch, a validation, the sanity check or a test is over."""

    @placeholder
    def on_train_end(self, trainer: Trainer, pl_module: Any) -> None:
        """The last epoch is over."""

    # Validation, and the sanity check.

    @placeholder
    def on_validation_start(self, trainer: Trainer, pl_module: Any) -> None:
        """A validation begins, in evaluation mode and without gradients."""

    @placeholder
    def on_validation_epoch_start(self, trainer: Trainer, pl_module: Any) -> None:
        """Before the first validation loader."""

    @placeholder
    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        """The validation batch is on the module's device."""

    @placeholder
    def on_validation_batch_end(
        self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        """`outputs` is what `validation_step` returned."""

    @placeholder
    def on_validation_epoch_end(self, trainer: Trainer, pl_module: Any) -> None:
        """After the last validation loader."""

    @placeholder
    def on_validation_end(self, trainer: Trainer, pl_module: Any) -> None:
        """The validation is over. The module is still in evaluation mode."""

    # Testing.

    @placeholder
    def on_test_start(self, trainer: Trainer, pl_module: Any) -> None:
        """A test begins, in evaluation mode and without gradients."""

    @placeholder
    def on_test_epoch_start(self, trainer: Trainer, pl_module: Any) -> None:
        """Before the first test loader."""

    @placeholder
    def on_test_batch_start(
        self, trainer: Trainer, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        """The test batch is on the module's device."""

    @placeholder
    def on_test_batch_end(
        self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        """`outputs` is what `test_step` returned."""

    @placeholder
    def on_test_epoch_end(self, trainer: Trainer, pl_module: Any) -> None:
        """After the last test loader."""

    @placeholder
    def on_test_end(self, trainer: Trainer, pl_module: Any) -> None:
        """The test is over. The module is still in evaluation mode."""

    # Prediction.

    @placeholder
    def on_predict_start(self, trainer: Trainer, pl_module: Any) -> None:
        """A prediction begins, in evaluation mode and without gradients."""

    @placeholder
    def on_predict_epoch_start(self, trainer: Trainer, pl_module: Any) -> None:
        """Before the first prediction loader."""

    @placeholder
    def on_predict_batch_start(
        self, trainer: Trainer, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        """The prediction batch is on the module's device."""

    @placeholder
    def on_predict_batch_end(
        self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        """`outputs` is what `predict_step` returned."""

    @placeholder
    def on_predict_epoch_end(self, trainer: Trainer, pl_module: Any, outputs: Any = None) -> None:
        """After the last loader. An override that takes `outputs` gets a list for each loader."""

    @placeholder
    def on_predict_end(self, trainer: Trainer, pl_module: Any) -> None:
        """The prediction is over. The module is still in evaluation mode."""
