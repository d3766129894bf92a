"""The plugin that subscribes the hooks of the callbacks and the module, anew for each run."""

from __future__ import annotations

import inspect
import logging
from collections.abc import Callable, Iterable
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol

from stepwell.checkpoints import CheckpointEvent, LoadEvent
from stepwell.hooks import saving
from stepwell.hooks.outputs import EvaluationOutputs, TrainingOutputs
from stepwell.hooks.rules import rules_of
from stepwell.hooks.signature import Fitted, fit_hook
from stepwell.hooks.skipping import EpochSkipper
from stepwell.hooks.table import HOOKS, REFUSED, STEP_ENDS, Hook, raising
from stepwell.orders import Slot
from stepwell_runtime.api import (
    Event,
    ForwardEvent,
    MisconfigurationException,
    Order,
    RunEvent,
    Runtime,
    Subscription,
    internal,
    overridden,
    positional_names,
)

if TYPE_CHECKING:
    from stepwell.hooks.callback import Callback

log = logging.getLogger("stepwell")


class Adopter(Protocol):
    """Makes another library's callbacks instances of `Callback`, until the run is over."""

    def knows(self, callback: Any) -> bool: ...

    def admit(self, value: Any) -> None: ...


def callbacks_of(runtime: Runtime) -> list[Callback]:
    """The runtime's callbacks. Those of Lightning's trainer have no adapter."""
    hooks = runtime.find_plugin(Hooks)
    return getattr(runtime, "callbacks", []) if hooks is None else hooks.callbacks


class Hooks:
    """Calls the hooks of `callbacks`, in their order, and then the module's. Only overridden hooks are subscribed."""

    def __init__(
        self, callbacks: Iterable[Callback] | Callback | None = None, *, _adopter: Adopter | None = None
    ) -> None:
        self._adopter = _adopter
        #: Changes to this list take effect when the next run begins, or in `setup` when that is over.
        self.callbacks = _as_callbacks(callbacks, "callbacks", _adopter)
        self._configured: list[Callback] = []
        self._training_outputs = TrainingOutputs()
        self._subscriptions: list[Subscription] = []
        #: Whether the present run has got as far as subscribing its hooks.
        self._listening = False

    def attach(self, runtime: Runtime) -> None:
        for callback in self.callbacks:
            if self._adopter is None or not self._adopter.knows(callback):
                _greet(callback, runtime)
        # A second adapter would call the module's hooks again, so this one takes the place of any other.
        for other in [each for each in runtime.plugins if isinstance(each, Hooks) and each is not self]:
            self.callbacks[:0] = other.callbacks
            runtime.plugins.remove(other)
            for subscription in other._subscriptions:
                subscription.remove()
        runtime.machine("checkpoint", CheckpointEvent)
        runtime.bus.declare("checkpoint_loaded", LoadEvent)
        # Checkpoints are also taken between runs.
        self._subscriptions = [
            runtime.on("run.ready", self._begin_run, durable=True),
            runtime.on("run.failed", self._fail_early, durable=True),
            runtime.on("checkpoint.processed", self._save, durable=True),
            runtime.on("checkpoint_loaded", self._load, durable=True),
        ]

    @classmethod
    @internal
    def adopt(cls, callback: Callback, runtime: Runtime) -> None:
        """Gives a callback that came as a plugin to the runtime's adapter, which is made if there is none."""
        # Among the plugins, its state would be saved and loaded a second time.
        runtime.plugins[:] = [each for each in runtime.plugins if each is not callback]
        hooks = runtime.find_plugin(Hooks)
        if hooks is None:
            runtime.add_plugin(cls(callback))
        else:
            hooks.callbacks.append(callback)
            _greet(callback, runtime)

    def state_dict(self) -> dict[str, Any]:
        """The outputs that `training_epoch_end` is waiting for. Callbacks have their own key in a checkpoint."""
        return self.freeze_state()()

    def freeze_state(self) -> Callable[[], dict[str, Any]]:
        return self._training_outputs.freeze_state()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._training_outputs.load_state_dict(state_dict)

    def _save(self, event: CheckpointEvent) -> None:
        saving.save(self.callbacks, event)

    def _load(self, event: LoadEvent) -> None:
        saving.load(self.callbacks, event)

    def _begin_run(self, event: RunEvent) -> None:
        runtime, options = event.trainer, event.options
        module = event.module if options.module is None else options.module
        self.take_modules_callbacks(module, options.fn)
        callbacks = self._admitted(self.callbacks, "trainer.callbacks")
        for callback in callbacks:
            callback._logs_to = module
        for way_out in ("completed", "failed", "suspended"):
            runtime.on(f"run.{way_out}", partial(self._release, callbacks), order=Slot.AFTER_REPORT, this_run=True)
        runtime.on("setup.completed", _share_data_pipeline, order=Order.PLACE, this_run=True)
        for callback in callbacks:
            callback.subscribe(runtime)
        self._listening = True
        hooks = _RunHooks(runtime, module, callbacks, self._training_outputs)
        hooks.subscribe(options.fn)
        rescan = partial(self._rescan, hooks, callbacks, _assigned_hooks(module))
        runtime.on("setup.completed", rescan, order=Slot.BEFORE_PLACE, durable=True, this_run=True)
        if overridden(options.datamodule, "on_exception"):
            handler = fit_hook(options.datamodule, "on_exception", ("exception",)).handler()
            for signal in ("run.failed", "run.suspended"):
                runtime.on(signal, handler, name="datamodule.on_exception", when=raising, this_run=True)
        _refuse_unsupported(module, callbacks)
        saving.check(callbacks, module, options.datamodule)

    def _rescan(self, hooks: _RunHooks, known: list[Callback], assigned: dict[str, int], event: Event) -> None:
        """Takes up the callbacks that a `setup` has added, and the hooks that it has assigned to the module."""
        callbacks = self._admitted(self.callbacks, "trainer.callbacks")
        added = [each for each in callbacks if not any(each is old for old in known)]
        for callback in added:
            known.append(callback)
            callback._logs_to = event.module
            callback.subscribe(event.trainer)
        if added or assigned != _assigned_hooks(event.module):
            hooks.subscribe(event.trainer.state.fn)
            _refuse_unsupported(event.module, added)

    def _admitted(self, given: Any, source: str) -> list[Callback]:
        callbacks = _as_callbacks(given, source, self._adopter)
        for callback in callbacks:
            if self._adopter is not None:
                self._adopter.admit(callback)
        return callbacks

    def _release(self, callbacks: list[Callback], event: Event) -> None:
        self._listening = False
        for callback in callbacks:
            vars(callback).pop("_logs_to", None)

    def _fail_early(self, event: Event) -> None:
        """Calls the hooks of a failure that came before they could be subscribed."""
        for hook in () if self._listening else HOOKS:
            if event.name not in hook.signals or (hook.when is not None and not hook.when(event)):
                continue
            for owner in (*self.callbacks, event.module):
                if overridden(owner, hook.name) and not isinstance(owner, type):
                    leading = () if owner is event.module else ("trainer", "module")
                    fit_hook(owner, hook.name, (*leading, *hook.arguments)).handler()(event)

    @internal
    def take_modules_callbacks(self, module: Any, fn: str) -> None:
        if not overridden(module, "configure_callbacks"):
            return
        given = self._admitted(module.configure_callbacks(), f"{type(module).__name__}.configure_callbacks()")
        if fn != "fit":
            # A new ModelCheckpoint wouldn't know which file the fit before this run had found best.
            configured = self._admitted(self._configured, "trainer.callbacks")
            earlier = {(type(each), each.state_key): each for each in configured if overridden(each, "state_dict")}
            given = [earlier.pop((type(each), each.state_key), each) for each in given]
        kept = []
        for old in self.callbacks:
            kind = rules_of(old).adapts or type(old)
            if not any(new is old or ("_is_base" not in vars(kind) and isinstance(new, kind)) for new in given):
                kept.append(old)
            elif not any(old is each for each in self._configured):
                log.info("The trainer's %s is replaced by the one from configure_callbacks.", type(old).__name__)
        self.callbacks[:], self._configured = [*kept, *given], given


