"""Automatic optimization, through Lightning's strategy and precision plugin wherever they do anything."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from stepwell.lightning.hooks import Hook, Step
from stepwell.lightning.loops.calls import PRECISION, fixed_children, step_caller
from stepwell.lightning.package import is_profiled, is_stock
from stepwell.lightning.parts import logging_in_parts
from stepwell_runtime.api import OptimizerLoop, Veto, clear_gradients

_NOT_CALLED = (
    "The closure hasn't been executed, so training_step never ran. In optimizer_step, call optimizer_closure() or "
    "pass it on, as in optimizer.step(closure=optimizer_closure)."
)
_NO_LOSS = "`training_step` returned `None`, so that batch has no backward pass. If this was on purpose, ignore this."
_NO_WEIGHTS = (
    "`training_step` returned 'loss_weight', which Lightning ignores, so this trainer does too. For the gradient of "
    "the weighted mean, use stepwell.Trainer."
)
_NO_LOSS_ON_A_RANK = (
    "Skipping the `training_step` by returning None in distributed training is not supported, since the other ranks "
    "would wait for this one's gradients. Return a loss of zero that depends on the weights."
)


@fixed_children
class Automatic(OptimizerLoop):
    """One turn, since Lightning 2 steps only one optimizer by itself."""

    _runtime: Any

    def prepare(self) -> list[Hook | Step]:
        """Chooses the way for each call, and returns the hooks that the direct ways have to call themselves."""
        trainer = self._host = self._runtime.trainer
        strategy, precision, module = trainer.strategy, trainer.precision_plugin, trainer.lightning_module
        self.holder, self._package = trainer.fit_loop.epoch_loop.automatic_optimization, trainer._package
        self._counters = self.holder.optim_progress.optimizer
        self._training_step, plain = step_caller(trainer, "training_step"), not is_profiled(trainer)
        self._several_ranks = trainer.world_size > 1
        self._clears_directly = plain and is_stock(module, "optimizer_zero_grad", "LightningModule")
        self._goes_back_directly = (
            plain
            and is_stock(module, "backward", "LightningModule")
            and is_stock(strategy, "backward pre_backward post_backward", "Strategy")
            and is_stock(precision, "backward pre_backward post_backward", *PRECISION)
            and getattr(module, "_fabric", None) is None
        )
        self._steps_directly = (
            plain
            and is_stock(module, "optimizer_step", "LightningModule")
            and is_stock(strategy, "optimizer_step", "Strategy")
            and is_stock(precision, "optimizer_step _wrap_closure _after_closure _clip_gradients", *PRECISION)
            and all(is_stock(each, "step", "LightningOptimizer") for each in strategy._lightning_optimizers)
        )
        if not module.automatic_optimization:
            return []
        hooks: list[Hook | Step] = [Hook("zero_grad.ready", "on_before_zero_grad", self._optimizer)]
        if self._goes_back_directly:
            hooks.append(Hook("backward.ready", "on_before_backward", self._loss))
            hooks.append(Hook("backward.processed", "on_after_backward", tuple))
        if self._steps_directly:
            hooks.append(Hook("closure.processed", "on_before_optimizer_step", self._optimizer_if_updating))
            unclipped = is_stock(module, "configure_gradient_clipping clip_gradients", "LightningModule")
            if trainer.gradient_clip_val or not (unclipped and is_stock(precision, "clip_gradients", *PRECISION)):
                hooks.append(Step("closure.processed", self._clip_gradients))
        return hooks

    def _optimizer(self) -> tuple[Any]:
        return (self._runtime.fields.optimizer,)

    def _optimizer_if_updating(self) -> tuple[Any] | None:
        return self._optimizer() if self._runtime.fields.updating else None

    def _loss(self) -> tuple[Any]:
        return (self._runtime.fields.loss,)

    def _clip_gradients(self) -> None:
        trainer, fields = self._host, self._runtime.fields
        if fields.updating and not fields.skip_update:
            trainer.precision_plugin._clip_gradients(
                trainer.lightning_module, fields.optimizer, trainer.gradient_clip_val, trainer.gradient_clip_algorithm
            )

    def on_run_start(self, batch: Any, batch_idx: int) -> None:
        self._turns = range(1)
        if not self.restarting:
            self._runtime.optimization.stepped.clear()

    def on_run_end(self) -> Any:
        outputs, self._outputs = self._outputs, []
        return outputs[0] if outputs else {}

    def _step(self) -> None:
        trainer, fields, steps = self._host, self._runtime.fields, self._counters.step
        module, hook = trainer.lightning_module, trainer.lightning_module._current_fx_name
        if not self._runtime.resuming:
            steps.increment_ready()
        try:
            if self._steps_directly:
                fields.optimizer.step(closure=self._closure)
            else:
                optimizer = trainer.strategy._lightning_optimizers[0]
                self._package.call._call_lightning_module_hook(
                    trainer, "optimizer_step", trainer.current_epoch, fields.batch_idx, optimizer, self._closure
                )
        except Veto:
            module._current_fx_name = hook
            steps.total.ready, steps.current.ready = steps.total.completed, steps.current.completed
            return
        if not self._closure_ran:
            raise self._package.exceptions.MisconfigurationException(_NOT_CALLED)
        steps.increment_completed()

    def _compute_gradients(self) -> None:
        if self._runtime.fields.updating:
            self._forward_and_backward()
            return
        blocked = self._package.loop_utilities._block_parallel_sync_behavior(self._host.strategy)
        with blocked, torch.enable_grad():
            self._forward_and_backward()

    def _forward_and_backward(self) -> None:
        runtime = self._runtime
        fields, backward = runtime.fields, runtime.bus.machines["backward"]
        if backward.work_was_done:
            backward.resume()
            return
        self._output, fields.skip_update = None, False
        if runtime.optimization.closing_window:
            return
        if runtime.parts is not None:
            with logging_in_parts(self._host, runtime.parts):
                self._compute_in_parts(runtime.parts)
            return
        attached, self._output = self._forward()
        fields.loss = loss = None if attached is None else self._output["loss"]
        fields.outputs = None
        if self.holder._skip_backward:
            return
        if opens_window := not self._within_window():
            self._open_window()
        if attached is not None:
            fields.loss = attached
            backward.begin(self._backward)
            fields.loss = loss
        if not (opens_window or self._closure_ran):
            backward.commit()  # It has added to the gradients of earlier batches, which no repeat could undo.
        if attached is not None:
            backward.finish()

    def _within_window(self) -> bool:
        runtime = self._runtime
        # If the window's first batch was skipped, the gradients are still those of the last update.
        skipped = runtime.skips and not runtime.optimization.accumulating
        return not skipped and bool(runtime.fields.batch_idx % self._host.accumulate_grad_batches)

    def _open_window(self) -> None:
        machine = self._runtime.bus.machines["zero_grad"]
        self._counters.zero_grad.increment_ready()
        machine.begin(self._zero_grad)
        machine.finish()

    def _forward(self) -> tuple[Tensor | None, Any]:
        runtime, trainer = self._runtime, self._host
        fields, forward, args = (
            runtime.fields,
            runtime.bus.machines["forward"],
            runtime.fit_loop.epoch_loop.step_arguments,
        )
        if runtime.parts is not None:
            args = (fields.batch, *args[1:])
        fields.outputs = forward.begin(self._training_step, *args)
        forward.finish()
        trainer.strategy.post_training_step()
        output, window = fields.outputs, trainer.accumulate_grad_batches
        if type(output) is Tensor and window == 1:
            return output, {"loss": output.detach()}
        if output is None and self._several_ranks and self._package.version >= (2, 2):
            raise RuntimeError(_NO_LOSS_ON_A_RANK)
        result = self.holder.output_result_cls.from_training_step_output(output, window)
        if result.closure_loss is None:
            self._package.module("loops.optimization.automatic").Closure.warning_cache.warn(_NO_LOSS)
            return None, None
        if "loss_weight" in result.extra:
            self._package.module("loops.optimization.automatic").Closure.warning_cache.warn(_NO_WEIGHTS)
        return result.closure_loss, result.asdict()

    def _zero_grad(self) -> None:
        fields, counter = self._runtime.fields, self._counters.zero_grad
        counter.increment_started()
        if self._clears_directly:
            clear_gradients(fields.optimizer)
            counter.increment_completed()
        else:
            self.holder._optimizer_zero_grad(fields.batch_idx, fields.optimizer)

    def _backward(self) -> None:
        fields = self._runtime.fields
        if self._goes_back_directly:
            fields.loss.backward()
        else:
            self._package.call._call_strategy_hook(self._host, "backward", fields.loss, fields.optimizer)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_training_step": None}
