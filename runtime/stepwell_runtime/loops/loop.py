"""The base of every loop, built-in or a user's."""

from __future__ import annotations

import copy
import dataclasses
import inspect
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from types import FunctionType
from typing import TYPE_CHECKING, Any, ClassVar

from stepwell_runtime.errors import MisconfigurationException, nearest
from stepwell_runtime.fsm.machine import Machine
from stepwell_runtime.fsm.progress import BaseProgress, OptimizationProgress, Progress
from stepwell_runtime.signatures import overridden, placeholder
from stepwell_runtime.visibility import internal

if TYPE_CHECKING:
    from stepwell_runtime.runtime import Runtime

#: The kinds of progress that machines move, as opposed to a user's own.
COUNTERS = (Progress, OptimizationProgress)


class _ClassName:
    def __get__(self, loop: Loop | None, owner: type) -> str:
        return re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", owner.__name__).lower()


def _set_and_attach(loop: Loop, name: str, value: Any) -> None:
    """Sets an attribute. A child that is assigned during a run can't wait for the next to be attached."""
    object.__setattr__(loop, name, value)
    if isinstance(value, Loop) and loop._trainer is not None and loop._trainer.running:
        value.trainer = loop._trainer
        loop._trainer.attach_loops()


class Loop(ABC):
    """Advances until it is done. One `run` is one pass of its `machine`.

    A subclass supplies `done`, `reset` and `advance`. Attributes that are loops are its children, and those that
    are `BaseProgress` dataclasses are saved with it. An interrupted `advance` is repeated from its start.
    """

    #: Names the machine, and so the signals. By default, the class's name in snake case.
    name: str = _ClassName()  # type: ignore[assignment]
    #: True from loading a state until the first `advance` is over.
    restarting: bool

    #: The attributes that a resume needs beyond `state_dict`. Those of the base classes count too.
    _SAVED: ClassVar[tuple[str, ...]] = ("_advancing", "_result")
    _saved: ClassVar[tuple[str, ...]] = _SAVED
    #: Supplied by `runtime.py`, which imports the loops.
    _runtime_class: ClassVar[type[Runtime]]

    _trainer: Runtime | None
    _runtime: Runtime
    _machine: Machine | None
    _arguments: tuple[tuple[Any, ...], dict[str, Any]]
    _advance_unit: str
    _advancing: bool
    _hears_run_start: bool
    _hears_start: bool
    _hears_end: bool
    _result: Any
    #: A method for work that must come after the end hooks, between `processed` and `completed`.
    _conclude: Any = None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        # Python tunes a function to the one class that it keeps seeing, so each class gets its own copy of this.
        # On Python 3.11 that saves about a tenth of an empty batch's time.
        cls._work = FunctionType(Loop._work.__code__.replace(), globals())  # type: ignore[method-assign]
        cls._saved = tuple(name for base in cls.__mro__ for name in vars(base).get("_SAVED", ()))
        # The built-in loops assign no child during a run, and would pay for this on every batch.
        if not cls.__module__.startswith("stepwell_runtime.") and cls.__setattr__ is object.__setattr__:
            cls.__setattr__ = _set_and_attach  # type: ignore[method-assign, assignment]

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        # Here, so that a subclass works even if it doesn't call __init__.
        loop = super().__new__(cls)
        # Python speeds up the reading of attributes from a dict of the object's own, but not from the kind of dict
        # that `vars` would otherwise make. On Python 3.11 this saves about a tenth of an empty batch's time.
        object.__setattr__(loop, "__dict__", {})
        loop._arguments = args, kwargs
        loop._trainer = loop._machine = loop._result = None
        loop.restarting = loop._advancing = False
        return loop

    def __init__(self) -> None:
        self.restarting = False

    @property
    @abstractmethod
    def done(self) -> bool:
        """Whether to stop advancing."""

    @abstractmethod
    def reset(self) -> None:
        """Prepares a run. While `restarting`, it must keep what was loaded."""

    @abstractmethod
    def advance(self, *args: Any, **kwargs: Any) -> Any:
        """One iteration, with the arguments of `run`."""

    if TYPE_CHECKING:

        @property
        def skip(self) -> bool: ...

    else:
        #: Whether `run` should do nothing at all, and send no signal. A subclass makes it a property.
        skip = False

    def on_skip(self) -> Any:
        """What a skipped `run` returns."""

    @placeholder
    def on_run_start(self, *args: Any, **kwargs: Any) -> None:
        """Called once, after `reset` and the signal `started`."""

    @placeholder
    def on_advance_start(self, *args: Any, **kwargs: Any) -> None:
        """Called before each `advance`."""

    @placeholder
    def on_advance_end(self) -> None:
        """Called after each `advance`."""

    def on_run_end(self) -> Any:
        """Called once, before the signal `processed`. `run` returns what this does."""

    def run(self, *args: Any, **kwargs: Any) -> Any:
        """Resets, advances until done, and returns what `on_run_end` does."""
        machine = self._machine or self.machine
        if machine.work_was_done:
            self.reset()
            self.restarting = False
            machine.resume(self._conclude)
        elif machine.interrupted_pass is None and self.skip:
            for _, loop in self.walk():
                loop.restarting = False
            return self.on_skip()
        else:
            if (resume := machine.bus.resume_state).unit is None:
                resume.begin_unit(machine.name)
            self.reset()
            result = machine.begin(self._work, machine, args, kwargs)
            if resume.unit is not None:  # It has made no advance.
                machine.commit()
            self._result = result
            machine.finish(self._conclude)
        result, self._result = self._result, None
        return result

    def _work(self, machine: Machine, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        runtime, resume = self._runtime, machine.bus.resume_state
        if self._hears_run_start:
            self.on_run_start(*args, **kwargs)
        if not self.restarting:
            self._advancing = False
        else:
            resume.reentered(machine)
            update = machine.bus.machines["update"]
            if not self._advancing and update.interrupted_pass is not None and not update.resume():
                self._report_update()
        while True:
            if runtime.suspension is not None or resume.rewind is not None:
                runtime.honour_suspension()
            # An advance that was interrupted is seen to its end, even if it has made the loop done.
            if not self._advancing and self.done:
                break
            if resume.unit is None:
                resume.begin_unit(self._advance_unit)
            self._advancing = True
            if self._hears_start:
                self.on_advance_start(*args, **kwargs)
            self.advance(*args, **kwargs)
            if self._hears_end:
                self.on_advance_end()
            machine.commit()
            self._advancing = False
            if self.restarting:
                self.restarting = False
                resume.arrive()  # By now, unless the saved place doesn't exist under the present settings.
            if runtime.optimization.stepped_outside_a_batch:
                self._report_update()
        self.restarting = False
        return self.on_run_end()

    def _report_update(self) -> None:
        """Gives checkpoints and loggers their moment, in a loop that steps the optimizers without a `train_batch`."""
        update = self._runtime.bus.machines["update"]
        self._runtime.optimization.stepped_outside_a_batch = False
        self._runtime.bus.resume_state.begin_unit(update.name)
        update.begin(_nothing)
        update.commit()
        update.finish()

    @property
    @internal
    def is_built_in(self) -> bool:
        return type(self).__module__.startswith("stepwell_runtime.")

    # The tree.

    @property
    def trainer(self) -> Runtime:
        if self._trainer is None:
            raise RuntimeError(
                f"This {type(self).__name__} isn't attached to a trainer yet. Set loop.trainer, or start a run."
            )
        return self._trainer

    @trainer.setter
    def trainer(self, trainer: Runtime) -> None:
        if not isinstance(trainer, Loop._runtime_class):
            raise MisconfigurationException(f"{trainer!r} isn't a trainer. Attach the loop to a Trainer or a Runtime.")
        self._host_in(trainer)
        for _, loop in self.walk():
            loop._trainer = trainer

    @property
    def machine(self) -> Machine:
        """This loop's machine. A loop without a trainer runs in a bare runtime of its own."""
        if self._machine is None:
            self._host_in(Loop._runtime_class())
        assert self._machine is not None
        return self._machine

    def _host_in(self, runtime: Runtime) -> None:
        names: dict[str, str] = {}
        for path, loop in self.walk():
            loop._before_attaching()
            hooks = ("on_run_start", "on_advance_start", "on_advance_end")
            heard = (not runtime.running or overridden(loop, name) for name in hooks)
            loop._hears_run_start, loop._hears_start, loop._hears_end = heard
            # A machine can't run inside itself, so a loop with the name of one around it is numbered.
            around = [name for outer, name in names.items() if path.startswith(outer)]
            names[path] = f"{loop.name}_{len(around) + 1}" if loop.name in around else loop.name
            loop._runtime, loop._machine = runtime, runtime.bus.machine(names[path])
            loop._advance_unit = f"{names[path]}.advance"
            if loop._machine.kind == "custom":
                loop._machine.kind = "loop"

    def _before_attaching(self) -> None:
        """A chance to tell the children what their names depend on."""

    def _children(self) -> dict[str, Loop]:
        # Not isinstance, which is slow for an abstract class.
        return {name: value for name, value in vars(self).items() if Loop in type(value).__mro__}

    def walk(self) -> Iterator[tuple[str, Loop]]:
        """This loop and all below it, each with its path: "", "epoch_loop.", "epoch_loop.val_loop." and so on."""
        waiting: list[tuple[str, Loop, tuple[Loop, ...]]] = [("", self, ())]
        while waiting:
            path, loop, around = waiting.pop()
            if any(loop is outer for outer in around):
                raise MisconfigurationException(
                    f"The loop at {path[:-1]!r} contains itself, since any attribute that is a Loop is a child. "
                    "Reach an outer loop through self.trainer instead."
                )
            yield path, loop
            children = reversed(loop._children().items())
            waiting += [(f"{path}{name}.", child, (*around, loop)) for name, child in children]

    def connect(self, **children: Loop) -> None:
        """Sets children. They are attached when the next run begins."""
        for name, child in children.items():
            if not isinstance(child, Loop):
                raise MisconfigurationException(f"connect({name}={child!r}) needs a Loop. For a class, use replace.")
            setattr(self, name, child)
            if self._trainer is not None:
                for _, loop in child.walk():
                    self._trainer.bus.machine(loop.name)  # So that it can be subscribed to, and wrapped, at once.

    def replace(self, **children: Loop | type[Loop]) -> None:
        """Replaces children, and attaches the new ones. They take over the old ones' own children.

        A class is built with the old loop's constructor arguments.
        """
        replacements = {name: self._replacement(name, given) for name, given in children.items()}
        for name, new in replacements.items():
            vars(new).update(getattr(self, name)._children())
            setattr(self, name, new)
        if self._trainer is not None:
            self.trainer = self._trainer

    def _replacement(self, name: str, given: Loop | type[Loop]) -> Loop:
        old = self._children().get(name)
        if old is None:
            raise MisconfigurationException(
                f"{type(self).__name__} has no child {name!r} to replace.{nearest(name, self._children())}"
            )
        if isinstance(given, Loop):
            return given
        if not (isinstance(given, type) and issubclass(given, Loop)):
            raise MisconfigurationException(f"replace({name}={given!r}) needs a Loop, or a subclass of Loop.")
        before, now = (inspect.signature(kind.__init__) for kind in (type(old), given))
        if list(before.parameters) != list(now.parameters):
            raise MisconfigurationException(
                f"{given.__name__}.__init__{now} takes other parameters than {type(old).__name__}.__init__{before}, "
                "so it can't be built in its place. Make them match, or pass an instance."
            )
        bound = before.bind(old, *old._arguments[0], **old._arguments[1])
        bound.apply_defaults()
        # A limit may have been changed since the loop was built.
        bound.arguments.update({key: getattr(old, key) for key in bound.arguments if hasattr(old, key)})
        return given(*bound.args[1:], **bound.kwargs)

    # Saving.

    def on_save_checkpoint(self) -> dict[str, Any]:
        """This loop's own state, besides its progress."""
        return {}

    def on_load_checkpoint(self, state_dict: dict[str, Any]) -> None:
        """Takes back what `on_save_checkpoint` returned."""

    def state_dict(self) -> dict[str, Any]:
        """A flat dict: "state_dict", each progress attribute, and the same for each child under "<child>."."""
        state = {"state_dict": self.on_save_checkpoint()}
        state.update({name: progress.state_dict() for name, progress in self._progress(BaseProgress).items()})
        for name, child in self._children().items():
            state.update({f"{name}.{key}": value for key, value in child.state_dict().items()})
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """The inverse of `state_dict`. Sets `restarting`."""
        for name, progress in self._progress(BaseProgress).items():
            if name in state_dict:
                progress.load_state_dict(state_dict[name])
        if "state_dict" in state_dict:
            self.on_load_checkpoint(state_dict["state_dict"])
        for name, child in self._children().items():
            prefix = f"{name}."
            if own := {key[len(prefix) :]: value for key, value in state_dict.items() if key.startswith(prefix)}:
                child.load_state_dict(own)
                child.restarting = True
        self.restarting = True

    def position(self) -> dict[str, Any]:
        """What a resume needs beyond `state_dict` in order to be exact."""
        counters = {name: dataclasses.asdict(each) for name, each in self._progress(COUNTERS).items()}
        return {**{name.lstrip("_"): _own_copy(getattr(self, name)) for name in self._saved}, "counters": counters}

    def seek(self, position: dict[str, Any]) -> None:
        """The inverse of `position`. What an earlier release didn't save is `None`."""
        for name in self._saved:
            setattr(self, name, _own_copy(position.get(name.lstrip("_"))))
        for name, progress in self._progress(COUNTERS).items():
            progress.load_state_dict(position["counters"].get(name, {}))

    def _progress(self, kind: Any) -> dict[str, BaseProgress]:
        return {name: value for name, value in vars(self).items() if isinstance(value, kind)}


def _own_copy(value: Any) -> Any:
    """The loops change their lists and dicts in place, and nothing that is deeper."""
    return copy.copy(value) if type(value) in (list, dict) else value


def _nothing() -> None:
    pass
