"""The preset: each flag is checked, kept as an attribute, and turned into plugins."""

from __future__ import annotations

import inspect
import os
from collections.abc import Iterable, Mapping, Sequence
from datetime import timedelta
from functools import partial
from typing import Any

import torch

from stepwell.callbacks import ModelCheckpoint, ModelSummary, ProgressBar
from stepwell.checkpoints import Checkpoints
from stepwell.control import Control, RunHandle, start
from stepwell.data.unshuffled import Unshuffled
from stepwell.display import Console
from stepwell.healing import add_healing
from stepwell.healing.nan_warning import NanWarning
from stepwell.history.plugin import History
from stepwell.hooks import Callback, Hooks
from stepwell.inspector import Inspector
from stepwell.interop.adoption import Adoption
from stepwell.interop.kinds import stands_for
from stepwell.loggers import Logger, Logging
from stepwell.metrics import Metrics
from stepwell.model import Hyperparameters
from stepwell.recovery import Recovery, Signals
from stepwell.recovery.signals import TRAINERS_GRACE_PERIOD
from stepwell.strategies import Strategy, compiled
from stepwell.strategies.switches import Algorithms, AnomalyDetection
from stepwell.trainer import extensions, legacy_flags, preset
from stepwell.trainer.accessors import Accessors
from stepwell.trainer.preset import switch
from stepwell.watchdog import FailureNote, Watchdog
from stepwell_runtime.api import MisconfigurationException, Module, Plugin, TrainerFn, limits


