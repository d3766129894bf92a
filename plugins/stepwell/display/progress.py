"""The progress bar."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial
from time import perf_counter
from typing import Any

from stepwell.display.notebook import Cell, kernel_shell
from stepwell.display.screens import Bars, Lines, Progress, open_screen
from stepwell.hooks import Callback
from stepwell.metrics import Metrics
from stepwell_runtime.api import LoaderEvent, Order, Runtime, fixed_name, limits

_TITLES = {"validation": "Validation", "test": "Testing", "predict": "Predicting"}


@dataclass
class _Pass:
    title: str
    #: The machine whose counter says how far it is, which is therefore right after a resume too.
    batches: Any
    total: float
    began: float
    done_before: int
    ended: float | None = None

    def progress(self, now: float) -> Progress:
        done, seconds = self.batches.current.completed, (self.ended or now) - self.began
        total = done if self.ended and self.batches.progress.is_last_batch else self.total
        return Progress(self.title, done, total, (done - self.done_before) / seconds if seconds > 0 else 0.0)


class ProgressBar(Callback):
    """Shows progress and the values logged with `prog_bar=True`: as bars on a terminal or in a notebook, or as lines.

    Args:
        refresh_rate: redraw only at every nth batch, and as always at most ten times a second. 0 shows nothing.
    """

    def __init__(self, refresh_rate: int = 1) -> None:
        self.refresh_rate = limits.whole_number("refresh_rate", refresh_rate, 0)
        self._enabled = True
        self._screen: Lines | Bars | Cell | None = None
        #: The training epoch and the evaluation loader that are shown, by machine.
        self._passes: dict[str, _Pass] = {}
        self._drawn_at = -math.inf
        self._due = math.inf

    @property
    def is_enabled(self) -> bool:
        return self._enabled and self.refresh_rate > 0

    def enable(self) -> None:
        self._enabled = True

    def disable(self) -> None:
        self._enabled = False

    def get_metrics(self, trainer: Runtime, pl_module: Any) -> dict[str, Any]:
        """The values to show. Override it to add some, or to leave some out."""
        return {} if (metrics := trainer.find_plugin(Metrics)) is None else dict(metrics.progress_bar_metrics)

    def subscribe(self, trainer: Runtime) -> None:
        if not trainer.is_global_zero:
            return
        on = partial(trainer.on, order=Order.REPORT, durable=True, this_run=True)
        for stage in ("train", *_TITLES):
            loader = "train_epoch" if stage == "train" else f"{stage}_loader"
            on(f"{loader}.started", self._begin_pass)
            on(f"{loader}.completed", self._end_pass)
            on(f"{stage}_batch.completed", partial(self._advance, trainer), name_only=True)
        on("skip.completed", partial(self._advance, trainer), name_only=True)
        on("validation.completed", self._end_validation)
        on("teardown.ready", self._close, order=Order.PLACE)

    @fixed_name("{cls}._begin_pass")
    def _begin_pass(self, event: LoaderEvent) -> None:
        trainer, stage, now = event.trainer, event.stage, perf_counter()
        batches, sizes = trainer.bus.machines[f"{stage}_batch"], trainer.data.sizes(stage)
        if stage == "train":
            title, total = f"Epoch {trainer.current_epoch}", trainer.num_training_batches
            self._passes.clear()
        else:
            title, total = _TITLES[stage], sizes[event.dataloader_idx]
            if trainer.sanity_checking:
                title, total = "Sanity check", min(total, trainer.num_sanity_val_steps)
            title += f" {event.dataloader_idx}" * (len(sizes) > 1)
        self._passes[event.machine] = _Pass(title, batches, total, now, batches.current.completed)
        if self._screen is None and self.is_enabled:
            self._screen = open_screen() if (shell := kernel_shell()) is None else Cell(shell)
            self._due = now + self._screen.interval
        if isinstance(self._screen, Bars | Cell) and now - self._drawn_at >= self._screen.interval:
            self._draw(trainer)

    @fixed_name("{cls}._advance")
    def _advance(self, trainer: Runtime, event: Any) -> None:
        if perf_counter() >= self._due and self.is_enabled and (trainer.fields.batch_idx + 1) % self.refresh_rate == 0:
            self._draw(trainer)
        elif type(self._screen) is Cell and getattr(getattr(trainer, "control", None), "pausing", False):
            self._draw(trainer)  # What a paused run shows stays up for long, so it has to be current.

    @fixed_name("{cls}._end_pass")
    def _end_pass(self, event: LoaderEvent) -> None:
        if (ended := self._passes.get(event.machine)) is None or self._screen is None:
            return
        ended.ended = perf_counter()
        if event.machine == "train_epoch" and ended.ended - self._drawn_at >= self._screen.interval_at_end:
            self._draw(event.trainer)

    @fixed_name("{cls}._end_validation")
    def _end_validation(self, event: Any) -> None:
        if event.trainer.sanity_checking or "train_epoch" in self._passes:
            self._passes.pop("validation_loader", None)

    def _draw(self, trainer: Runtime) -> None:
        if self._screen is not None and self._passes and self.is_enabled:
            now = perf_counter()
            passes = [each.progress(now) for each in self._passes.values()]
            self._screen.draw(passes, self.get_metrics(trainer, trainer.module))
            self._drawn_at = perf_counter()
            # A slow terminal is drawn on less often, so that it takes a fiftieth of the time at most.
            self._due = self._drawn_at + max(self._screen.interval, min(50 * (self._drawn_at - now), 2.0))

    def _close(self, event: Any) -> None:
        try:
            self._draw(event.trainer)
        finally:
            screen, self._screen = self._screen, None
            self._passes, self._drawn_at, self._due = {}, -math.inf, math.inf
            if screen is not None:
                screen.close()

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_screen": None, "_passes": {}}
