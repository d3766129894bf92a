"""The runtime: a bus, four loops, and the plugins that were attached to them."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, Protocol, TypeVar, cast

from stepwell_runtime.bus.bus import Bus
from stepwell_runtime.bus.events import Event, Fields
from stepwell_runtime.clock import Clock
from stepwell_runtime.data.run_data import RunData
from stepwell_runtime.datamodule import DataModule
from stepwell_runtime.errors import MisconfigurationException, Suspension, nearest
from stepwell_runtime.fsm import specs
from stepwell_runtime.fsm.machine import Machine
from stepwell_runtime.going_back import GoingBack
from stepwell_runtime.loops import EvaluationLoop, FitLoop, Loop, PredictionLoop
from stepwell_runtime.module import Module
from stepwell_runtime.optim.optimization import Optimization
from stepwell_runtime.ranks import Ranks
from stepwell_runtime.resume.generators import Generators
from stepwell_runtime.resume.state import Position
from stepwell_runtime.run import Run
from stepwell_runtime.signatures import step_caller
from stepwell_runtime.state import RunOptions, TrainerFn, TrainerState
from stepwell_runtime.visibility import internal

if TYPE_CHECKING:
    from stepwell_runtime.bus.overloads import OnMethod

_Handler = TypeVar("_Handler", bound=Callable[..., Any])
_Plugin = TypeVar("_Plugin")

#: The attribute that holds each call's loop.
LOOPS = {
    TrainerFn.FITTING: "fit_loop",
    TrainerFn.VALIDATING: "validate_loop",
    TrainerFn.TESTING: "test_loop",
    TrainerFn.PREDICTING: "predict_loop",
}


def _overloaded(on: Any) -> OnMethod:
    """Has type checkers see the overloads in place of the method's own signature."""
    return cast("OnMethod", on)


class Plugin(Protocol):
    """Anything with `attach`. If it also has `state_dict` and `load_state_dict`, its state goes into checkpoints."""

    def attach(self, runtime: Runtime) -> None:
        """Subscribes to the runtime's signals."""


class _RootLoop:
    """One of a runtime's four loops. Assigning one attaches it."""

    def __init__(self, stage: str | None = None) -> None:
        self._stage = stage

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, runtime: Runtime | None, owner: type) -> Any:
        return self if runtime is None else runtime.__dict__[self._name]

    def __set__(self, runtime: Runtime, loop: Loop) -> None:
        if not isinstance(loop, Loop):
            raise MisconfigurationException(f"{self._name} can't be {loop!r}. Assign an instance of Loop.")
        if self._stage is not None and isinstance(loop, EvaluationLoop):
            loop.stage = self._stage
        loop.trainer = runtime
        runtime.__dict__[self._name] = loop


