"""What a handler receives: one class for each kind of signal, naming its fields and which of them are open.

Loops build no events. They keep what they are working on in one `Fields` object, and only a signal that has a
subscriber copies the fields of its event class from there.
"""

from __future__ import annotations

import inspect
from itertools import compress
from operator import attrgetter
from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypeVar

if TYPE_CHECKING:
    from torch import Tensor
    from torch.optim import Optimizer
    from typing_extensions import TypeVar as TypeVarWithDefault

    from stepwell_runtime.bus.signal import Signal
    from stepwell_runtime.bus.typed import UsersModule
    from stepwell_runtime.state import RunOptions

    #: The class of `event.trainer`, as in `BatchEvent[Trainer]`.
    Sender = TypeVarWithDefault("Sender", covariant=True, default=Any)
else:
    Sender = TypeVar("Sender", covariant=True)


_ALL_FIELDS: dict[str, None] = {}
#: The loops give these as a function, which is called only if the field is read. `Event.values` leaves them out.
_LAZY = ("sample_indices",)


class Fields:
    """The current values of the events' fields. One that was never set reads as `None`."""

    def __init__(self) -> None:
        # Defaults on the class would keep Python from speeding up the loops' many assignments.
        for name in _ALL_FIELDS:
            setattr(self, name, None)

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...
        def __setattr__(self, name: str, value: Any) -> None: ...


def _reader(path: str, meaning: str) -> Any:
    """A read-only attribute that costs no Python call."""
    return property(attrgetter(path), doc=meaning)


def _field(name: str, index: int) -> property:
    def read(event: Event) -> Any:
        return event._values[index]

    def work_out(event: Event) -> Any:
        value = event._values[index]
        return value() if callable(value) else value

    def amend(event: Event, value: Any) -> None:
        states = event.OPEN.get(name)
        if states is None:
            raise AttributeError(f"{name!r} can't be assigned at {event.name}. Open here: {event._open_fields()}.")
        if event._fields is None:
            raise AttributeError(f"{name!r} can't be assigned any more: the signal {event.name} is over.")
        if event.state not in states:
            raise AttributeError(f"{name!r} can't be assigned at {event.name}, only at {' or '.join(states)}.")
        setattr(event._fields, name, value)
        event._values = (*event._values[:index], value, *event._values[index + 1 :])

    return property(work_out if name in _LAZY else read, amend)


class Event(Generic[Sender]):
    """A signal's message. A subclass declares its fields as annotations, and in `OPEN` those that can be assigned."""

    if not TYPE_CHECKING:  # mypy would take the open fields for missing slots.
        __slots__ = ("_fields", "_module", "_signal", "_values", "exception", "resumed")

    #: For each field that a subscriber may assign, the states at which it may.
    OPEN: ClassVar[dict[str, tuple[str, ...]]] = {}
    FIELDS: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls) -> None:
        declared = [name for name in inspect.get_annotations(cls) if name.islower() and name not in cls.FIELDS]
        cls.FIELDS = (*cls.FIELDS, *declared)
        for index, name in enumerate(cls.FIELDS):
            setattr(cls, name, _field(name, index))
            _ALL_FIELDS[name] = None
        if not all(eager := [name not in _LAZY for name in cls.FIELDS]):
            cls.values = property(lambda event: tuple(compress(event._values, eager)))  # type: ignore[assignment]

    _signal: Signal
    _module: Any
    _fields: Any
    _values: tuple[Any, ...]
    #: What is passing through, at `failed` and `suspended` and during teardown. Otherwise `None`.
    exception: BaseException | None
    #: Whether this pass was begun before an interruption, so that its start may have been heard already.
    resumed: bool
    name: str = _reader("_signal.name", 'The signal, such as "train_batch.completed".')
    machine: str = _reader("_signal.machine", "The part of `name` before the dot.")
    state: str = _reader("_signal.state", "The part of `name` after the dot.")
    trainer: Sender = _reader("_signal.bus.runtime", "The `Trainer` or `Runtime` that sent it.")
    if TYPE_CHECKING:  # As an attribute, pyright would take it for a descriptor.

        @property
        def module(self) -> UsersModule: ...

    else:
        module = _reader("_module", "The module that is being run.")
    values: tuple[Any, ...] = _reader("_values", "The fields' values, in their order. It's quicker than reading each.")

    def _open_fields(self) -> str:
        return ", ".join(name for name, states in self.OPEN.items() if self.state in states) or "nothing"

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name}>"


class RunEvent(Event[Sender]):
    """A whole run. Setting `reraise` to false at `failed` makes the call return instead of raising."""

    __slots__ = ()
    OPEN: ClassVar = {"options": ("ready",), "result": ("processed",), "reraise": ("failed",)}
    options: RunOptions
    result: Any
    reraise: bool


class RestoreEvent(Event[Sender]):
    """Putting back a saved state. `point` is what a rewind goes back to, and `None` at the start of a run."""

    __slots__ = ()
    point: Any


class RewindEvent(Event[Sender]):
    """A point to go back to. At "capture" and "rewind", the plugin that keeps such points assigns one of its own."""

    __slots__ = ()
    OPEN: ClassVar = {"point": ("",)}
    point: Any


