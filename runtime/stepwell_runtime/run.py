"""One run from beginning to end: its phases, in their order, and every way out of them."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

from stepwell_runtime.errors import MisconfigurationException, Rewind, Suspension, note_later_errors
from stepwell_runtime.loops import TrainingBatchLoop, TrainingEpochLoop
from stepwell_runtime.optim import guards
from stepwell_runtime.signatures import overridden, positional_names
from stepwell_runtime.state import RunOptions, TrainerFn, TrainerStatus

if TYPE_CHECKING:
    from stepwell_runtime.runtime import Runtime

#: The stage whose loaders and step each call needs.
STAGES = {
    TrainerFn.FITTING: "train",
    TrainerFn.VALIDATING: "validation",
    TrainerFn.TESTING: "test",
    TrainerFn.PREDICTING: "predict",
}


class Run:
    """One call of `fit`, `validate`, `test` or `predict`."""

    def __init__(self, runtime: Runtime, options: RunOptions) -> None:
        self._runtime = runtime
        self._fn = options.fn
        self._stage = STAGES[options.fn]
        self._machines = runtime.bus.machines
        self._machine = runtime.bus.machines["run"]
        self._fields = self._machine.fields
        self._fields.options, self._fields.result, self._fields.reraise = options, None, True

    def __call__(self) -> Any:
        runtime = self._runtime
        try:
            result = self._run()
        except BaseException as exception:
            note_later_errors(exception, runtime.bus.background.finish())
            raise
        else:
            errors = runtime.bus.background.finish()
        finally:
            runtime.end_run()
        if errors:
            note_later_errors(errors[0], errors[1:])
            raise errors[0]
        return result

    def _run(self) -> Any:
        runtime, machine, fields = self._runtime, self._machine, self._fields
        runtime.state.status, runtime.state.fn = TrainerStatus.RUNNING, self._fn
        try:
            fields.result = machine.begin(self._work)
            machine.finish(self._mark_finished)
            self._raise_late_suspension()
            return fields.result
        except Suspension as suspension:
            if suspension.exception is not None:
                raise suspension.exception from None
            return None
        except BaseException:
            runtime.state.status = TrainerStatus.INTERRUPTED
            if fields.reraise:
                raise
            return None

    def _raise_late_suspension(self) -> None:
        """After the last batch there is nothing left to suspend, but a Ctrl-C must still end the script."""
        suspension = self._runtime.suspension
        if suspension is not None and suspension.exception is not None:
            raise suspension

    def _mark_finished(self) -> None:
        self._runtime.state.status = TrainerStatus.FINISHED

    def _work(self) -> Any:
        try:
            result = self._phases(self._fields.options)
        except BaseException as exception:
            suspended = isinstance(exception, Suspension) and exception.exception is None
            self._runtime.state.status = TrainerStatus.SUSPENDED if suspended else TrainerStatus.INTERRUPTED
            self._tear_down(exception)
            raise
        self._tear_down(None)
        return result

    def _phases(self, options: RunOptions) -> Any:
        runtime, machines = self._runtime, self._machines
        if options.ckpt_path is not None:
            raise MisconfigurationException(
                f"ckpt_path={options.ckpt_path!r} was given, but no plugin here loads checkpoints. Use a Trainer."
            )
        runtime.use(runtime.module if options.module is None else options.module, options.datamodule)
        runtime.data.begin_run(options.loaders)
        machines["setup"].begin(self._set_up_data)
        machines["setup"].finish(self._set_up_module)
        runtime.attach_loops()
        self._check_module()
        machines["place"].run(_nothing)
        runtime.generators.use_device(runtime.module.device)
        if self._fn is TrainerFn.FITTING:
            machines["configure_optimizers"].run(runtime.optimization.configure)
            guards.subscribe(runtime)
        machines["load_data"].run(self._load_data)
        stop_asked = runtime.should_stop
        self._restore(None)
        # A request from this run's setup, as from a timer that had run out, isn't the saved position's to take back.
        runtime.should_stop = runtime.should_stop or stop_asked
        runtime.predict_loop.return_predictions = options.return_predictions is not False
        result = self._run_loops()
        if runtime.suspension is not None and runtime.may_leave(suspending=True):
            self._raise_late_suspension()
        if self._fn in (TrainerFn.VALIDATING, TrainerFn.TESTING) and result is None:
            return [{} for size in runtime.data.sizes(self._stage)] if any(runtime.data.sizes(self._stage)) else []
        return result

    def _restore(self, point: Any) -> None:
        """The one way back. A resume, a rewind and a second `fit` all come through here."""
        machine = self._machines["restore"]
        machine.fields.point = point
        machine.run(self._runtime.take_up_position if self._fn is TrainerFn.FITTING else _nothing)
        machine.fields.point = None

    def _run_loops(self) -> Any:
        runtime, resume = self._runtime, self._runtime.bus.resume_state
        while True:
            try:
                result = runtime.root_loop.run()
                resume.arrive()
                if resume.rewind is None:
                    return result
            except BaseException as exception:
                if not (isinstance(exception, Rewind) or resume.is_undoing(exception)):
                    raise
            self._go_back()  # Outside the `except`, whose traceback may be what fills the device.

    def _go_back(self) -> None:
        runtime, resume = self._runtime, self._runtime.bus.resume_state
        assert resume.rewind is not None
        rewind = Rewind(runtime.bus.send("going_back", point=resume.rewind.point).point)
        resume.reset()
        resume.rewinding = rewind
        for machine in self._machines.values():
            if machine.resumable:
                machine.release()
        runtime.data.rewind()
        self._restore(rewind.point)

    def _set_up_data(self) -> None:
        self._machines["prepare_data"].run(self._prepare_data)
        self._call_with_stage(self._runtime.datamodule, "setup")

    def _prepare_data(self) -> None:
        for owner in (self._runtime.datamodule, self._runtime.module):
            if overridden(owner, "prepare_data"):
                owner.prepare_data()

    def _set_up_module(self) -> None:
        module = self._runtime.module
        self._call_with_stage(module, "setup")
        if overridden(module, "configure_model"):
            module.configure_model()
        module.trainer = self._runtime  # Again, for the submodules that were just made.

    def _check_module(self) -> None:
        runtime, fitting = self._runtime, self._fn is TrainerFn.FITTING
        module, needed = runtime.module, [f"{self._stage}_step"]
        if fitting:
            # A user's own loop may do without the step, and without a loader.
            needed = ["training_step"] * runtime.has_loop(TrainingBatchLoop) + ["configure_optimizers"]
        for name in needed:
            if not overridden(module, name):
                raise MisconfigurationException(
                    f"{self._fn} needs {name}, and {type(module).__name__} has none. Add the method {name}."
                )
        if runtime.data.provider(self._stage) is None and (not fitting or runtime.has_loop(TrainingEpochLoop)):
            method = f"{self._stage.replace('validation', 'val')}_dataloader"
            raise MisconfigurationException(
                f"{self._fn} has no data. Pass a loader or a data module to it, or add the method {method}."
            )
        if fitting and not module.automatic_optimization and runtime.accumulate_grad_batches not in (1, {0: 1}):
            raise MisconfigurationException(
                f"accumulate_grad_batches={runtime.accumulate_grad_batches} has no effect under manual optimization. "
                "Leave it out, and step the optimizers every few batches in training_step."
            )

    def _load_data(self) -> None:
        runtime = self._runtime
        runtime.data.load(self._stage)
        if self._fn is TrainerFn.FITTING:
            runtime.data.load("validation")
            for _, loop in runtime.fit_loop.walk():
                getattr(loop, "validation_interval", _nothing)()
        stage = "validation" if self._fn is TrainerFn.FITTING else self._stage
        if runtime.data.sizes(stage):
            runtime.step_for(stage)  # Refuses a step that can't be called, before anything is trained.

    def _tear_down(self, exception: BaseException | None) -> None:
        runtime = self._runtime
        runtime.keep_position()
        self._machines["teardown"].run_regardless(
            self._tear_down_data, partial(self._call_with_stage, runtime.module, "teardown"), exception
        )

    def _tear_down_data(self) -> None:
        try:
            self._runtime.data.close()
        finally:
            self._call_with_stage(self._runtime.datamodule, "teardown")

    def _call_with_stage(self, owner: Any, name: str) -> None:
        if overridden(owner, name):
            method = getattr(owner, name)
            names, takes_more = positional_names(method)
            method(*[self._fn][: len(names) + takes_more])


def _nothing() -> None:
    pass