class Trainer(Accessors):
    """A `Runtime` with the usual plugins. docs/trainer.md describes each flag. `None` means a flag's default."""

    def __init__(
        self,
        *,
        # When to stop.
        max_epochs: int | None = None,
        min_epochs: int | None = None,
        max_steps: int | None = None,
        min_steps: int | None = None,
        max_time: str | timedelta | Mapping[str, float] | None = None,
        # Batches and validation.
        limit_train_batches: int | float | None = None,
        limit_val_batches: int | float | None = None,
        limit_test_batches: int | float | None = None,
        limit_predict_batches: int | float | None = None,
        val_check_interval: int | float | str | timedelta | None = None,
        check_val_every_n_epoch: int | None = 1,
        validate_at_end: bool | None = None,
        num_sanity_val_steps: int | None = None,
        reload_dataloaders_every_n_epochs: int | None = None,
        inference_mode: bool | None = None,
        # Optimization.
        accumulate_grad_batches: int | Mapping[int, int] | None = None,
        gradient_clip_val: float | None = None,
        gradient_clip_algorithm: str | None = None,
        auto_lr_find: bool | str | None = None,
        auto_scale_batch_size: bool | str | None = None,
        # Devices.
        accelerator: str | torch.device | None = None,
        devices: int | str | Sequence[int] | None = None,
        strategy: str | Strategy | None = None,
        num_nodes: int | None = None,
        precision: int | str | None = None,
        deterministic: bool | str | None = None,
        benchmark: bool | None = None,
        sync_batchnorm: bool | None = None,
        use_distributed_sampler: bool | None = None,
        # Subscribers, and what they write.
        callbacks: Callback | Iterable[Callback] | None = None,
        plugins: Plugin | Iterable[Plugin] | None = None,
        logger: Logger | Iterable[Logger] | bool | None = None,
        log_every_n_steps: int | None = None,
        default_root_dir: str | os.PathLike[str] | None = None,
        enable_checkpointing: bool | None = None,
        enable_progress_bar: bool | None = None,
        enable_model_summary: bool | None = None,
        enable_autolog_hparams: bool | None = None,
        # Resuming.
        resume_from_checkpoint: str | os.PathLike[str] | None = None,
        resume: str | None = None,
        reset_on_resume: str | Sequence[str] | Mapping[str, str | int] | None = None,
        auto_save: bool | None = None,
        heal: bool | None = None,
        # Finding faults.
        fast_dev_run: int | bool | None = None,
        overfit_batches: int | float | None = None,
        detect_anomaly: bool | None = None,
        terminate_on_nan: bool | None = None,
        profiler: str | Plugin | None = None,
        inspector: bool | None = None,
        watchdog: bool | float | None = None,
        history: bool | str | os.PathLike[str] | None = None,
        barebones: bool | None = None,
        # Lightning 1.5's spellings.
        gpus: int | str | Sequence[int] | None = None,
        auto_select_gpus: bool | None = None,
        num_processes: int | None = None,
        checkpoint_callback: bool | None = None,
        weights_summary: str | None = None,
        progress_bar_refresh_rate: int | None = None,
        flush_logs_every_n_steps: int | None = None,
        replace_sampler_ddp: bool | None = None,
        reload_dataloaders_every_epoch: bool | None = None,
        **unsupported: Any,
    ) -> None:
        if unsupported:
            legacy_flags.refuse_others(unsupported, inspect.signature(Trainer).parameters)
        enable_checkpointing = legacy_flags.checkpointing(enable_checkpointing, checkpoint_callback)
        enable_progress_bar, refresh_rate = legacy_flags.progress_bar(enable_progress_bar, progress_bar_refresh_rate)
        summary_depth = legacy_flags.summary_depth(weights_summary)
        device_flags = legacy_flags.device_flags(
            legacy_flags.DeviceFlags(accelerator, devices, strategy, num_nodes), gpus, num_processes
        )
        sharding = legacy_flags.either(
            "use_distributed_sampler", use_distributed_sampler, "replace_sampler_ddp", replace_sampler_ddp
        )

        self.barebones = switch("barebones", barebones, False)
        usual = not self.barebones
        if self.barebones:
            preset.refuse_beside_barebones(
                logger=logger,
                log_every_n_steps=log_every_n_steps,
                enable_checkpointing=enable_checkpointing,
                enable_progress_bar=enable_progress_bar,
                enable_model_summary=enable_model_summary,
                num_sanity_val_steps=num_sanity_val_steps,
                fast_dev_run=fast_dev_run,
                detect_anomaly=detect_anomaly,
                profiler=profiler,
                inspector=inspector,
                watchdog=watchdog,
                history=history,
            )
        self.overfit_batches = limits.count_or_fraction("overfit_batches", overfit_batches or 0)
        super().__init__(
            max_epochs=max_epochs,
            min_epochs=min_epochs,
            max_steps=max_steps,
            min_steps=min_steps,
            limit_train_batches=self.overfit_batches or limit_train_batches,
            limit_val_batches=0 if limit_val_batches == 0 else self.overfit_batches or limit_val_batches,
            limit_test_batches=limit_test_batches,
            limit_predict_batches=limit_predict_batches,
            val_check_interval=val_check_interval,
            check_val_every_n_epoch=check_val_every_n_epoch,
            validate_at_end=validate_at_end,
            num_sanity_val_steps=num_sanity_val_steps if usual else 0,
            reload_dataloaders_every_n_epochs=legacy_flags.reloading(
                reload_dataloaders_every_n_epochs, reload_dataloaders_every_epoch
            ),
            inference_mode=switch("inference_mode", inference_mode, True),
            accumulate_grad_batches=accumulate_grad_batches,
            gradient_clip_val=gradient_clip_val,
            gradient_clip_algorithm=gradient_clip_algorithm,
            terminate_on_nan=terminate_on_nan,
            fast_dev_run=False if fast_dev_run is None else fast_dev_run,
        )
        if max_time is not None and not self.fast_dev_run:
            self.fit_loop.max_epochs = max_epochs

        self.max_time = max_time
        self.auto_lr_find = preset.switch_or_name("auto_lr_find", auto_lr_find)
        self.auto_scale_batch_size = preset.switch_or_name("auto_scale_batch_size", auto_scale_batch_size)
        self.accelerator, self.devices = ("auto" if each is None else each for each in (accelerator, devices))
        self.precision = 32 if precision is None else precision
        self.deterministic = deterministic
        self.benchmark = None if benchmark is None else limits.switch("benchmark", benchmark)
        self.sync_batchnorm = switch("sync_batchnorm", sync_batchnorm, False)
        self.use_distributed_sampler = self.replace_sampler_ddp = switch("use_distributed_sampler", sharding, True)
        self.default_root_dir = root = preset.root_dir(default_root_dir)
        self.enable_checkpointing = switch("enable_checkpointing", enable_checkpointing, usual)
        self.enable_progress_bar = switch("enable_progress_bar", enable_progress_bar, usual)
        self.enable_model_summary = switch("enable_model_summary", enable_model_summary, usual)
        self.enable_autolog_hparams = switch("enable_autolog_hparams", enable_autolog_hparams, True)
        self.resume_from_checkpoint = resume_from_checkpoint
        self.resume = "warn" if resume is None else resume
        if self.resume not in ("warn", "strict"):
            raise MisconfigurationException(f"{resume=} is unknown. Give 'warn' or 'strict'.")
        self.reset_on_resume = reset_on_resume
        saving = self.enable_checkpointing and not self.fast_dev_run
        self.auto_save = switch("auto_save", auto_save, saving or os.environ.get("PL_FAULT_TOLERANT_TRAINING") == "1")
        self.heal = switch("heal", heal, False)
        self.detect_anomaly = switch("detect_anomaly", detect_anomaly, False)
        self.inspector = switch("inspector", inspector, usual)
        self.watchdog = preset.switch_or_seconds("watchdog", watchdog, usual)
        self.history = True if history is None else history
        self.gpus = gpus
        self.auto_select_gpus = switch("auto_select_gpus", auto_select_gpus, False)
        self.weights_summary = weights_summary
        self.progress_bar_refresh_rate = progress_bar_refresh_rate
        self.flush_logs_every_n_steps = flush_logs_every_n_steps
        self.reload_dataloaders_every_epoch = bool(reload_dataloaders_every_epoch)

        heard = preset.listed(callbacks)
        preset.add_timer(heard, max_time)
        bar = partial(ProgressBar, refresh_rate)
        preset.add_default(heard, ProgressBar, bar, "enable_progress_bar", self.enable_progress_bar)
        if self.enable_model_summary and not any(stands_for(each, ModelSummary) for each in heard):
            heard.append(ModelSummary(summary_depth))
        preset.add_default(heard, ModelCheckpoint, ModelCheckpoint, "enable_checkpointing", self.enable_checkpointing)

        own = preset.listed(plugins)
        self.strategy = self.ranks = preset.strategy(device_flags, own)
        self.precision_plugin = preset.precision(precision, self.strategy, own)
        self.checkpoint_connector = Checkpoints(root, resume_from=resume_from_checkpoint)
        self.profiler = preset.profiler(profiler)
        self._adopter = Adoption()
        self._hooks = Hooks(heard, _adopter=self._adopter)
        self._metrics = Metrics()
        self._logging = Logging(
            self._metrics,
            preset.loggers(False if self.barebones or self.fast_dev_run else logger, root),
            50 if log_every_n_steps is None else log_every_n_steps,
            preset.interval("flush_logs_every_n_steps", flush_logs_every_n_steps),
            self.enable_autolog_hparams,
        )
        self._muted = bool(self.fast_dev_run) and logger is not False
        limit = None if isinstance(self.watchdog, bool) else self.watchdog
        self.control = preset.own_or(own, Control)
        for plugin in (
            self.control,  # First, since other plugins look for it and would add their own.
            self.strategy,
            self.precision_plugin,
            preset.loss_scaling(self.precision_plugin, own),
            compiled.VaryingCounters(),
            AnomalyDetection() if self.detect_anomaly else None,
            Unshuffled() if self.overfit_batches else None,
            self.checkpoint_connector,
            Recovery(self.resume, reset_on_resume),
            preset.auto_save(root, self.world_size) if self.auto_save else None,
            None if any(isinstance(each, Signals) for each in own) else Signals(TRAINERS_GRACE_PERIOD),
            self._metrics,
            Hyperparameters(),
            self._logging,
            Console(),
            NanWarning() if usual else None,
            self.profiler,
            self._adopter,
            self._hooks,
            preset.default_plugin(own, History, partial(preset.history, history), "history", history, True),
            preset.default_plugin(own, Inspector, Inspector, "inspector", inspector, usual),
            preset.default_plugin(own, Watchdog, partial(Watchdog, limit), "watchdog", watchdog, usual),
            None if any(isinstance(each, FailureNote) for each in own) else FailureNote(),
            *(each for each in own if each is not self.precision_plugin and each is not self.control),
            # Last, so that a trainer that is refused leaves torch's switches alone.
            None if deterministic is None and benchmark is None else Algorithms(deterministic, benchmark),
        ):
            if plugin is not None:
                self.add_plugin(plugin)
        if self.heal:
            add_healing(self)
        extensions.apply(self)

    def _run(self, fn: TrainerFn, module: Any, loaders: dict[str, Any], datamodule: Any, **options: Any) -> Any:
        legacy_flags.take_loaders(fn.value, loaders, options)
        with self._adopter.visit(module, datamodule, *loaders.values()), compiled.unwrapped(module) as plain:
            return super()._run(fn, plain, loaders, datamodule, **options)

    def start(self, *args: Any, fn: str = "fit", paused: bool = False, **kwargs: Any) -> RunHandle:
        """Begins `fit`, or the call that `fn` names, in a thread of its own. Takes that call's arguments.

        With `paused`, the run is set up and then held before its first batch.
        """
        return start(self, *args, fn=fn, paused=paused, **kwargs)

    def tune(self, model: Module, *args: Any, **kwargs: Any) -> Any:
        """Runs the finders that `auto_scale_batch_size` and `auto_lr_find` ask for. Takes `fit`'s data arguments."""
        from stepwell.tuning.tuner import tune

        return tune(self, model, *args, **kwargs)

    @property
    def tuner(self) -> Any:
        from stepwell.tuning import Tuner

        return Tuner(self)