class LoaderEvent(Event[Sender]):
    """A loader, or for training the list or dict of them. `stage` is "train", "validation", "test" or "predict"."""

    __slots__ = ()
    OPEN: ClassVar = {"loader": ("ready",)}
    loader: Any
    dataloader_idx: int
    stage: str


class FetchEvent(Event[Sender]):
    """Waiting for a batch. `batch` is `None` until `processed`, and stays so if the loader had no more.

    Assigning `None` to it and true to `is_last_batch` ends the pass without the batch that was fetched. At `failed`,
    `sample_indices` are those of the batch that raised. If that batch is skipped, nothing fails and `batch` is `None`.
    """

    __slots__ = ()
    OPEN: ClassVar = {"batch": ("processed",), "is_last_batch": ("processed",)}
    batch: Any
    batch_idx: int
    dataloader_idx: int
    is_last_batch: bool
    stage: str
    sample_indices: Any


class BatchEvent(Event[Sender]):
    """A batch of any stage. `outputs` is `None` until `processed`.

    `sample_indices` lists the dataset's indices of the batch, or is `None` if it has none, as in a stream. For a list
    or dict of loaders it is a list or dict of those.
    """

    __slots__ = ()
    OPEN: ClassVar = {"batch": ("ready",), "is_last_batch": ("ready",)}
    batch: Any
    batch_idx: int
    dataloader_idx: int
    is_last_batch: bool
    outputs: Any
    stage: str
    sample_indices: Any


class SkipEvent(Event[Sender]):
    """A training batch that was fetched and is passed over."""

    __slots__ = ()
    batch_idx: int
    is_last_batch: bool
    sample_indices: Any


class OptimizerEvent(Event[Sender]):
    """One optimizer's part in a batch. `updating` is false while gradients are only being accumulated."""

    __slots__ = ()
    batch: Any
    batch_idx: int
    optimizer: Optimizer
    optimizer_idx: int
    loss: Tensor
    updating: bool
    sample_indices: Any


class ForwardEvent(OptimizerEvent[Sender]):
    """One call of the module's step, in any stage. `outputs` is what it returned."""

    __slots__ = ()
    dataloader_idx: int
    outputs: Any
    stage: str


class ClosureEvent(OptimizerEvent[Sender]):
    """Computing one optimizer's gradients. Setting `skip_update` at `processed` vetoes the update."""

    __slots__ = ()
    OPEN: ClassVar = {"skip_update": ("processed",)}
    skip_update: bool


class BackwardEvent(OptimizerEvent[Sender]):
    """A backward pass, from `loss`."""

    __slots__ = ()
    OPEN: ClassVar = {"loss": ("ready",)}


class SchedulerEvent(Event[Sender]):
    """One scheduler's step. `metric` is the value of `monitor` that a plateau scheduler will be given.

    `skip_step` leaves the scheduler as it is. It's set for a plateau scheduler that has already counted this value.
    """

    __slots__ = ()
    OPEN: ClassVar = {"metric": ("ready",), "skip_step": ("ready",)}
    scheduler: Any
    monitor: str | None
    metric: Any
    skip_step: bool


class LogEvent(Event[Sender]):
    """One call of `self.log`. `log_options` holds its keyword arguments."""

    __slots__ = ()
    key: str
    value: Any
    log_options: Any


class RestorePointEvent(Event[Sender]):
    """A place where a repeat would begin, named by `unit`."""

    __slots__ = ()
    unit: str


class InexactEvent(Event[Sender]):
    """A resumed run has found that it can't be exact, for this `reason`."""

    __slots__ = ()
    reason: str


class LoadErrorEvent(Event[Sender]):
    """Loading a batch has raised `error`, in `loader`, for the dataset's `indices` if it has any.

    The fetch fails, unless a handler skips the batch or assigns another to `batch`, which `replaceable` must allow.
    `ends_loader` says that the error has ended a generator, so that skipping would lose the batches after this one.
    """

    __slots__ = ()
    OPEN: ClassVar = {"batch": ("",)}
    error: Exception
    stage: str
    batch_idx: int
    loader: Any
    indices: list[Any] | None
    ends_loader: bool
    replaceable: bool
    batch: Any


class OutputErrorEvent(Event[Sender]):
    """A "logger" or a periodic "checkpoint", as `output` says, has raised `error` on its `attempt`, counted from 1.

    The run fails, unless `action` is set to "retry" or "drop". If a retry has worked, the signal is sent once more with
    `error` as `None`. `source` is the logger's class, or the checkpoint's path or folder.
    """

    __slots__ = ()
    OPEN: ClassVar = {"action": ("",)}
    output: str
    source: str
    error: Exception | None
    attempt: int
    action: str | None


class LeavingEvent(Event[Sender]):
    """A loop is about to act on `should_stop`, or if `suspending` on `suspend()`. Unless `granted`, it asks again.

    If `rewinding`, it is leaving only to go back.
    """

    __slots__ = ()
    OPEN: ClassVar = {"granted": ("",)}
    suspending: bool
    granted: bool
    rewinding: bool