class _RunHooks:
    """The subscriptions of one run."""

    def __init__(
        self, runtime: Runtime, module: Any, callbacks: list[Callback], training_outputs: TrainingOutputs
    ) -> None:
        self._runtime = runtime
        self._module = module
        self._callbacks = callbacks
        self._training_outputs = training_outputs
        self._readers: dict[str, Callable[[Event], list[Any]]] = {}
        self._skipper: EpochSkipper | None = None
        self._subscriptions: list[Subscription] = []
        self._keeping_training_outputs = False

    def subscribe(self, fn: str) -> None:
        """Subscribes the hooks as they are now, in place of those of an earlier call."""
        module, self._skipper = self._module, None
        while self._subscriptions:
            self._subscriptions.pop().remove()
        for hook in HOOKS:
            if fn not in hook.during:
                continue
            for callback in () if hook.owner == "module" else self._callbacks:
                if overridden(callback, hook.name):
                    fitted = fit_hook(callback, hook.name, ("trainer", "module", *hook.arguments))
                    order = rules_of(callback).order
                    self._on(hook, str(callback.state_key), self._handler(hook, fitted), order)
            if hook.owner != "callback" and overridden(module, hook.name):
                handler = self._handler(hook, fit_hook(module, hook.name, hook.arguments))
                if hook.name == "on_train_batch_start":
                    self._skipper = EpochSkipper(handler)
                    handler = self._skipper.ask
                self._on(hook, "module", handler)
        ends = {
            stage: fit_hook(module, name, ("output",)) for stage, name in STEP_ENDS.items() if overridden(module, name)
        }
        if ends:
            # Outermost, since Lightning runs these outside autocast.
            wrapper = partial(_end_step, ends)
            bus = self._runtime.bus
            self._subscriptions.append(bus.around("forward", wrapper, order=Slot.BEFORE_PLACE, this_run=True))

    def _on(self, hook: Hook, owner: str, handler: Callable[[Any], Any], order: int = Order.USER) -> None:
        for signal in hook.signals:
            when = self._skipper.trained if self._skipper and signal == "train_batch.processed" else hook.when
            name = f"{owner}.{hook.name}"
            subscription = self._runtime.on(signal, handler, name=name, when=when, order=order, this_run=True)
            self._subscriptions.append(subscription)

    def _handler(self, hook: Hook, fitted: Fitted) -> Callable[[Any], Any]:
        if hook.arguments != ("outputs",) or "outputs" not in fitted.names:
            return fitted.handler()
        machine = hook.signals[0].partition(".")[0]
        if machine == "train_epoch":
            if not self._keeping_training_outputs:
                self._keeping_training_outputs = True
                self._training_outputs.subscribe(self._runtime)
            return partial(_end_training_epoch, fitted, self._training_outputs.read)
        if machine not in self._readers:
            self._readers[machine] = EvaluationOutputs(self._runtime, machine).read
        return partial(_call_with_outputs, fitted, self._readers[machine])


