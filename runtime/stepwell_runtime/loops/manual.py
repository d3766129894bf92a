"""Manual optimization: the module's step does it all."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from stepwell_runtime.errors import MisconfigurationException
from stepwell_runtime.loops.loop import Loop
from stepwell_runtime.loops.result import detached


class ManualOptimization(Loop):
    """Calls `training_step` once. Its optimizers and `manual_backward` send the usual signals from inside."""

    name = "manual_optimization"
    _SAVED = ("_output",)

    def __init__(self) -> None:
        super().__init__()
        self._done = False
        self._output: Any = None

    @property
    def done(self) -> bool:
        return self._done

    def reset(self) -> None:
        self._done = False

    def advance(self, batch: Any, batch_idx: int) -> None:
        runtime = self._runtime
        forward = runtime.bus.machines["forward"]
        if forward.work_was_done:
            runtime.fields.outputs, self._done = self._output, True
            forward.resume()
            return
        output = forward.begin(runtime.optimization.calls.training_step, batch, batch_idx, 0)
        if not (output is None or isinstance(output, Tensor | Mapping)):
            raise MisconfigurationException(f"training_step returned {output!r}. Return a tensor, a dict or None.")
        if isinstance(output, Tensor):
            output = {"loss": output}
        # The step's updates can't be repeated, so its work counts as done before anybody hears of it.
        forward.commit()
        self._output = runtime.fields.outputs = None if output is None else detached(dict(output))
        self._done = True
        forward.finish()

    def on_run_end(self) -> Any:
        output, self._output = self._output, None
        return output
