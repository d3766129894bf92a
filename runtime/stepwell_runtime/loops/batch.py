"""The work on one training batch."""

from __future__ import annotations

from typing import Any

from stepwell_runtime.loops.loop import Loop
from stepwell_runtime.loops.manual import ManualOptimization
from stepwell_runtime.loops.optimizer import OptimizerLoop


class TrainingBatchLoop(Loop):
    """Hands the batch to automatic or to manual optimization. A subclass may advance in parts of the batch."""

    name = "training_batch_loop"

    def __init__(self) -> None:
        super().__init__()
        self.optimizer_loop = OptimizerLoop()
        self.manual_loop = ManualOptimization()
        self._done = False
        self._outputs: Any = None

    @property
    def done(self) -> bool:
        return self._done

    def reset(self) -> None:
        self._done = False

    def advance(self, batch: Any, batch_idx: int) -> None:
        loop = self.optimizer_loop if self._runtime.module.automatic_optimization else self.manual_loop
        self._outputs = loop.run(batch, batch_idx)
        self._done = True

    def on_run_end(self) -> Any:
        outputs, self._outputs = self._outputs, None
        return outputs
