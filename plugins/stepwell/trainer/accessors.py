"""What a trainer's plugins know, under the names that Lightning's users look for."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import torch

from stepwell.callbacks import EarlyStopping, ModelCheckpoint, ProgressBar
from stepwell.checkpoints import Checkpoints
from stepwell.healing import Incidents
from stepwell.hooks import Callback, Hooks
from stepwell.interop.kinds import stands_for
from stepwell.loggers import Logging
from stepwell.loggers.lookup import folder_of
from stepwell.loggers.silent import Silent
from stepwell.metrics import Metrics
from stepwell.strategies import Precision, Strategy
from stepwell.trainer.preset import listed
from stepwell_runtime.api import MisconfigurationException, Runtime, TrainerFn, placeholder

if TYPE_CHECKING:
    from stepwell.trainer.overloads import OnMethod


class Accessors(Runtime):
    """The side of `Trainer` that reads its plugins."""

    on: OnMethod  # type: ignore[assignment]
    default_root_dir: str
    strategy: Strategy
    precision_plugin: Precision
    checkpoint_connector: Checkpoints
    _hooks: Hooks
    _logging: Logging
    _metrics: Metrics
    #: Whether `fast_dev_run` has turned off a logger that the script expects.
    _muted = False

    @property
    def lightning_module(self) -> Any:
        return self.module

    @property
    def evaluating(self) -> bool:
        """Whether a validation or a test is under way. The sanity check isn't one."""
        return self.validating or self.testing

    @property
    def enable_validation(self) -> bool:
        """Whether the present or the last `fit` has batches to validate on."""
        return any(self.num_val_batches)

    @property
    def val_check_batch(self) -> int | float:
        """The training batches between two validations. Infinite if those go by steps or by time."""
        if isinstance(self.val_check_interval, str | timedelta):
            return float("inf")
        return self.training_loop.epoch_loop.validation_interval() or self.num_training_batches

    @property
    def lr_schedulers(self) -> list[dict[str, Any]]:
        """`lr_scheduler_configs` as dicts, as in Lightning 1.5. Changing them has no effect."""
        return [dict(vars(config)) for config in self.lr_scheduler_configs]

    @property
    def incidents(self) -> list[dict[str, Any]]:
        """What the healing plugins have met, and what they did about it."""
        found = self.find_plugin(Incidents)
        return [] if found is None else [dict(each) for each in found.records]

    # Callbacks.

    @property
    def callbacks(self) -> list[Callback]:
        """The list itself: what is added to it is heard from the next run on, or from the end of `setup`."""
        return self._hooks.callbacks

    @callbacks.setter
    def callbacks(self, callbacks: list[Callback]) -> None:
        self._hooks.callbacks[:] = listed(callbacks)

    @property
    def checkpoint_callbacks(self) -> list[ModelCheckpoint]:
        return self._callbacks_of(ModelCheckpoint)

    @property
    def checkpoint_callback(self) -> ModelCheckpoint | None:
        return next(iter(self.checkpoint_callbacks), None)

    @property
    def early_stopping_callbacks(self) -> list[EarlyStopping]:
        return self._callbacks_of(EarlyStopping)

    @property
    def early_stopping_callback(self) -> EarlyStopping | None:
        return next(iter(self.early_stopping_callbacks), None)

    @property
    def progress_bar_callback(self) -> ProgressBar | None:
        return next(iter(self._callbacks_of(ProgressBar)), None)

    def _callbacks_of(self, kind: type) -> list[Any]:
        return [each for each in self.callbacks if stands_for(each, kind)]

    # Metrics and loggers.

    @property
    def callback_metrics(self) -> dict[str, Any]:
        return self._metrics.callback_metrics

    @property
    def logged_metrics(self) -> dict[str, Any]:
        return self._metrics.logged_metrics

    @property
    def progress_bar_metrics(self) -> dict[str, Any]:
        return self._metrics.progress_bar_metrics

    progress_bar_dict = progress_bar_metrics

    @property
    def loggers(self) -> list[Any]:
        return self._logging.loggers

    @loggers.setter
    def loggers(self, loggers: list[Any] | None) -> None:
        self._logging.loggers[:] = listed(loggers)

    @property
    def logger(self) -> Any:
        """The first logger, or `None`. During a `fast_dev_run`, a stand-in that ignores every call."""
        return next(iter(self.loggers), Silent() if self._muted and self.running else None)

    @logger.setter
    def logger(self, logger: Any) -> None:
        self.loggers = logger or None

    @property
    def log_every_n_steps(self) -> int:
        return self._logging.log_every_n_steps

    @log_every_n_steps.setter
    def log_every_n_steps(self, steps: int) -> None:
        self._logging.log_every_n_steps = steps

    @property
    def log_dir(self) -> str:
        """The first logger's folder, or without one `default_root_dir`."""
        return folder_of(self.logger) or str(self.default_root_dir)

    # Checkpoints.

    @placeholder  # ModelCheckpoint goes through an override, and otherwise saves in the background.
    def save_checkpoint(self, filepath: Any, weights_only: bool | None = False, storage_options: Any = None) -> None:
        """Returns once the file is on disk. With `weights_only` it holds no training state."""
        if storage_options:
            raise MisconfigurationException("storage_options isn't supported. Set them in fsspec's configuration.")
        self.checkpoint_connector.save(filepath, weights_only=bool(weights_only))

    @property
    def ckpt_path(self) -> str | None:
        """The checkpoint that the present or the last run loaded."""
        return self.checkpoint_connector.used_paths.get(self._last_fn)

    @property
    def validated_ckpt_path(self) -> str | None:
        return self.checkpoint_connector.used_paths.get(TrainerFn.VALIDATING)

    @property
    def tested_ckpt_path(self) -> str | None:
        return self.checkpoint_connector.used_paths.get(TrainerFn.TESTING)

    @property
    def predicted_ckpt_path(self) -> str | None:
        return self.checkpoint_connector.used_paths.get(TrainerFn.PREDICTING)

    # Devices and processes.

    @property
    def num_gpus(self) -> int:
        return self.strategy.num_gpus

    @property
    def num_processes(self) -> int:
        return self.strategy.num_processes

    num_devices = num_processes

    @property
    def device_ids(self) -> list[int]:
        return [at if each.index is None else each.index for at, each in enumerate(self.strategy.choice.devices)]

    @property
    def num_nodes(self) -> int:
        return self.strategy.choice.num_nodes

    def print(self, *args: Any, **kwargs: Any) -> None:
        """`print`, in each machine's first process only."""
        if self.local_rank == 0:
            print(*args, **kwargs)

    @contextmanager
    def init_module(self, empty_init: bool | None = None) -> Iterator[None]:
        """Inside, new layers are made on the run's device and in its type. They are always initialised."""
        device = self.strategy.root_device
        with nullcontext() if device.type == "cpu" else torch.device(device), self.precision_plugin.building():
            yield