class Runtime(GoingBack):
    """Trains and evaluates a module. Without plugins it prints nothing and writes nothing."""

    fit_loop = _RootLoop()
    validate_loop = _RootLoop("validation")
    test_loop = _RootLoop("test")
    predict_loop = _RootLoop("predict")

    def __init__(
        self,
        *,
        plugins: Iterable[Plugin] | Plugin | None = None,
        max_epochs: int | None = None,
        min_epochs: int | None = None,
        max_steps: int | None = None,
        min_steps: int | None = None,
        **settings: Any,
    ) -> None:
        super().__init__(**settings)
        self.state = TrainerState()
        #: The user's module, and what a strategy has wrapped it in for the length of a run.
        self.module: Any = None
        self.model: Any = None
        self.datamodule: Any = None
        self.current_epoch = 0
        self.global_step = 0
        #: Set it to end training after the present batch, once `min_epochs` and `min_steps` are reached.
        self.should_stop = False
        self.suspension: Suspension | None = None
        self.ranks = Ranks()
        self.bus = Bus(self)
        #: The batch in hand, and all else that the events about it carry.
        self.fields = Fields()
        specs.declare(self.bus, self.fields)
        self.generators = Generators()
        self.clock = Clock(self)
        self.data = RunData(self)
        self.optimization = Optimization(self)
        self._last_fn = TrainerFn.FITTING
        #: Where each kind of run ended, and the position that the next `fit` is to go on from.
        self._kept: dict[TrainerFn, Position] = {}
        self._next_position: Position | None = None

        self.fit_loop = FitLoop(min_epochs, 1000 if max_epochs is None and max_steps is None else max_epochs)
        self.fit_loop.min_steps, self.fit_loop.max_steps = min_steps, max_steps
        if self.fast_dev_run:
            self.fit_loop.max_epochs, self.fit_loop.max_steps = 1, int(self.fast_dev_run)
        self.validate_loop = EvaluationLoop()
        self.test_loop = EvaluationLoop()
        self.predict_loop = PredictionLoop()

        self.plugins: list[Any] = []
        for plugin in plugins if isinstance(plugins, Iterable) else [] if plugins is None else [plugins]:
            self.add_plugin(plugin)

    # Running.

    def fit(
        self,
        model: Module,
        train_dataloaders: Any = None,
        val_dataloaders: Any = None,
        datamodule: DataModule | None = None,
        ckpt_path: Any = None,
        **options: Any,
    ) -> None:
        """Trains `model`. The loaders come from the call, the data module or the module, in that order."""
        if model is None:
            raise MisconfigurationException("fit was given None as its model. Pass the module to train.")
        loaders = {"train": train_dataloaders, "validation": val_dataloaders}
        self._run(TrainerFn.FITTING, model, loaders, datamodule, ckpt_path=ckpt_path, **options)

    def validate(
        self,
        model: Module | None = None,
        dataloaders: Any = None,
        ckpt_path: Any = None,
        verbose: bool = True,
        datamodule: DataModule | None = None,
        **options: Any,
    ) -> Any:
        """Runs the validation loaders once, and returns a dict of metrics for each."""
        options.update(ckpt_path=ckpt_path, verbose=verbose)
        return self._run(TrainerFn.VALIDATING, model, {"validation": dataloaders}, datamodule, **options)

    def test(
        self,
        model: Module | None = None,
        dataloaders: Any = None,
        ckpt_path: Any = None,
        verbose: bool = True,
        datamodule: DataModule | None = None,
        **options: Any,
    ) -> Any:
        """Runs the test loaders once, and returns a dict of metrics for each."""
        options.update(ckpt_path=ckpt_path, verbose=verbose)
        return self._run(TrainerFn.TESTING, model, {"test": dataloaders}, datamodule, **options)

    def predict(
        self,
        model: Module | None = None,
        dataloaders: Any = None,
        datamodule: DataModule | None = None,
        return_predictions: bool | None = None,
        ckpt_path: Any = None,
        **options: Any,
    ) -> Any:
        """Returns the outputs of `predict_step` in a list, or with several loaders in a list for each."""
        options.update(ckpt_path=ckpt_path, return_predictions=return_predictions)
        return self._run(TrainerFn.PREDICTING, model, {"predict": dataloaders}, datamodule, **options)

    def suspend(self, raising: BaseException | None = None) -> None:
        """Leaves the run after the present batch, so that it can be resumed. Safe in any thread or signal handler.

        The call that began the run returns `None`, or raises `raising`.
        """
        if self.running and (self.suspension is None or self.suspension.exception is None):
            self.suspension = Suspension(raising)

    def honour_suspension(self) -> None:
        """For loops: leaves now if `suspend` or `rewind` was called, unless a batch is open."""
        if any(machine.kind == "batch" for machine in self.bus.open_machines):
            return
        rewind = self.bus.resume_state.rewind
        if rewind is not None and self.bus.send("leaving", suspending=True, rewinding=True, granted=True).granted:
            raise rewind
        if self.suspension is not None and self.may_leave(suspending=True):
            raise self.suspension

    def may_leave(self, suspending: bool) -> bool:
        """For loops: whether to act on a request to stop or suspend now. Subscribers to "leaving" can put it off."""
        return bool(self.bus.send("leaving", suspending=suspending, rewinding=False, granted=True).granted)

    def _run(self, fn: TrainerFn, module: Any, loaders: dict[str, Any], datamodule: Any, **options: Any) -> Any:
        if self.running:
            raise MisconfigurationException(f"{fn} was called during {self.state.fn}. Use a second trainer for it.")
        if module is None and self.module is None:
            raise MisconfigurationException(f"{fn} has no module, and this trainer has run none. Pass one to it.")
        if module is not None and not isinstance(module, Module):
            raise MisconfigurationException(
                f"{fn} was given a {type(module).__name__}. Give a stepwell.Module. For a plain nn.Module, "
                "stepwell.wrap(model, step, optimizer) makes one."
            )
        first = next(iter(loaders))
        if isinstance(loaders[first], DataModule):
            datamodule, loaders[first] = loaders[first], None
        given = {stage: loader for stage, loader in loaders.items() if loader is not None}
        if given and datamodule is not None:
            raise MisconfigurationException(f"{fn} was given both loaders and a data module. Pass one or the other.")
        if datamodule is None and not given and module in (None, self.module):
            datamodule = self.datamodule
        for name in options.keys() - RunOptions.__dataclass_fields__.keys():
            known = ["weights_only", "datamodule", "ckpt_path", "dataloaders", "train_dataloaders", "val_dataloaders"]
            raise TypeError(f"{fn} has no parameter {name!r}.{nearest(name, known)}")
        run = Run(self, RunOptions(fn, module, given, datamodule, **options))
        if fn is TrainerFn.FITTING and self._next_position and self.module not in (None, module):
            # A position inside a batch means nothing to another module, so that one goes by the counters.
            self._next_position, self.fit_loop.restarting = None, True
        self.use(self.module if module is None else module, datamodule)
        self._last_fn, self.should_stop = fn, False
        self._kept.pop(fn, None)
        self.bus.resume_state.reset()
        self.attach_loops()
        return run()

    # For `Run`.

    @internal
    def use(self, module: Any, datamodule: Any) -> None:
        self.module = self.model = module
        self.datamodule = datamodule
        for owner in (module, datamodule):
            if owner is not None:
                owner.trainer = self

    @internal
    def attach_loops(self) -> None:
        for name in LOOPS.values():
            getattr(self, name).trainer = self

    @internal
    def step_for(self, stage: str) -> Callable[[Any, int, int], Any]:
        """The module's step for an evaluation stage, as a function of `(batch, batch_idx, dataloader_idx)`."""
        return step_caller(self.module, f"{stage}_step", "dataloader_idx", len(self.data.feeds[stage]) > 1)

    @property
    @internal
    def next_position(self) -> Position | None:
        """Where the next `fit` goes on from, unless it loads a checkpoint."""
        return self._next_position

    @internal
    def take_up_position(self) -> None:
        """Goes on from a position that was sought between runs, or that an interrupted `fit` left."""
        position, self._next_position = self._next_position, None
        if position is not None and self.bus.resume_state.target is None:
            self.seek(position)

    @internal
    def keep_position(self) -> None:
        position = self._kept[self._last_fn] = self.position()
        if self._last_fn is TrainerFn.FITTING and position["open"]:
            self._next_position = {**position, "should_stop": False}

    @internal
    def end_run(self) -> None:
        self.bus.end_run()
        self.model = self.module
        self.state.fn = self.state.stage = self.suspension = None
        self.optimization.end_run()
        self.generators.clear()
        self.bus.resume_state.reset()  # A traceback holds batches and graphs.
        for machine in self.bus.machines.values():
            machine.release()

    # Subscribing.

    def add_plugin(self, plugin: Plugin) -> None:
        if isinstance(plugin, type) or not callable(getattr(plugin, "attach", None)):
            raise MisconfigurationException(f"{plugin!r} isn't a plugin. Give an object with attach(runtime).")
        self.plugins.append(plugin)
        plugin.attach(self)

    def find_plugin(self, kind: type[_Plugin]) -> _Plugin | None:
        """The first plugin of this class, if there is one."""
        return next((each for each in self.plugins if isinstance(each, kind)), None)

    def require_plugin(self, kind: type[_Plugin], needed_by: object = None, *, add: bool = False) -> _Plugin:
        """The first plugin of this class. Without one, raises an error that names `needed_by`, or adds `kind()`."""
        found: Any = self.find_plugin(kind)
        if found is None and add:
            self.add_plugin(found := cast(Plugin, kind()))
        if found is None:
            who = needed_by if isinstance(needed_by, str) else "This" if needed_by is None else type(needed_by).__name__
            raise MisconfigurationException(
                f"{who} needs the plugin {kind.__name__}, which this runtime lacks. Put one before it in plugins."
            )
        return cast(_Plugin, found)

    @_overloaded
    def on(self, pattern: str, handler: Callable[[Any], Any] | None = None, **options: Any) -> Any:
        """Calls `handler(event)` at each signal that matches the glob `pattern`. Without a handler, a decorator.

        Args:
            every: hear only every nth pass of the machine, counted over the whole run; or only the first signal after
                each interval in updates ("100 steps") or in time ("10min", or a timedelta).
            on_error: "warn" turns the handler's exceptions into warnings.
            background: call it in a thread of its own, with a copy of the event. So is an `async def` handler.
            once: unsubscribe after hearing one signal.
            when: a function of the event, which says whether to hear it.
            order: the place among the subscribers; `Order.USER` by default.
            name: what to call the handler in errors and profiles.
            durable: a promise that the handler keeps nothing that checkpoints don't, and never needs the batch at
                `completed`. A resume then has less to repeat.
            this_run: unsubscribe when the present run, or else the next, has ended.
            name_only: a promise that the handler reads only the event's `name`, `machine` and `state`. If all of a
                signal's handlers say so, no event is built for them, which makes hearing "*" much cheaper.
        """
        for name in () if self.running or str(pattern) in self.bus.namespace else LOOPS.values():
            for _, loop in getattr(self, name).walk():
                self.bus.machine(loop.name)  # A loop that was only connected has signals too.
        if handler is not None:
            return self.bus.on(pattern, handler, **options)

        def subscribe(function: _Handler) -> _Handler:
            self.bus.on(pattern, function, **options)
            return function

        return subscribe

    def machine(self, name: str, event_type: type[Event] = Event) -> Machine:
        """The machine called `name`. A new one is made on first use, and then has signals like any other."""
        return self.bus.machine(name, event_type)

    # Where it is.

    def position(self, fn: TrainerFn | None = None) -> Position:
        """Where the present or the last run is, or with `fn` the last run of that kind, as plain data."""
        fn = fn or self._last_fn
        if fn in self._kept:
            return self._kept[fn]
        return self.bus.resume_state.position(getattr(self, LOOPS[fn]))

    def seek(self, position: Position) -> None:
        """Makes the loops go on from `position`: in this run if it is being set up, or else in the next `fit`."""
        self.bus.resume_state.seek(self.root_loop if self.running else self.fit_loop, position)
        self._next_position = None if self.running else position
        if not self.running:
            self._kept[TrainerFn.FITTING], self._last_fn = position, TrainerFn.FITTING

    def snapshot(self) -> dict[str, Any]:
        """Where the run is, as plain data. Safe in any thread, and never waits for the training thread."""
        machines, handler = list(self.bus.machines.values()), self.bus.current
        return {
            "machines": {
                each.name: {**each.describe(), "seconds": each.seconds, "kind": each.kind} for each in machines
            },
            "active": [each.name for each in self.active_machines()],
            "handler": None if handler is None else handler.name,
            "epoch": self.current_epoch,
            "global_step": self.global_step,
            **{name: value and value.value for name, value in list(vars(self.state).items())},
        }

    def active_machines(self) -> list[Machine]:
        """The machines with an open pass, outermost first."""
        return list(self.bus.open_machines)

    @property
    def root_loop(self) -> Loop:
        loop: Loop = getattr(self, LOOPS[self._last_fn])
        return loop


Loop._runtime_class = Runtime
