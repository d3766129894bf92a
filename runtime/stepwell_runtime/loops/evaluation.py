"""Validation and testing: the loaders one after another, in evaluation mode and without gradients."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from stepwell_runtime.fsm.progress import ShortProgress
from stepwell_runtime.loops.loader import LoaderLoop
from stepwell_runtime.loops.loop import Loop
from stepwell_runtime.modes import modes_kept
from stepwell_runtime.resume.generators import GeneratorStates
from stepwell_runtime.signatures import overridden
from stepwell_runtime.state import RunningStage, TrainerFn

_RUNNING_STAGE = {
    "validation": RunningStage.VALIDATING,
    "test": RunningStage.TESTING,
    "predict": RunningStage.PREDICTING,
}


class EvaluationEpochLoop(LoaderLoop):
    """The batches of one loader. It belongs to the stage of the loop that holds it."""

    stage = "validation"

    def __init__(self) -> None:
        super().__init__()
        self._step: Callable[[Any, int, int], Any] | None = None

    @property
    def name(self) -> str:  # type: ignore[override]
        return f"{self.stage}_loader"

    @property
    def done(self) -> bool:
        return self.ended

    def on_run_start(self) -> None:
        super().on_run_start()
        runtime = self._runtime
        self._step = runtime.step_for(self.stage)
        if runtime.sanity_checking:
            self._size = min(self._size, runtime.num_sanity_val_steps)

    def _work_on(self, batch: Any, batch_idx: int) -> Any:
        assert self._step is not None
        fields, forward = self._runtime.fields, self._runtime.bus.machines["forward"]
        fields.optimizer = fields.optimizer_idx = None
        fields.updating = False
        fields.outputs = forward.begin(self._call_step, self._step, batch, batch_idx)
        forward.finish()
        return fields.outputs

    def _call_step(self, step: Callable[[Any, int, int], Any], batch: Any, batch_idx: int) -> Any:
        if (parts := self._runtime.parts) is None:
            return step(batch, batch_idx, self.dataloader_idx)
        fields = self._runtime.fields
        return parts.join(parts.run(fields, lambda _: step(fields.batch, batch_idx, self.dataloader_idx)))

    def on_run_end(self) -> Any:
        self.feed.end_pass()
        if self.feed.length is None and self.batch_progress.is_last_batch and not self.batch_progress.current.completed:
            warnings.warn(
                f"The {self.stage} loader {self.dataloader_idx} is empty. If it's a generator, which can be read only "
                "once, give an iterable that starts again each time.",
                stacklevel=1,
            )

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_step": None}


class EvaluationLoop(Loop):
    """One `advance` is one loader. A validation leaves the random generators as it found them."""

    #: "validation", "test" or "predict". A runtime sets it on the loop that it's given for a stage.
    stage = "validation"
    _SAVED = ("_outer_generators",)

    def __init__(self) -> None:
        super().__init__()
        self.dataloader_progress = ShortProgress()
        self.epoch_loop = EvaluationEpochLoop()
        self._outer_generators: GeneratorStates | None = None
        self._modes: ExitStack | None = None

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.stage

    def _before_attaching(self) -> None:
        self.epoch_loop.stage = self.stage

    @property
    def done(self) -> bool:
        return self.dataloader_progress.current.completed >= len(self._runtime.data.sizes(self.stage))

    @property
    def skip(self) -> bool:
        return not any(feed.size for feed in self._runtime.data.load(self.stage))

    def run(self, *args: Any, **kwargs: Any) -> Any:
        interrupted, runtime = self.machine.interrupted_pass, self._runtime
        if interrupted is None:
            if self.skip:
                return super().run(*args, **kwargs)
            # Counters alone don't hold the partial results, so only a position lets a pass go on.
            for _, loop in self.walk():
                loop.restarting = False
        stage = RunningStage.SANITY_CHECKING if runtime.sanity_checking else _RUNNING_STAGE[self.stage]
        try:
            with runtime.state.during(stage), ExitStack() as self._modes:
                if interrupted is None or interrupted.reached != "completed":
                    self._modes.enter_context(self._evaluating())
                return super().run(*args, **kwargs)
        finally:
            self._modes = None

    def reset(self) -> None:
        self.epoch_loop.machine.count_in(self.dataloader_progress, self.restarting)
        if not self.restarting:
            self.dataloader_progress.restart()
            if self.stage == "validation":
                generators = self._runtime.generators
                self._outer_generators = generators.read_except(generators.found())

    def advance(self) -> None:
        self.epoch_loop.dataloader_idx = self.epoch_loop.machine.index
        self.epoch_loop.run()

    def _conclude(self) -> None:
        if self._modes is not None:
            self._modes.close()
        if self._outer_generators is not None:
            self._runtime.generators.write(self._outer_generators)
            self._outer_generators = None

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        runtime = self._runtime
        module, model = runtime.module, runtime.model
        # Tensors made in inference mode can't take part in training afterwards.
        inference = runtime.inference_mode and runtime.state.fn is not TrainerFn.FITTING
        with modes_kept(model, module):
            if overridden(module, f"on_{self.stage}_model_eval"):
                getattr(module, f"on_{self.stage}_model_eval")()
            else:
                model.eval()
            with torch.inference_mode() if inference else torch.no_grad():
                yield
            if overridden(module, f"on_{self.stage}_model_train"):
                getattr(module, f"on_{self.stage}_model_train")()
