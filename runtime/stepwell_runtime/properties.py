"""What can be read off a runtime: its limits, its loaders' sizes, its optimizers, its stage and its rank."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from torch.optim import Optimizer

from stepwell_runtime import limits
from stepwell_runtime.loops import FitLoop
from stepwell_runtime.optim.config import SchedulerConfig
from stepwell_runtime.ranks import Ranks
from stepwell_runtime.settings import Settings
from stepwell_runtime.state import RunningStage, TrainerState, TrainerStatus
from stepwell_runtime.visibility import internal

if TYPE_CHECKING:
    from stepwell_runtime.bus.bus import Bus
    from stepwell_runtime.data.run_data import RunData
    from stepwell_runtime.optim.optimization import Optimization


class RuntimeProperties(Settings):
    """The read-only side of `Runtime`."""

    bus: Bus
    state: TrainerState
    data: RunData
    optimization: Optimization
    fit_loop: Any
    ranks: Ranks

    @property
    def world_size(self) -> int:
        return self.ranks.world_size

    @property
    def global_rank(self) -> int:
        return self.ranks.global_rank

    @property
    def local_rank(self) -> int:
        return self.ranks.local_rank

    @property
    def node_rank(self) -> int:
        return self.ranks.node_rank

    @property
    def is_global_zero(self) -> bool:
        return self.ranks.is_global_zero

    @property
    def resuming(self) -> bool:
        """Whether the loops are on their way to a saved position, which ends with the signal "resumed"."""
        return self.bus.resume_state.target is not None

    @property
    def torn(self) -> str | None:
        """Why the state is half updated, so that no resume from it could be exact. `None` while it is sound."""
        return self.bus.resume_state.torn

    @property
    def current_unit(self) -> str | None:
        """The work that an interruption now would repeat from the last "restore_point". `None` if there is none."""
        return self.bus.resume_state.unit

    @property
    def running(self) -> bool:
        return self.state.fn is not None

    @property
    def interrupted(self) -> bool:
        return self.state.status is TrainerStatus.INTERRUPTED or self.bus.machines["run"].state == "failed"

    @property
    def training(self) -> bool:
        return self.state.stage is RunningStage.TRAINING

    @property
    def sanity_checking(self) -> bool:
        return self.state.stage is RunningStage.SANITY_CHECKING

    @property
    def validating(self) -> bool:
        return self.state.stage is RunningStage.VALIDATING

    @property
    def testing(self) -> bool:
        return self.state.stage is RunningStage.TESTING

    @property
    def predicting(self) -> bool:
        return self.state.stage is RunningStage.PREDICTING

    @property
    def training_loop(self) -> FitLoop:
        """`fit_loop`, or the `FitLoop` inside it if it's a user's own. A blank one if there is none."""
        return next((loop for _, loop in self.fit_loop.walk() if isinstance(loop, FitLoop)), None) or FitLoop()

    @internal
    def has_loop(self, kind: type) -> bool:
        """Whether `fit_loop`, or a loop inside it, is of this class."""
        return any(isinstance(loop, kind) for _, loop in self.fit_loop.walk())

    @property
    def max_epochs(self) -> int | None:
        return self.training_loop.max_epochs

    @property
    def min_epochs(self) -> int | None:
        return self.training_loop.min_epochs

    @property
    def max_steps(self) -> int | None:
        return self.training_loop.max_steps

    @property
    def min_steps(self) -> int | None:
        return self.training_loop.min_steps

    @property
    def is_last_batch(self) -> bool:
        """Whether the training loader has run out."""
        return self.training_loop.epoch_loop.batch_progress.is_last_batch

    @property
    def optimizers(self) -> list[Optimizer]:
        return self.optimization.optimizers

    @optimizers.setter
    def optimizers(self, optimizers: list[Optimizer]) -> None:
        self.optimization.optimizers = optimizers

    @property
    def lr_scheduler_configs(self) -> list[SchedulerConfig]:
        return self.optimization.schedulers

    @property
    def num_training_batches(self) -> int | float:
        """The batches of an epoch, within `limit_train_batches`. Infinite while that isn't known."""
        unknown = "train" not in self.data.feeds or (not self.data.feeds["train"] and self.limit_train_batches != 0)
        return math.inf if unknown else sum(self.data.sizes("train"))

    @property
    def num_val_batches(self) -> list[int | float]:
        return self.data.sizes("validation")

    @property
    def num_sanity_val_batches(self) -> list[int | float]:
        return [min(size, self.num_sanity_val_steps) for size in self.num_val_batches]

    @property
    def num_test_batches(self) -> list[int | float]:
        return self.data.sizes("test")

    @property
    def num_predict_batches(self) -> list[int | float]:
        return self.data.sizes("predict")

    @property
    def train_dataloader(self) -> Any:
        return self.data.as_given("train")

    @property
    def val_dataloaders(self) -> Any:
        """The validation loader, their list or dict, or `None`. So too for testing and prediction."""
        return self.data.as_given("validation")

    @property
    def test_dataloaders(self) -> Any:
        return self.data.as_given("test")

    @property
    def predict_dataloaders(self) -> Any:
        return self.data.as_given("predict")

    @property
    def estimated_stepping_batches(self) -> int | float:
        """The number of optimizer steps that `fit` will take. It can be read in `configure_optimizers`."""
        if self.running:
            self.data.load("train")
        steps = math.inf if self.max_steps in (None, -1) else self.max_steps
        epochs, batches = self.max_epochs, self.num_training_batches
        assert steps is not None
        if epochs is None or epochs == -1 or batches == math.inf:
            return steps
        windows = (limits.accumulation_at(self.accumulate_grad_batches, epoch) for epoch in range(epochs))
        return min(steps, sum(math.ceil(batches / window) for window in windows))
