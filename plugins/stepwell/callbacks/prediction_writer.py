"""Handing predictions, with the indices of their samples, to a user's code."""

from __future__ import annotations

from typing import Any

from stepwell.hooks import Callback
from stepwell.metrics.scores import check_choice
from stepwell_runtime.api import (
    BatchEvent,
    Event,
    MisconfigurationException,
    Order,
    Runtime,
    TrainerFn,
    fixed_name,
    overridden,
    placeholder,
)


class BasePredictionWriter(Callback):
    """A subclass writes after each "batch", after the "epoch", or both: "batch_and_epoch"."""

    def __init__(self, write_interval: str = "batch") -> None:
        super().__init__()
        check_choice("write_interval", write_interval, "batch", "epoch", "batch_and_epoch")
        self.interval = write_interval
        self._predictions: list[list[Any]] = []
        self._indices: list[list[list[Any]]] = []

    @placeholder
    def write_on_batch_end(
        self,
        trainer: Runtime,
        module: Any,
        prediction: Any,
        batch_indices: list[int],
        batch: Any,
        batch_idx: int,
        dataloader_idx: int,
    ) -> None:
        """Takes one batch's prediction. `batch_indices` are the dataset's, and empty if it is iterable."""

    @placeholder
    def write_on_epoch_end(
        self, trainer: Runtime, module: Any, predictions: list[list[Any]], batch_indices: list[list[list[int]]]
    ) -> None:
        """Takes all predictions and their indices, per loader and then per batch."""

    def subscribe(self, trainer: Runtime) -> None:
        if trainer.state.fn is not TrainerFn.PREDICTING:
            return
        for unit in self.interval.split("_and_"):
            if not overridden(self, f"write_on_{unit}_end"):
                raise MisconfigurationException(
                    f"write_interval={self.interval!r} needs write_on_{unit}_end, and {type(self).__name__} has none. "
                    "Add that method, or change write_interval."
                )
        trainer.on("predict.started", self._begin, this_run=True)
        trainer.on("predict_batch.processed", self._after_batch, order=Order.PERSIST, this_run=True)
        trainer.on("predict.processed", self._after_all, order=Order.PERSIST, this_run=True)
        trainer.on("teardown.ready", self._let_go, this_run=True)

    @fixed_name("{cls}._begin")
    def _begin(self, event: Event) -> None:
        self._predictions = [[] for _ in event.trainer.num_predict_batches]
        self._indices = [[] for _ in self._predictions]

    @fixed_name("{cls}._after_batch")
    def _after_batch(self, event: BatchEvent) -> None:
        indices, loader = event.sample_indices or [], event.dataloader_idx
        if self.interval != "batch":
            self._predictions[loader].append(event.outputs)
            self._indices[loader].append(event.sample_indices or [])
        if self.interval != "epoch":
            self.write_on_batch_end(
                event.trainer, event.module, event.outputs, indices, event.batch, event.batch_idx, loader
            )

    @fixed_name("{cls}._after_all")
    def _after_all(self, event: Event) -> None:
        if self.interval != "batch":
            self.write_on_epoch_end(event.trainer, event.module, self._predictions, self._indices)

    def _let_go(self, event: Event) -> None:
        self._predictions, self._indices = [], []
