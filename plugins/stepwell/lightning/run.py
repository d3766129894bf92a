"""One call of the trainer as a run of the runtime: our phases, laid over Lightning's set-up and teardown."""

from __future__ import annotations

import signal
from collections.abc import Callable
from typing import Any

from stepwell.checkpoints import Checkpoints, Point
from stepwell.lightning import fast_log
from stepwell.lightning.outputs import LightningOutputs
from stepwell.lightning.runtime import LightningRuntime
from stepwell.recovery import Signals
from stepwell_runtime.api import Event, Run, RunningStage, RunOptions, Suspension, TrainerFn, TrainerStatus


class LightningRun(Run):
    """`work` is Lightning's whole run, which calls back at the end of its set-up and for each of its loops."""

    _runtime: LightningRuntime

    def __init__(self, runtime: LightningRuntime, module: Any, point: Point | None, work: Callable[[], Any]) -> None:
        trainer = runtime.trainer
        fn = TrainerFn(getattr(trainer.state.fn, "value", "fit"))
        if runtime.module not in (None, module):
            runtime.require_plugin(Checkpoints).resume_from = None  # A suspended fit means nothing to another module.
        runtime.prepare(fn, module)
        super().__init__(runtime, RunOptions(fn, module, {}, trainer.datamodule, ckpt_path=point))
        self._trainer, self._lightnings_work = trainer, work
        self._awaited: Any = None
        self._torn_down = False
        self._failure: BaseException | None = None
        #: For `fast_log`: the calls that Lightning has accepted.
        self.logged: dict[Any, Any] = {}
        self.log_signal = runtime.bus.signal("log")

    def __call__(self) -> Any:
        trainer = self._trainer
        result = super().__call__()
        if self._failure is not None:  # Such as a KeyboardInterrupt, which is for Lightning to deal with.
            raise self._failure
        if self._runtime.state.status is TrainerStatus.SUSPENDED:
            trainer._teardown()
            trainer.state.status, trainer.state.stage = type(trainer.state.status).INTERRUPTED, None
        return result

    def _phases(self, options: RunOptions) -> Any:
        self._runtime.data.begin_run({})
        try:
            self._machines["setup"].begin(_nothing)
            with fast_log.serving(self._runtime), self._runtime.require_plugin(LightningOutputs).serving():
                return self._lightnings_work()
        except BaseException as exception:
            self._machines["setup"].leave(exception)
            self._failure = None if isinstance(exception, Suspension) else exception
            raise
        finally:
            # It would otherwise put our handlers back, after we have put back the host's.
            self._trainer._signal_connector.teardown()

    def finish_setup(self) -> None:
        if self._machines["setup"].is_open:
            self._machines["setup"].finish()

    def run_stage(self, lightnings: Callable[[], Any]) -> Any:
        """Lightning has placed the module and made the optimizers by now, so those phases are only announced."""
        runtime, machines, trainer = self._runtime, self._machines, self._trainer
        self.finish_setup()
        runtime.model = trainer.model
        machines["place"].run(_nothing)
        runtime.generators.use_device(trainer.strategy.root_device)
        if self._fn is TrainerFn.FITTING:
            machines["configure_optimizers"].run(_nothing)
        machines["load_data"].run(_nothing)
        stop_asked = trainer.should_stop
        self._restore(None)
        trainer.should_stop = trainer.should_stop or stop_asked
        self._awaited = runtime.root_loop.holder  # type: ignore[attr-defined]
        result = lightnings()
        if runtime.suspension is not None and runtime.may_leave(suspending=True):
            self._raise_late_suspension()
        self._tear_down(None)
        return result

    def check_sanity(self, lightnings: Callable[[], None]) -> None:
        runtime, trainer = self._runtime, self._trainer
        if runtime.fit_loop.restarting or not (trainer.enable_validation and trainer.num_sanity_val_steps):
            return
        root, self._awaited = self._awaited, trainer.fit_loop.epoch_loop.val_loop
        with runtime.bus.resume_state.aside(runtime.root_loop), runtime.state.during(RunningStage.SANITY_CHECKING):
            self._machines["sanity_check"].run(lightnings)
        self._awaited = root

    def run_through(self, holder: Any) -> None:
        """Enters a loop by its holder's `run`, which somebody may have wrapped."""
        self._awaited = holder
        try:
            holder.run()
        finally:
            self._awaited = None

    def awaits(self, holder: Any) -> bool:
        return holder is self._awaited

    def run_loop(self, holder: Any) -> Any:
        loop, self._awaited = self._runtime.loop_for(holder), None
        return self._run_loops() if loop is self._runtime.root_loop else loop.run()

    def _tear_down(self, exception: BaseException | None) -> None:
        """Before Lightning's own, which moves the module and drops the loaders."""
        runtime = self._runtime
        if self._torn_down:
            return
        self._torn_down = True
        runtime.keep_position()
        checkpoints, point = runtime.require_plugin(Checkpoints), None
        if runtime.state.status is TrainerStatus.SUSPENDED and self._fn is TrainerFn.FITTING:
            point = Point(runtime, checkpoints.dump(), copy=False)
        self._machines["teardown"].run_regardless(runtime.data.close, _nothing, exception)
        checkpoints.resume_from = point or checkpoints.resume_from


class LightningSignals(Signals):
    """Leaves Slurm's signal to Lightning, which then saves a file of its own kind before it requeues the job."""

    def _install(self, event: Event) -> None:
        super()._install(event)
        for number in self._hosts.keys() - {signal.SIGINT, signal.SIGTERM}:
            signal.signal(number, self._hosts.pop(number))


def _nothing() -> None:
    pass
