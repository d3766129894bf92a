"""Automatic optimization: each of a batch's optimizers takes its turn."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from stepwell_runtime.errors import MisconfigurationException
from stepwell_runtime.fsm.progress import OptimizationProgress
from stepwell_runtime.loops.loop import Loop
from stepwell_runtime.loops.result import read_loss
from stepwell_runtime.optim.tracked import TORN_UPDATE, Veto, clear_gradients
from stepwell_runtime.optim.weighting import KEY as LOSS_WEIGHT
from stepwell_runtime.optim.weighting import weighted_mean
from stepwell_runtime.parts import Parts
from stepwell_runtime.visibility import internal


class OptimizerLoop(Loop):
    """One `advance` is one optimizer's turn: its closure, inside its step if the accumulation window ends here."""

    name = "optimizer_loop"
    _SAVED = ("_outputs", "_output", "_skip_update", "_weight")

    def __init__(self) -> None:
        super().__init__()
        self.optim_progress = OptimizationProgress()
        self._turns = range(0)
        self._outputs: list[dict[str, Any]] = []
        #: What this turn's `training_step` returned, the last time that it ran.
        self._output: Any = None
        #: If the steps return "loss_weight", the weight of the window with this turn.
        self._weight: Tensor | None = None
        self._closure_ran = self._weightless = False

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
            self._runtime.optimization.weighting.begin({})

    @property
    def _skip_update(self) -> bool:
        return bool(self._runtime.fields.skip_update)

    @_skip_update.setter
    def _skip_update(self, skip: bool) -> None:
        self._runtime.fields.skip_update = skip

    def reset(self) -> None:
        if self.restarting:
            counters = self.optim_progress.optimizer
            self.machine.bus.machines["optimizer_step"].count_in(counters.step, restarting=True)
            counters.zero_grad.current.set(counters.zero_grad.current.completed)
            self._runtime.fields.loss = (self._output or (self._outputs or [{}])[-1]).get("loss")
        else:
            self.optim_progress.optimizer_position = 0
            self._outputs = []

    def on_run_start(self, batch: Any, batch_idx: int) -> None:
        self._turns = self._runtime.optimization.turns(batch_idx)

    def advance(self, batch: Any, batch_idx: int) -> None:
        runtime = self._runtime
        fields, optimizers = runtime.fields, runtime.optimization.optimizers
        turn = runtime.bus.machines["optimizer_step" if fields.updating else "closure"]
        # A turn whose work was done has been counted.
        index = self._turns[self.optim_progress.optimizer_position - turn.work_was_done]
        fields.optimizer_idx, fields.optimizer = index, optimizers[index] if optimizers else None
        if turn.work_was_done:
            turn.resume()
        else:
            if several := len(optimizers) > 1:
                runtime.module.toggle_optimizer(optimizers[index])
            try:
                self._closure_ran = False
                turn.begin(self._step if fields.updating else self._compute_gradients)
                turn.commit()
                self._end_turn(index)
                turn.finish()
            finally:
                if several:
                    runtime.module.untoggle_optimizer(optimizers[index])
        fields.loss, fields.skip_update = None, False

    def on_run_end(self) -> Any:
        runtime = self._runtime
        if runtime.optimization.stepped:
            runtime.global_step += 1
        outputs, self._outputs = self._outputs, []
        return outputs if len(self._turns) > 1 else outputs[0] if outputs else None

    def _step(self) -> None:
        runtime = self._runtime
        fields, optimization = runtime.fields, runtime.optimization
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
        if closure.work_was_done:
            closure.resume()
        else:
            closure.begin(self._compute_gradients)
            closure.finish()
        self._closure_ran = True
        if runtime.fields.skip_update:
            raise Veto
        runtime.bus.resume_state.torn = TORN_UPDATE
        if self._output is None:
            return torch.zeros(()) if runtime.optimization.closing_window else None  # LBFGS needs a loss.
        loss: Tensor | None = self._output["loss"]
        return loss

    def _compute_gradients(self) -> None:
        runtime = self._runtime
        fields, machines, optimization = runtime.fields, runtime.bus.machines, runtime.optimization
        backward, forward = machines["backward"], machines["forward"]
        if backward.work_was_done:
            backward.resume()
            return
        optimizer, index = fields.optimizer, fields.optimizer_idx
        self._output = self._weight = None
        fields.skip_update = self._weightless = False
        if optimization.closing_window:
            # Nobody hears of this step, but a strategy's wrappers still average the ranks' gradients.
            fields.outputs = forward.call_within_wrappers(_no_step, ())
        elif runtime.parts is not None:
            self._compute_in_parts(runtime.parts)
            return
        else:
            fields.outputs = forward.begin(optimization.calls.training_step, fields.batch, fields.batch_idx, index)
            forward.finish()
        attached, output = read_loss(fields.outputs, optimization.window)
        if optimization.weighting.active or (output is not None and LOSS_WEIGHT in output):
            attached = self._weigh(attached, output)
        self._output = output
        fields.loss = loss = None if output is None else output["loss"]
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
        if within_window and not self._closure_ran:
            backward.commit()  # It has added to the gradients of earlier batches, which no repeat could undo.
        optimization.partly_added = False
        if attached is not None:
            backward.finish()

    def _weigh(self, attached: Tensor | None, output: dict[str, Any] | None) -> Tensor | None:
        """The tensor to go backward from, as its share of a window whose steps return "loss_weight"."""
        fields, weighting = self._runtime.fields, self._runtime.optimization.weighting
        before = weighting.totals.get(fields.optimizer_idx) if self._weight is None else self._weight
        if fields.optimizer is None or (weighed := weighting.weigh(output, before)) is None:
            return attached
        share, self._weight = weighed
        if attached is None or output is None:
            return None
        self._weightless = getattr(output[LOSS_WEIGHT], "is_cpu", True) and not output[LOSS_WEIGHT]
        output["loss"] = output["loss"].where(share > 0, 0)  # A mean over nothing is nan.
        loss: Tensor = fields.outputs["loss"]
        return loss * share.to(loss.dtype)

    def _compute_in_parts(self, parts: Parts) -> None:
        runtime = self._runtime
        fields, machines, optimization = runtime.fields, runtime.bus.machines, runtime.optimization
        updating, within_window = fields.updating, self._within_window()

        def compute(index: int) -> dict[str, Any] | None:
            # As in an accumulation window, so that ranks average their gradients only once.
            fields.updating = updating and index == len(parts.batches) - 1
            attached, output = self._forward()
            fields.outputs = fields.loss = None
            if attached is not None and output is not None and self._weight is None:
                attached = attached * parts.weights[index]
                fields.loss = output["loss"] = attached.detach()
            if fields.optimizer is not None and not (index or within_window):
                self._open_window()
            if fields.optimizer is not None and attached is not None:
                optimization.partly_added, fields.loss = within_window, attached
                machines["backward"].begin(self._backward)
                fields.loss = attached.detach()
                machines["backward"].finish()
            return output

        try:
            outputs = parts.run(fields, compute)
        finally:
            fields.updating = updating
        if losses := [output.pop("loss") for output in outputs if output is not None]:
            whole = {"loss": sum(losses[1:], losses[0])}
            if self._weight is not None:
                weights = [output.pop(LOSS_WEIGHT) for output in outputs if output is not None]
                whole = weighted_mean(losses, weights)
            self._output = {**whole, **parts.join(outputs)}
        fields.loss = self._output["loss"] if losses else None
        if within_window and not self._closure_ran:
            machines["backward"].commit()
        optimization.partly_added = False

    # What a subclass with calls of its own replaces, to run parts too.

    def _within_window(self) -> bool:
        return self._runtime.fields.optimizer_idx in self._runtime.optimization.accumulating

    def _open_window(self) -> None:
        self._runtime.bus.machines["zero_grad"].run(self._zero_grad)

    def _forward(self) -> tuple[Tensor | None, dict[str, Any] | None]:
        """Runs the step on the batch in hand. Returns the tensor to go backward from, and the outputs for the hooks."""
        runtime = self._runtime
        fields, forward, step = (
            runtime.fields,
            runtime.bus.machines["forward"],
            runtime.optimization.calls.training_step,
        )
        fields.outputs = forward.begin(step, fields.batch, fields.batch_idx, fields.optimizer_idx)
        forward.finish()
        attached, output = read_loss(fields.outputs, runtime.optimization.window)
        return self._weigh(attached, output), output

    def _zero_grad(self) -> None:
        runtime = self._runtime
        fields, own = runtime.fields, runtime.optimization.calls.zero_grad
        if own is None:
            clear_gradients(fields.optimizer)
        else:
            own(runtime.current_epoch, fields.batch_idx, fields.optimizer, fields.optimizer_idx)

    def _backward(self) -> None:
        fields, calls = self._runtime.fields, self._runtime.optimization.calls
        if self._weightless:
            self._weightless = False
            self._runtime.optimization.weighting.without_gradient(fields.loss, self._backward)
        elif calls.own_backward:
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
        if self._weight is not None:
            optimization.weighting.keep(index, None if fields.updating else self._weight)
        if self._output is not None:
            self._outputs.append(self._output)
        self.optim_progress.optimizer_position += 1
        self._output = self._weight = None


def _no_step() -> None:
    pass