def _assigned_hooks(module: Any) -> dict[str, int]:
    names = (*(hook.name for hook in HOOKS), *STEP_ENDS.values())
    return {name: id(vars(module)[name]) for name in names if name in vars(module)}


def _call_with_outputs(fitted: Fitted, read: Callable[[Event], list[Any]], event: Event) -> Any:
    return fitted.call(trainer=event.trainer, module=event.module, outputs=read(event))


def _end_training_epoch(fitted: Fitted, read: Callable[[Event], list[Any]], event: Event) -> None:
    if isinstance(returned := _call_with_outputs(fitted, read, event), dict):
        raise MisconfigurationException(
            f"training_epoch_end returned a dict with the keys {list(returned)}, which nothing would read. "
            "Return None, and record values with self.log."
        )


def _end_step(ends: dict[str, Fitted], event: ForwardEvent, work: Callable[[], Any]) -> Any:
    output = work()
    replaced = ends[event.stage].call(output=output) if event.stage in ends and event.batch is not None else None
    # A hook that is a mock returns another, which is callable.
    return output if replaced is None or callable(replaced) else replaced


def _share_data_pipeline(event: Event) -> None:
    if (pipeline := getattr(event.trainer.datamodule, "data_pipeline", None)) is not None:
        event.module.data_pipeline = pipeline


def _greet(callback: Callback, runtime: Runtime) -> None:
    for name in ("on_init_start", "on_init_end"):
        if overridden(callback, name):
            fit_hook(callback, name, ("trainer",)).call(trainer=runtime)


def _as_callbacks(given: Any, source: str, adopter: Adopter | None) -> list[Callback]:
    several = isinstance(given, Iterable) and not isinstance(given, str) and not hasattr(given, "subscribe")
    callbacks = list(given) if several else [] if given is None else [given]
    for each in callbacks:
        if isinstance(each, type):
            raise MisconfigurationException(f"{source} holds the class {each.__name__}. Give {each.__name__}(...).")
        if not (callable(getattr(each, "subscribe", None)) or (adopter is not None and adopter.knows(each))):
            raise MisconfigurationException(
                f"{source} holds {each!r}, which isn't a callback. Give an instance of a subclass of "
                "stepwell.Callback, or subscribe a function with trainer.on(...)."
            )
    return callbacks


def _refuse_unsupported(module: Any, callbacks: list[Callback]) -> None:
    for owner in (*callbacks, module):
        # To another library's object, a name that its library no longer calls is the user's own business.
        not_hooks = rules_of(owner).not_hooks
        for name, instead in REFUSED.items():
            # Looked up statically, since a mock claims to have every attribute.
            if inspect.getattr_static(owner, name, None) is not None and name not in not_hooks:
                raise MisconfigurationException(
                    f"{type(owner).__name__}.{name} is a hook of Lightning's that Stepwell never calls. {instead}."
                )
    if steps := getattr(module, "truncated_bptt_steps", 0):
        raise MisconfigurationException(
            f"truncated_bptt_steps={steps} isn't supported. {REFUSED['tbptt_split_batch']}."
        )
    for name in ("training_step", "validation_step", "test_step", "predict_step"):
        if overridden(module, name) and "dataloader_iter" in positional_names(getattr(module, name))[0]:
            raise MisconfigurationException(
                f"{type(module).__name__}.{name} takes dataloader_iter, but a step is always given a batch. "
                "Take (batch, batch_idx), and group the batches in the loader."
            )
