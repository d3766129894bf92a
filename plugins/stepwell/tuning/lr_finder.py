"""The range test: raise the learning rate at each step, and see where the loss falls fastest."""

from __future__ import annotations

import math
from typing import Any

from stepwell.orders import Slot
from stepwell_runtime.api import BackwardEvent, Event, MisconfigurationException, OptimizerEvent, Runtime, whole_number

_SMOOTHING = 0.98


class LRFinder:
    """What `Tuner.lr_find` returns. `results` has the lists "lr" and "loss", the latter smoothed."""

    def __init__(self, mode: str = "exponential") -> None:
        self.mode = mode
        self.results: dict[str, list[float]] = {"lr": [], "loss": []}

    def suggestion(self, skip_begin: int = 10, skip_end: int = 1) -> float | None:
        """The rate at which the loss fell fastest, or `None` if there are too few steps or it never fell."""
        index = self._steepest(skip_begin, skip_end)
        return None if index is None else self.results["lr"][index]

    def plot(self, suggest: bool = False, show: bool = False, ax: Any = None) -> Any:
        """Draws the loss against the rate, on `ax` if given, and returns the matplotlib figure."""
        try:
            from matplotlib.figure import Figure
        except ImportError as error:
            raise MisconfigurationException("plot needs matplotlib. Run: pip install 'stepwell[plot]'") from error
        if show:
            # pyplot picks a back end and holds on to its figures, for the whole process.
            from matplotlib import pyplot
        if ax is None:
            ax = (pyplot.figure() if show else Figure()).subplots()
        rates, losses = self.results["lr"], self.results["loss"]
        ax.plot(rates, losses)
        ax.set(xlabel="Learning rate", ylabel="Loss", xscale="log" if self.mode == "exponential" else "linear")
        if suggest and (rate := self.suggestion()) is not None:
            ax.plot(rate, losses[rates.index(rate)], "o", color="red")
        if show:
            pyplot.show()
        return ax.figure

    def _steepest(self, skip_begin: int, skip_end: int) -> int | None:
        losses = self.results["loss"]
        first = skip_begin
        last = len(losses) - skip_end - 1
        slopes = {}
        for index in range(first, last + 1) if last > first else ():
            before = max(index - 1, first)
            after = min(index + 1, last)
            slopes[index] = (losses[after] - losses[before]) / (after - before)
        falling = [index for index, slope in slopes.items() if -math.inf < slope < 0]
        return min(falling, key=slopes.__getitem__, default=None)


class RangeTest:
    """The plugin that sets the rates and fills an `LRFinder`."""

    def __init__(self, min_lr: float, max_lr: float, steps: int, mode: str, threshold: float | None) -> None:
        if mode not in ("exponential", "linear"):
            raise MisconfigurationException(f"mode={mode!r} is not allowed. Give 'exponential' or 'linear'.")
        if not (all(isinstance(each, int | float) for each in (min_lr, max_lr)) and 0 < min_lr < max_lr < math.inf):
            raise MisconfigurationException(f"{min_lr=} and {max_lr=} are no range. Give 0 < min_lr < max_lr.")
        if threshold is not None and not (isinstance(threshold, int | float) and threshold > 1):
            raise MisconfigurationException(f"early_stop_threshold={threshold!r} is not allowed. Give over 1, or None.")
        shares = [step / (steps - 1) for step in range(whole_number("num_training", steps, 2))]
        if mode == "linear":
            self._rates = [min_lr + (max_lr - min_lr) * share for share in shares]
        else:
            self._rates = [min_lr * (max_lr / min_lr) ** share for share in shares]
        self.finder = LRFinder(mode)
        self._threshold = threshold
        #: The loss of each batch since the last step, by index. A closure that runs again doesn't count again.
        self._losses: dict[int, float] = {}
        self._smoothed = 0.0
        self._best = math.inf
        self._step = 0

    def attach(self, runtime: Runtime) -> None:
        runtime.on("configure_optimizers.completed", self._take_over)
        runtime.on("optimizer_step.ready", self._set_rate)
        # Before loss scaling has changed it.
        runtime.on("backward.ready", self._note_loss, order=Slot.BEFORE_PLACE)
        runtime.on("train_batch.completed", self._record)

    def _take_over(self, event: Event) -> None:
        trainer = event.trainer
        if len(trainer.optimizers) != 1:
            raise MisconfigurationException(
                f"The learning-rate finder works on one optimizer, and configure_optimizers returned "
                f"{len(trainer.optimizers)}. Tune each part of the model as a module of its own."
            )
        if event.module.automatic_optimization:
            trainer.lr_scheduler_configs.clear()

    def _set_rate(self, event: OptimizerEvent) -> None:
        for group in event.optimizer.param_groups:
            group["lr"] = self._rates[len(self.finder.results["lr"])]

    def _note_loss(self, event: BackwardEvent) -> None:
        self._losses.setdefault(event.batch_idx, float(event.loss.detach()) * event.trainer.optimization.window)

    def _record(self, event: Event) -> None:
        rates, losses = self.finder.results["lr"], self.finder.results["loss"]
        before, self._step = self._step, event.trainer.global_step
        if not self._losses or self._step == before:
            return
        loss, self._losses = sum(self._losses.values()) / len(self._losses), {}
        self._smoothed = _SMOOTHING * self._smoothed + (1 - _SMOOTHING) * loss
        rates.append(self._rates[len(rates)])
        losses.append(self._smoothed / (1 - _SMOOTHING ** len(rates)))
        self._best = min(self._best, losses[-1])
        # For a positive loss this is `threshold` times the best.
        limit = math.inf if self._threshold is None else self._best + (self._threshold - 1) * abs(self._best)
        if len(rates) == len(self._rates) or not math.isfinite(loss) or losses[-1] > limit:
            event.trainer.should_stop = True
