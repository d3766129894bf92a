"""Lightning's loops and connectors, with the few methods overridden at which they hand over to the runtime."""

from __future__ import annotations

import signal
from functools import cache
from typing import Any

from stepwell.lightning.hooks import LightningHooks
from stepwell.lightning.runtime import LightningRuntime

#: The methods of Lightning's loops whose work ours do, and which are therefore never called.
_DRIVING = {"run", "advance", "on_advance_end", "_evaluation_step", "_predict_step"}


def take_over(trainer: Any) -> None:
    """Also before each run, since a library may have assigned loops of its own."""
    fit = trainer.fit_loop
    for loop in (fit, fit.epoch_loop, fit.epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop):
        _refuse_own_driving(trainer, loop)
    _refuse_own_driving(trainer, trainer.predict_loop)
    for owner, name, front in (
        (fit.epoch_loop, "val_loop", _Validation),
        (trainer, "fit_loop", _Fit),
        (trainer, "validate_loop", _Holder),
        (trainer, "test_loop", _Holder),
        (trainer, "predict_loop", _Holder),
        (trainer, "_checkpoint_connector", _Loading),
        (trainer, "_signal_connector", _Signals),
    ):
        if not isinstance(old := getattr(owner, name), front):
            new = _blank(front, type(old))
            new.__dict__ = vars(old)  # Shared, so that whoever holds the old object still sees the same.
            setattr(owner, name, new)


def _refuse_own_driving(trainer: Any, loop: Any) -> None:
    own = (trainer._package.name, __name__)
    replaced = [(kind.__name__, set(vars(kind))) for kind in type(loop).__mro__ if not kind.__module__.startswith(own)]
    # A `run` that is assigned to a loop is called, except the epoch's.
    assigned = vars(loop).keys() - (() if loop is trainer.fit_loop.epoch_loop else {"run"})
    for who, names in (*replaced, ("An assignment", assigned)):
        for name in sorted(names & _DRIVING):
            raise trainer._package.exceptions.MisconfigurationException(
                f"{who} overrides the {name} of one of Lightning's loops, and Stepwell drives the batches "
                "itself. Move that code to a hook, or run this script without Stepwell."
            )


@cache
def _joined(front: type, theirs: type) -> type:
    # Lightning's profiler names its entries after the class.
    return type(theirs.__name__, (front, theirs), {"__module__": __name__})


def _blank(front: type, theirs: type) -> Any:
    return object.__new__(_joined(front, theirs))


class _Front:
    trainer: Any

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _blank, type(self).__bases__, *super().__reduce_ex__(2)[2:]


class _Holder(_Front):
    def run(self) -> Any:
        run = self.trainer._stepwell_run
        if run is not None and run.awaits(self):
            return run.run_loop(self)
        # Somebody else's call, such as a tuner's trial, which no handler hears of and no checkpoint holds.
        trial = LightningRuntime(self.trainer)
        trial.add_plugin(LightningHooks())
        return trial.run_alone(self)


class _Reported:
    """An attribute that the feed hears of when it is assigned. Reading it stays an ordinary lookup."""

    def __init__(self, method: str) -> None:
        self._method = method

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __set__(self, holder: _Resumable, value: Any) -> None:
        vars(holder)[self._name] = value
        if value is not None and (feed := holder._feed()) is not None:
            getattr(feed, self._method)()


class _Resumable(_Holder):
    """A loop of `fit`. Lightning opens its loaders in these calls, and the feed has to be there when it does."""

    _STAGE: str
    _combined_loader = _Reported("take_loaders")

    def _feed(self) -> Any:
        return self.trainer.runtime.data.followed.get(self._STAGE)

    def setup_data(self) -> None:
        feed, lightnings = self._feed(), super().setup_data  # type: ignore[misc]
        return lightnings() if feed is None else feed.ask(lightnings)  # type: ignore[no-any-return]


class _Fit(_Resumable):
    _STAGE = "train"
    _data_fetcher = _Reported("take_fetcher")


class _Validation(_Resumable):
    _STAGE = "validation"

    def reset(self) -> None:
        feed, lightnings = self._feed(), super().reset  # type: ignore[misc]
        return lightnings() if feed is None else feed.open(lightnings)  # type: ignore[no-any-return]


class _Loading(_Front):
    def _restore_modules_and_callbacks(self, *args: Any, **kwargs: Any) -> None:
        super()._restore_modules_and_callbacks(*args, **kwargs)  # type: ignore[misc]
        if self.trainer._stepwell_run is not None:
            self.trainer._stepwell_run.finish_setup()


class _Signals(_Front):
    received_sigterm: bool

    def _sigterm_notifier_fn(self, number: int, frame: Any) -> None:
        trainer = self.trainer
        if trainer.world_size == 1:
            super()._sigterm_notifier_fn(number, frame)  # type: ignore[misc]
        # Lightning's would start a collective from inside the handler. The ranks agree after the batch instead.
        self.received_sigterm = True
        trainer.runtime.suspend(trainer._package.exceptions.SIGTERMException(128 + signal.SIGTERM))
