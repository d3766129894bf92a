"""Prediction: an evaluation that keeps its outputs."""

from __future__ import annotations

import warnings
from typing import Any

from stepwell_runtime.loops.evaluation import EvaluationEpochLoop, EvaluationLoop


class PredictionEpochLoop(EvaluationEpochLoop):
    """The batches of one prediction loader."""

    stage = "predict"

    def __init__(self) -> None:
        super().__init__()
        #: Where this loader's outputs go, if they are kept.
        self.kept: list[Any] | None = None

    def _work_on(self, batch: Any, batch_idx: int) -> Any:
        prediction = super()._work_on(batch, batch_idx)
        if prediction is None:
            warnings.warn("predict_step returned None. Return the prediction if you want it kept.", stacklevel=1)
        if self.kept is not None:
            self.kept.append(prediction)
        return prediction


class PredictionLoop(EvaluationLoop):
    """Returns a list of outputs, or with several loaders a list of such lists."""

    stage = "predict"

    def __init__(self) -> None:
        super().__init__()
        self.epoch_loop: PredictionEpochLoop = PredictionEpochLoop()
        self.return_predictions = True
        #: The outputs so far, for each loader, while the loop runs.
        self.predictions: list[list[Any]] = []

    def reset(self) -> None:
        super().reset()
        self.predictions = []

    def on_advance_start(self) -> None:
        if self.return_predictions:
            self.predictions.append([])
            self.epoch_loop.kept = self.predictions[-1]

    def on_skip(self) -> Any:
        return [] if self.return_predictions else None

    def on_run_end(self) -> Any:
        if not self.return_predictions:
            return None
        return self.predictions[0] if len(self.predictions) == 1 else self.predictions

    def run(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().run(*args, **kwargs)
        finally:
            self.predictions, self.epoch_loop.kept = [], None
