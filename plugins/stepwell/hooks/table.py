"""The one table from hook names to signals, and the hooks that are refused."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from stepwell_runtime.api import ClosureEvent, Event, RestoreEvent, TrainerStatus


class Hook(NamedTuple):
    name: str
    signals: tuple[str, ...]
    #: What the module's hook is offered. A callback's is offered `trainer` and `module` before these.
    arguments: tuple[str, ...] = ()
    #: Who can have it: "callback", "module" or "both".
    owner: str = "both"
    #: The calls in which it is heard, where the signal alone doesn't say.
    during: tuple[str, ...] = ("fit", "validate", "test", "predict")
    when: Callable[..., bool] | None = None


def _update_follows(event: ClosureEvent) -> bool:
    return event.updating and event.optimizer is not None


def _not_rewinding(event: RestoreEvent) -> bool:
    return event.point is None


def _automatic(event: Event) -> bool:
    return bool(event.module.automatic_optimization)


def _gradients_are_spent(event: Event) -> bool:
    return not (event.trainer.sanity_checking or event.trainer.optimization.accumulating)


def _ending_normally(event: Event) -> bool:
    return event.trainer.state.status is TrainerStatus.RUNNING


def raising(event: Event) -> bool:
    return event.exception is not None


def _interrupted_by_keyboard(event: Event) -> bool:
    return isinstance(event.exception, KeyboardInterrupt)


_FIT = ("fit",)
_BATCH = ("batch", "batch_idx", "dataloader_idx")
_EPOCHS = ("train_epoch", "validation", "test")
_WAYS_OUT = ("run.failed", "run.suspended")

#: Hooks that share a signal are heard in this order: each of them on the callbacks, and then on the module.
HOOKS = (
    Hook("on_keyboard_interrupt", _WAYS_OUT, when=_interrupted_by_keyboard),
    Hook("on_exception", _WAYS_OUT, ("exception",), when=raising),
    # Set-up.
    Hook("on_before_accelerator_backend_setup", ("setup.ready",), owner="callback"),
    Hook("setup", ("setup.processed",), ("stage",), "callback"),
    Hook("on_post_move_to_device", ("place.completed",), owner="module"),
    Hook("on_fit_start", ("load_data.ready",), during=_FIT),
    Hook("on_train_dataloader", ("load_data.started",), owner="module", during=_FIT),
    Hook("on_val_dataloader", ("load_data.started",), owner="module", during=("fit", "validate")),
    Hook("on_test_dataloader", ("load_data.started",), owner="module", during=("test",)),
    Hook("on_predict_dataloader", ("load_data.started",), owner="module", during=("predict",)),
    Hook("on_pretrain_routine_start", ("restore.completed",), during=_FIT, when=_not_rewinding),
    Hook("on_pretrain_routine_end", ("restore.completed",), during=_FIT, when=_not_rewinding),
    Hook("on_sanity_check_start", ("sanity_check.ready",)),
    Hook("on_sanity_check_end", ("sanity_check.processed",)),
    # A stage and its epochs begin.
    Hook("on_validation_model_zero_grad", ("validation.ready",), (), "module", _FIT, _gradients_are_spent),
    Hook("on_train_start", ("train.ready",)),
    Hook("on_validation_start", ("validation.ready",)),
    Hook("on_test_start", ("test.ready",)),
    Hook("on_predict_start", ("predict.ready",)),
    Hook("on_epoch_start", tuple(f"{machine}.ready" for machine in _EPOCHS)),
    Hook("on_train_epoch_start", ("train_epoch.ready",)),
    Hook("on_validation_epoch_start", ("validation.ready",)),
    Hook("on_test_epoch_start", ("test.ready",)),
    Hook("on_predict_epoch_start", ("predict.ready",)),
    # Batches.
    Hook("on_batch_start", ("train_batch.ready",)),
    Hook("on_train_batch_start", ("train_batch.ready",), _BATCH),
    Hook("on_validation_batch_start", ("validation_batch.ready",), _BATCH),
    Hook("on_test_batch_start", ("test_batch.ready",), _BATCH),
    Hook("on_predict_batch_start", ("predict_batch.ready",), _BATCH),
    Hook("on_before_zero_grad", ("zero_grad.ready",), ("optimizer",), when=_automatic),
    Hook("on_before_backward", ("backward.ready",), ("loss",)),
    Hook("on_after_backward", ("backward.processed",)),
    Hook("on_before_optimizer_step", ("closure.processed",), ("optimizer", "optimizer_idx"), when=_update_follows),
    Hook("on_train_batch_end", ("train_batch.processed",), ("outputs", *_BATCH)),
    Hook("on_validation_batch_end", ("validation_batch.processed",), ("outputs", *_BATCH)),
    Hook("on_test_batch_end", ("test_batch.processed",), ("outputs", *_BATCH)),
    Hook("on_predict_batch_end", ("predict_batch.processed",), ("outputs", *_BATCH)),
    Hook("on_batch_end", ("train_batch.processed",)),
    # Epochs and the stage end. Here `outputs` are those of all the batches.
    Hook("training_epoch_end", ("train_epoch.processed",), ("outputs",), "module"),
    Hook("validation_epoch_end", ("validation.processed",), ("outputs",), "module"),
    Hook("test_epoch_end", ("test.processed",), ("outputs",), "module"),
    Hook("on_train_epoch_end", ("train_epoch.processed",)),
    Hook("on_validation_epoch_end", ("validation.processed",)),
    Hook("on_test_epoch_end", ("test.processed",)),
    Hook("on_predict_epoch_end", ("predict.processed",), ("outputs",)),
    Hook("on_epoch_end", tuple(f"{machine}.processed" for machine in _EPOCHS)),
    Hook("on_train_end", ("train.processed",)),
    Hook("on_validation_end", ("validation.processed",)),
    Hook("on_test_end", ("test.processed",)),
    Hook("on_predict_end", ("predict.processed",)),
    Hook("on_fit_end", ("teardown.ready",), during=_FIT, when=_ending_normally),
    Hook("teardown", ("teardown.processed",), ("stage",), "callback"),
)

#: For each stage, the module's hook that wraps the machine `forward`, and may replace the step's output.
STEP_ENDS = {"train": "training_step_end", "validation": "validation_step_end", "test": "test_step_end"}

_PLUGIN = "Give the trainer a strategy instead"

#: Lightning's hooks that nothing here would call, each with what to do instead.
REFUSED = {
    "tbptt_split_batch": "Split the batch in training_step, under automatic_optimization = False",
    "configure_sharded_model": "Rename it to configure_model",
    "on_configure_sharded_model": "Move its work to setup, or to the module's configure_model",
    "get_progress_bar_dict": "Choose what the bar shows with self.log(..., prog_bar=True)",
    "add_to_queue": "Log the value, or keep it in a buffer of the module",
    "get_from_queue": "Read trainer.callback_metrics after the run",
    "configure_ddp": _PLUGIN,
    "init_ddp_connection": _PLUGIN,
    "configure_sync_batchnorm": "Pass sync_batchnorm=True to the trainer",
    "configure_apex": "Pass precision=16 to the trainer",
}
