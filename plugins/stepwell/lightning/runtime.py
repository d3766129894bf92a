"""The runtime behind a Lightning trainer. What both of them have is kept by the trainer alone."""

from __future__ import annotations

from collections.abc import Callable
from operator import attrgetter
from typing import Any

from torch import Tensor

from stepwell.lightning.data.feeds import Feeds
from stepwell.lightning.loops.evaluation import Evaluation, Prediction
from stepwell.lightning.loops.fit import Fit
from stepwell.lightning.ranks import LightningRanks
from stepwell_runtime.api import Optimization, Runtime, SchedulerConfig, TrainerFn

#: The trainer's attributes that handlers and plugins can read off the runtime.
_READ = """
    current_epoch global_step max_epochs min_epochs max_steps min_steps is_last_batch estimated_stepping_batches
    limit_train_batches limit_val_batches limit_test_batches limit_predict_batches
    check_val_every_n_epoch num_sanity_val_steps fast_dev_run accumulate_grad_batches gradient_clip_val
    gradient_clip_algorithm num_training_batches num_val_batches num_test_batches num_predict_batches
    train_dataloader val_dataloaders test_dataloaders predict_dataloaders precision default_root_dir log_dir
    callbacks checkpoint_callback checkpoint_callbacks logger loggers callback_metrics logged_metrics
    progress_bar_metrics save_checkpoint
"""


def _read_from(path: str) -> property:
    """The core assigns some of these as it starts and seeks, when the trainer has the right value already."""
    return property(attrgetter(path), lambda self, value: None)


class _Optimization(Optimization):
    optimizers: Any = _read_from("_runtime.trainer.strategy.optimizers")
    schedulers: Any = _read_from("_runtime.trainer.strategy.lr_scheduler_configs")


class LightningRuntime(Runtime):
    """`trainer.runtime`. Its `trainer` is the Lightning trainer, whose `fit` and other calls start its runs."""

    data: Feeds
    # Those of `_READ` that `Runtime` lacks, for type checkers.
    precision: str
    default_root_dir: str
    log_dir: str | None
    callbacks: list[Any]
    checkpoint_callback: Any
    checkpoint_callbacks: list[Any]
    logger: Any
    loggers: list[Any]
    callback_metrics: dict[str, Tensor]
    logged_metrics: dict[str, Tensor]
    progress_bar_metrics: dict[str, float]
    save_checkpoint: Callable[..., None]

    def __init__(self, trainer: Any) -> None:
        self.trainer, asked = trainer, trainer.should_stop
        super().__init__()
        trainer.should_stop = asked
        self.ranks, self.data, self.optimization = LightningRanks(trainer), Feeds(self), _Optimization(self)
        self.fit_loop, self.predict_loop = Fit(), Prediction("predict_loop")
        self.validate_loop, self.test_loop = Evaluation("validate_loop"), Evaluation("test_loop")

    @property
    def val_check_interval(self) -> Any:
        """A trainer that validates by the clock has its interval under another name."""
        by_the_clock = getattr(self.trainer, "_val_check_time_interval", None)
        return self.trainer.val_check_interval if by_the_clock is None else by_the_clock

    @val_check_interval.setter
    def val_check_interval(self, value: Any) -> None:
        pass

    @property
    def should_stop(self) -> bool:
        return bool(self.trainer.should_stop)

    @should_stop.setter
    def should_stop(self, value: bool) -> None:
        self.trainer.should_stop = value

    @property
    def lr_scheduler_configs(self) -> list[SchedulerConfig]:
        """Lightning's, in our form, which says whose optimizer each scheduler is."""
        places = {id(optimizer): index for index, optimizer in enumerate(self.optimizers)}
        return [
            SchedulerConfig(**vars(each), optimizer_idx=places.get(id(getattr(each.scheduler, "optimizer", None)), 0))
            for each in self.trainer.lr_scheduler_configs
        ]

    def use(self, module: Any, datamodule: Any) -> None:
        self.module = self.model = module
        self.datamodule = datamodule

    def prepare(self, fn: TrainerFn, module: Any) -> None:
        """Forgets the last run's position: Lightning goes on from its counters."""
        self.use(module, self.trainer.datamodule)
        self._last_fn, self._next_position = fn, None
        self._kept.pop(fn, None)
        self.bus.resume_state.reset()
        self.attach_loops()

    def loop_for(self, holder: Any) -> Any:
        loops = (self.fit_loop, self.fit_loop.epoch_loop.val_loop, self.validate_loop, self.test_loop)
        return next((each for each in loops if each.holder is holder), self.predict_loop)

    def run_alone(self, holder: Any) -> Any:
        """Runs one loop, without the phases around it."""
        self.state.fn = TrainerFn(getattr(self.trainer.state.fn, "value", "fit"))
        self.prepare(self.state.fn, self.trainer.lightning_module)
        self.data.share(self.trainer.runtime.data)
        return self.loop_for(holder).run()

    def _run(self, fn: TrainerFn, module: Any, loaders: dict[str, Any], datamodule: Any, **options: Any) -> Any:
        given = loaders.values()
        options = {name: value for name, value in options.items() if value is not None}
        return getattr(self.trainer, fn.value)(module, *given, datamodule=datamodule, **options)


for _name in _READ.split():
    setattr(LightningRuntime, _name, _read_from(f"trainer.{_name}"))
