"""What our trainer overrides of Lightning's, whichever package that comes from."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from stepwell.checkpoints import Checkpoints, Point
from stepwell.control import Control
from stepwell.healing import Incidents
from stepwell.healing.nan_warning import NanWarning
from stepwell.history.plugin import History
from stepwell.inspector import Inspector
from stepwell.interop.kinds import lightning_bases
from stepwell.lightning import holders
from stepwell.lightning.hooks import LightningHooks
from stepwell.lightning.outputs import LightningOutputs
from stepwell.lightning.package import Package, package_named
from stepwell.lightning.ranks import Agreement
from stepwell.lightning.run import LightningRun, LightningSignals
from stepwell.lightning.runtime import LightningRuntime
from stepwell.lightning.state.plugin import LightningState
from stepwell.recovery import Recovery
from stepwell.recovery.signals import TRAINERS_GRACE_PERIOD
from stepwell.trainer import extensions
from stepwell.watchdog import Watchdog
from stepwell_runtime.api import Bus

if TYPE_CHECKING:
    from stepwell.trainer.overloads import On

#: These take over the steps, or the devices' own loops, in ways that the runtime can neither follow nor save.
_REFUSED = {
    "DeepSpeedStrategy": "DeepSpeed",
    "XLAStrategy": "XLA",
    "SingleDeviceXLAStrategy": "XLA",
    "SingleTPUStrategy": "XLA",
    "XLAAccelerator": "XLA",
    "TPUAccelerator": "XLA",
}


def constructor_for(theirs: Any) -> Any:
    """An `__init__` with the signature of Lightning's, which `LightningCLI` and libraries read."""

    @functools.wraps(theirs.__init__)
    def __init__(self: Preset, *args: Any, **kwargs: Any) -> None:
        super(Preset, self).__init__(*args, **kwargs)
        self._add_runtime()

    return __init__


class Preset:
    """Goes in front of Lightning's `Trainer`."""

    _package_name: str
    #: The runtime that drives the batches. Handlers get it as `event.trainer`.
    runtime: LightningRuntime
    #: The run that Lightning's present call belongs to. `None` in a call that isn't the runtime's, as a tuner's.
    _stepwell_run: LightningRun | None = None

    @property
    def _package(self) -> Package:
        return package_named(self._package_name)

    def _add_runtime(self: Any) -> None:
        holders.take_over(self)
        self.runtime = runtime = LightningRuntime(self)
        watchers: list[Any] = (
            []
            if self.barebones
            else [Inspector(), Watchdog(), NanWarning("start the script with `stepwell run --heal`")]
        )
        for plugin in (
            Control(),
            # Apart from the files in the trainer's own folder, which are Lightning's to find.
            Checkpoints(f"{self.default_root_dir}/.stepwell"),
            Recovery(),
            LightningSignals(TRAINERS_GRACE_PERIOD),
            Agreement(),
            LightningState(),
            LightningHooks(),
            LightningOutputs(),
            History(),
            *watchers,
        ):
            runtime.add_plugin(plugin)  # type: ignore[arg-type]
        extensions.apply(runtime)

    # Stepwell's side.

    @property
    def bus(self) -> Bus:
        return self.runtime.bus

    if TYPE_CHECKING:
        on: On[LightningRuntime]
    else:

        def on(self, pattern: str, handler: Callable[[Any], Any] | None = None, **options: Any) -> Any:
            """Calls `handler(event)` at each signal that matches `pattern`, as `stepwell.Trainer.on` does."""
            return self.runtime.on(pattern, handler, **options)

    def suspend(self, raising: BaseException | None = None) -> None:
        """Leaves the run after the present batch. The next `fit` of this module goes on exactly from there."""
        self.runtime.suspend(raising)

    def capture(self) -> Any:
        """The whole state of training, in host memory, as a point for `rewind`."""
        return self.runtime.capture()

    def rewind(self, point: Any = None) -> None:
        """Goes back to `point` at the next batch boundary, or without one undoes the batch that is failing."""
        self.runtime.rewind(point)

    def skip_batch(self, epoch: int, index: int) -> None:
        """Has training fetch that batch as usual and then pass over it."""
        self.runtime.skip_batch(epoch, index)

    @property
    def skipped_batches(self) -> list[tuple[int, int]]:
        return self.runtime.skipped_batches

    @property
    def incidents(self) -> list[dict[str, Any]]:
        """What the healing plugins have met, and what they did about it."""
        found = self.runtime.find_plugin(Incidents)
        return [] if found is None else [dict(each) for each in found.records]

    # Lightning's side.

    def _run(self: Any, model: Any, ckpt_path: Any = None, **options: Any) -> Any:
        for part in (self.strategy, self.accelerator):
            for kind in lightning_bases(type(part)).keys() & _REFUSED.keys():
                raise self._package.exceptions.MisconfigurationException(
                    f"{type(part).__name__} can't run on Stepwell, which doesn't support {_REFUSED[kind]}. "
                    "Choose another strategy, such as 'ddp', or run this script without Stepwell."
                )
        holders.take_over(self)
        point, ckpt_path = (ckpt_path, None) if isinstance(ckpt_path, Point) else (None, ckpt_path)
        lightnings = functools.partial(super()._run, model, ckpt_path=ckpt_path, **options)  # type: ignore[misc]
        # A tuner's call ends in its set-up, and isn't a run that anybody would want to resume.
        aside = self.runtime.running or any(getattr(each, "_early_exit", False) is True for each in self.callbacks)
        outer, self._stepwell_run = self._stepwell_run, None
        try:
            if aside:
                return lightnings()
            self._stepwell_run = LightningRun(self.runtime, model, point, lightnings)
            return self._stepwell_run()
        finally:
            self._stepwell_run = outer

    def _run_stage(self) -> Any:
        run, lightnings = self._stepwell_run, super()._run_stage  # type: ignore[misc]
        return lightnings() if run is None else run.run_stage(lightnings)

    def _run_sanity_check(self) -> None:
        run, lightnings = self._stepwell_run, super()._run_sanity_check  # type: ignore[misc]
        if run is None:
            lightnings()
        else:
            run.check_sanity(lightnings)

    @property
    def _results(self: Any) -> Any:
        """Read several times in each batch. Lightning's way there compares its enums as lower-case text."""
        stage = getattr(self.state.stage, "_name_", None)
        return self.fit_loop.epoch_loop._results if stage == "TRAINING" else super()._results  # type: ignore[misc]

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_stepwell_run": None}
