"""Manual optimization: the module's step does it all, and the runtime follows its backward passes and updates."""

from __future__ import annotations

from functools import partial
from typing import Any

from stepwell.lightning.loops.calls import fixed_children, step_caller
from stepwell_runtime.api import TORN_UPDATE, ManualOptimization

_FOLLOWED = ("backward", "optimizer_step")


@fixed_children
class Manual(ManualOptimization):
    _runtime: Any

    def prepare(self) -> None:
        self._training_step = step_caller(self._runtime.trainer, "training_step")

    def advance(self, batch: Any, batch_idx: int) -> None:
        runtime = self._runtime
        forward = runtime.bus.machines["forward"]
        if forward.work_was_done:
            runtime.fields.outputs, self._done = self._output, True
            forward.resume()
            return
        output = forward.begin(self._step)
        # The step's updates can't be repeated, so its work counts as done before anybody hears of it.
        forward.commit()
        self._output = runtime.fields.outputs = output
        self._done = True
        forward.finish()

    def _step(self) -> Any:
        trainer = self._runtime.trainer
        holder, own = trainer.fit_loop.epoch_loop.manual_optimization, vars(trainer.strategy)
        assigned = {name: own[name] for name in _FOLLOWED if name in own}
        holder.on_run_start()
        own.update({name: partial(getattr(self, f"_{name}"), getattr(trainer.strategy, name)) for name in _FOLLOWED})
        try:
            output = self._training_step(*self._runtime.fit_loop.epoch_loop.step_arguments)
            trainer.strategy.post_training_step()
            holder._output = holder.output_result_cls.from_training_step_output(output).asdict()
        except StopIteration:  # A step that reads `dataloader_iter` to its end.
            pass
        finally:
            for name in _FOLLOWED:
                del own[name]
            own.update(assigned)
        holder._restarting = False
        return holder.on_run_end()

    def _backward(self, lightnings: Any, loss: Any, *args: Any, **kwargs: Any) -> Any:
        fields, machine = self._runtime.fields, self._runtime.bus.machines["backward"]
        fields.loss = loss
        result = machine.begin(lambda: lightnings(fields.loss, *args, **kwargs))
        fields.loss = result
        machine.finish()
        return result

    def _optimizer_step(self, lightnings: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        runtime, machine = self._runtime, self._runtime.bus.machines["optimizer_step"]
        if machine.is_open:  # One optimizer's closure steps another.
            return lightnings(optimizer, *args, **kwargs)
        index = next((at for at, each in enumerate(runtime.optimizers) if each is optimizer), None)
        runtime.fields.optimizer, runtime.fields.optimizer_idx, runtime.fields.updating = optimizer, index, True
        runtime.bus.resume_state.torn = TORN_UPDATE
        result = machine.begin(partial(lightnings, optimizer, *args, **kwargs))
        runtime.optimization.note_own_step()
        machine.finish()
        return result

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_training_step": None}
