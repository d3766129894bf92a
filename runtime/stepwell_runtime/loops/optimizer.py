"""Automatic optimization: each of a batch's optimizers takes its turn."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from stepwell_runtime.errors import MisconfigurationException
from stepwell_runtime.loops.loop import Loop
from stepwell_runtime.loops.result import read_loss
from stepwell_runtime.optim.tracked import TORN_UPDATE, Veto, clear_gradients
from stepwell_runtime.progress import OptimizationProgress
from stepwell_runtime.visibility import internal


class OptimizerLoop(Loop):
    """One `advance` is one optimizer's turn: its closure, inside its step if the accumulation window ends here."""

    name = "optimizer_loop"

    def __init__(self) -> None:
        super().__init__()
        self.optim_progress = OptimizationProgress()
        self._turns = range(0)
        self._outputs: list[dict[str, Any]] = []
        #: What this turn's `training_step` returned, the last time that it ran.
        self._output: Any = None
        #: Whether this turn has added to the gradients of earlier batches, after which it can't be repeated.
        self._accumulated = False
        self._closure_ran = self._closing = False

    @property
    def done(self) -> bool:
        return self.optim_progress.optimizer_position >= len(self._turns)

    @internal
    def begin_epoch(self, afresh: bool) -> None:
        counters, machines = self.optim_progress.optimizer, self.machine.bus.machines
        machines["optimizer_step"].count_in(counters.step)
        machines["zero_grad"].count_in(counters.zero_grad)
        if afresh:
            counters.step.restart()
            counters.zero_grad.restart()

    @internal
    def close_window(self, batch_idx: int) -> None:
        """Updates from the gradients so far. The step is one that returns no loss, so that ranks still average."""
        self._closing = True
        try:
            self.run(None, batch_idx)
        finally:
            self._closing = False

    def reset(self) -> None:
        if self.restarting:
            counters = self.optim_progress.optimizer
            self.machine.bus.machines["optimizer_step"].forget_attempt(counters.step)
            counters.zero_grad.current.set(counters.zero_grad.current.completed)
        else:
            self.optim_progress.optimizer_position = 0
            self._outputs, self._accumulated = [], False

    def on_run_start(self, batch: Any, batch_idx: int) -> None:
        self._turns = self._runtime.optimization.turns(batch_idx)

    def advance(self, batch: Any, batch_idx: int) -> None:
        runtime = self._runtime
        fields, optimizers = runtime.fields, runtime.optimization.optimizers
        machine = runtime.bus.machines["optimizer_step" if fields.updating else "closure"]
        cut_when_done = machine.cut is not None and machine.worked
        index = self._turns[self.optim_progress.optimizer_position - cut_when_done]
        fields.optimizer_idx, fields.optimizer = index, optimizers[index] if optimizers else None
        if cut_when_done:
            machine.go_on(runtime.tracker.reentered)
            return
        if not self._accumulated:
            self._output, fields.loss, fields.skip_update = None, None, False
        if several := len(optimizers) > 1:
            runtime.module.toggle_optimizer(optimizers[index])
        try:
            machine.begin(self._step if fields.updating else self._compute_gradients)
            self._end_turn(index)
            machine.finish()
        finally:
            if several:
                runtime.module.untoggle_optimizer(optimizers[index])

    def on_run_end(self) -> Any:
        runtime = self._runtime
        if runtime.optimization.stepped:
            runtime.global_step += 1
        outputs, self._outputs = self._outputs, []
        return outputs if len(self._turns) > 1 else outputs[0] if outputs else None

    def _step(self) -> None:
        runtime = self._runtime
        fields, optimization = runtime.fields, runtime.optimization
        self._closure_ran = False
        try:
            if fields.optimizer is None:
                self._closure()
            elif optimization.calls.optimizer_step is None:
                fields.optimizer.step(closure=self._closure)
            else:
                index = fields.optimizer_idx
                optimization.calls.optimizer_step(
                    runtime.current_epoch, fields.batch_idx, optimization.tracked(index), index, self._closure
                )
        except Veto:
            return
        if not self._closure_ran:
            raise MisconfigurationException(
                "optimizer_step returned without running the closure, so training_step never ran. "
                "Call optimizer.step(closure=closure), or closure() to go without the update."
            )

    def _closure(self) -> Tensor | None:
        if not torch.is_grad_enabled():
            # Many optimizers run their whole step under `no_grad`, and call the closure as it is.
            with torch.enable_grad():
                return self._closure()
        runtime = self._runtime
        closure = runtime.bus.machines["closure"]
        if self._accumulated and closure.worked:
            closure.go_on(runtime.tracker.reentered)
        else:
            closure.begin(self._compute_gradients)
            closure.finish()
        self._closure_ran = True
        if runtime.fields.skip_update:
            raise Veto
        runtime.tracker.torn = TORN_UPDATE
        if self._output is None:
            return torch.zeros(()) if self._closing else None  # LBFGS needs a loss.
        loss: Tensor | None = self._output["loss"]
        return loss

    def _compute_gradients(self) -> None:
        runtime = self._runtime
        fields, machines, optimization = runtime.fields, runtime.bus.machines, runtime.optimization
        backward = machines["backward"]
        if self._accumulated and backward.worked:
            backward.go_on(runtime.tracker.reentered)
            return
        calls, optimizer, index = optimization.calls, fields.optimizer, fields.optimizer_idx
        forward = machines["forward"]
        step = _no_step if self._closing else calls.training_step
        fields.outputs = forward.begin(step, fields.batch, fields.batch_idx, index)
        forward.finish()
        attached, self._output = read_loss(fields.outputs, optimization.window)
        fields.loss = loss = None if attached is None else self._output["loss"]
        fields.outputs = None
        if optimizer is None:
            return
        within_window = index in optimization.accumulating
        if not within_window:
            zero_grad = machines["zero_grad"]
            zero_grad.begin(self._zero_grad)
            zero_grad.finish()
        if attached is not None:
            fields.loss = attached
            backward.begin(self._backward)
            fields.loss = loss
        if within_window:
            self._accumulated, runtime.tracker.unit = True, None
        if attached is not None:
            backward.finish()

    def _zero_grad(self) -> None:
        runtime = self._runtime
        fields, own = runtime.fields, runtime.optimization.calls.zero_grad
        if own is None:
            clear_gradients(fields.optimizer)
        else:
            own(runtime.current_epoch, fields.batch_idx, fields.optimizer, fields.optimizer_idx)

    def _backward(self) -> None:
        fields, calls = self._runtime.fields, self._runtime.optimization.calls
        if calls.own_backward:
            calls.backward(fields.loss, fields.optimizer, fields.optimizer_idx)
        else:
            fields.loss.backward()

    def _end_turn(self, index: int) -> None:
        runtime = self._runtime
        fields, optimization = runtime.fields, runtime.optimization
        if not fields.updating:
            optimization.accumulating.add(index)
        else:
            optimization.accumulating.discard(index)
            if not fields.skip_update:
                optimization.stepped.append(index)
        if self._output is not None:
            self._outputs.append(self._output)
        self.optim_progress.optimizer_position += 1
        self._output, self._accumulated = None, False
        runtime.tracker.unit = runtime.tracker.torn = None

    def position(self) -> dict[str, Any]:
        turn = {"outputs": list(self._outputs), "output": self._output, "accumulated": self._accumulated}
        return {**super().position(), **turn, "skip_update": bool(self._runtime.fields.skip_update)}

    def seek(self, position: dict[str, Any]) -> None:
        super().seek(position)
        self._outputs, self._output = list(position["outputs"]), position["output"]
        self._accumulated = position["accumulated"]
        fields = self._runtime.fields
        fields.skip_update = position["skip_update"]
        fields.loss = ((self._output or (self._outputs or [{}])[-1]) or {}).get("loss")


def _no_step(batch: Any, batch_idx: int, optimizer_idx: int) -> None:
    pass
