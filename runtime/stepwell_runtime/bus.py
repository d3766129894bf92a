"""The bus: blinker signals that keep their receivers resolved and in order.

blinker looks its receivers up on every send, in no particular order. Here each signal sorts them into the tuple
`listeners` whenever they change, so that a sender only has to test that tuple, and loop over it.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from fnmatch import fnmatchcase
from functools import partial
from operator import attrgetter
from typing import TYPE_CHECKING, Any, TypeVar

import blinker

from stepwell_runtime.errors import MisconfigurationException, add_note, nearest
from stepwell_runtime.events import Event, Fields
from stepwell_runtime.machine import SIGNALLED, Machine
from stepwell_runtime.sender import Listener
from stepwell_runtime.subscription import Order, Subscription, check_callable, name_of
from stepwell_runtime.visibility import handed_out, internal

if TYPE_CHECKING:
    from collections.abc import Hashable

_Receiver = TypeVar("_Receiver", bound=Callable[..., Any])
_new = object.__new__
_in_order = attrgetter("order", "serial")


class Signal(blinker.NamedSignal):
    """A blinker signal whose receivers are called with the event."""

    __slots__ = ("bus", "event_type", "is_muted", "listeners", "name_only", "read_fields")

    def __init__(self, name: str, bus: Bus, event_type: type[Event]) -> None:
        super().__init__(name)
        self.machine, _, self.state = name.partition(".")
        self.bus = bus
        self.event_type = event_type
        # attrgetter returns a tuple only for two names or more.
        self.read_fields = attrgetter(*event_type.FIELDS, *["__class__"] * max(0, 2 - len(event_type.FIELDS)))
        self.listeners: tuple[Listener, ...] = ()
        #: `listeners`, if none of them needs more than this object's `name`, `machine` and `state`.
        self.name_only: tuple[Listener, ...] = ()
        self._subscriptions: dict[Hashable, Subscription] = {}

    def connect(self, receiver: _Receiver, sender: Any = blinker.ANY, weak: bool = True) -> _Receiver:
        with self.bus.lock:
            super().connect(receiver, sender, weak)
            self.resolve()
        return receiver

    def disconnect(self, receiver: Callable[..., Any], sender: Any = blinker.ANY) -> None:
        with self.bus.lock:
            super().disconnect(receiver, sender)
            self.resolve()

    def resolve(self) -> None:
        """Sorts the receivers into `listeners`. One that was connected directly is given a subscription."""
        known = self._subscriptions
        self._subscriptions = {
            key: known.get(key) or self._subscription_for(receiver) for key, receiver in list(self.receivers.items())
        }
        self.listeners = tuple(map(self.bus.listener, sorted(self._subscriptions.values(), key=_in_order)))
        name_only = all(each.name_only and call is each.handler for each, call in self.listeners)
        self.name_only = self.listeners if name_only else ()
        if self.machine in self.bus.machines:
            self.bus.machines[self.machine].refresh()

    def _subscription_for(self, receiver: Any) -> Subscription:
        if isinstance(receiver, Subscription):
            return receiver
        if isinstance(receiver, weakref.ref):
            handler, name = partial(_call_if_alive, receiver), name_of(receiver() or receiver)
        else:
            handler, name = receiver, name_of(receiver)
        return Subscription(self.bus, self.name, handler, name, serial=self.bus.next_serial())

    def new_event(self, fields: Any, values: tuple[Any, ...], resumed: bool) -> Event:
        """A constructor would take twice as long."""
        event = _new(self.event_type)
        event._signal, event._module, event._fields = self, self.bus.runtime.module, fields
        event._values, event.exception, event.resumed = values, None, resumed
        return event

    def announce(self, fields: Fields | tuple[Any, ...]) -> None:
        """Sends a signal that belongs to no machine. Fields that are all closed can be given as a tuple, in order."""
        bus = self.bus
        event = self.new_event(fields, fields if isinstance(fields, tuple) else self.read_fields(fields), False)
        outer = bus.current
        try:
            for bus.current, call in self.listeners:
                call(event)
        except BaseException as error:
            self.blame(error)
            raise
        finally:
            bus.current = outer

    def blame(self, error: BaseException) -> None:
        """Notes on `error` which subscriber raised it."""
        if self.bus.current is not None:
            add_note(error, f"Raised by the handler {self.bus.current.name} at the signal {self.name}.")

    def copied_listeners(self) -> tuple[Listener, ...]:
        """Those that go with a copy. Receivers that were connected directly may be weak, and stay behind."""
        ours = {each for each in self.receivers.values() if isinstance(each, Subscription)}
        return tuple(listener for listener in self.listeners if listener[0] in ours)

    def __reduce__(self) -> tuple[Any, ...]:
        # blinker keys its receivers by id(), which no copy keeps.
        return Signal, (self.name, None, self.event_type), (self.bus, self.copied_listeners())

    def __setstate__(self, state: tuple[Bus, tuple[Listener, ...]]) -> None:
        self.bus, self.listeners = state
        for subscription, _ in self.listeners:
            super().connect(subscription, weak=False)


def _call_if_alive(reference: weakref.ref[Callable[[Event], Any]], event: Event) -> None:
    if (receiver := reference()) is not None:
        receiver(event)


def _call_wrapped(wrapper: Callable[..., Any], call: Callable[[Event], Any], event: Event) -> None:
    wrapper(event, partial(call, event))


@handed_out
class Bus:
    """One runtime's signals, machines and subscribers."""

    def __init__(self, runtime: Any) -> None:
        self.runtime = runtime
        self.namespace = blinker.Namespace()
        self.machines: dict[str, Machine] = {}
        #: The subscriber that is running now.
        self.current: Subscription | None = None
        #: The exception that is passing through the machines, when that began, and the passes that it cut.
        self.interruption: tuple[BaseException, float, list[dict[str, Any]]] | None = None
        self.lock = threading.RLock()
        self._serial = 0
        self._handlers: list[Subscription] = []
        self._wrappers: list[Subscription] = []
        self._handler_wrappers: list[Subscription] = []

    def machine(self, name: str, event_type: type[Event] = Event, fields: Fields | None = None) -> Machine:
        """The machine called `name`, which is made, with its signals, on first use."""
        if (machine := self.machines.get(name)) is not None:
            return machine
        if not (isinstance(name, str) and name.isidentifier()):
            raise MisconfigurationException(f"{name!r} can't name a machine. Use letters, digits and underscores.")
        with self.lock:
            signals = {state: self.declare(f"{name}.{state}", event_type) for state in SIGNALLED}
            machine = self.machines[name] = Machine(name, self, signals, Fields() if fields is None else fields)
            for subscription in self._handlers:
                self._connect(subscription, list(signals.values()))
            self._resolve_wrappers()
        return machine

    def declare(self, name: str, event_type: type[Event]) -> Signal:
        """Adds a signal. One without a dot belongs to no machine, and is heard by its exact name only."""
        if name not in self.namespace:
            self.namespace[name] = Signal(name, self, event_type)
        return self.signal(name)

    def signal(self, name: str) -> Signal:
        """The blinker signal called `name`."""
        signal = self.namespace.get(name)
        if not isinstance(signal, Signal):
            raise MisconfigurationException(f"There is no signal {name!r}.{nearest(name, self.namespace)}")
        return signal

    def subscribers(self, name: str) -> list[Subscription]:
        """Who hears the signal `name`, in the order in which they will."""
        return [subscription for subscription, _ in self.signal(name).listeners]

    def on(
        self,
        pattern: str,
        handler: Callable[[Any], Any],
        *,
        every: int = 1,
        once: bool = False,
        when: Callable[[Any], Any] | None = None,
        order: int = Order.USER,
        name: str | None = None,
        durable: bool = False,
        this_run: bool = False,
        name_only: bool = False,
    ) -> Subscription:
        """Subscribes `handler` to each signal that matches `pattern`. `Runtime.on` describes the arguments."""
        if not isinstance(pattern, str):
            raise MisconfigurationException(f"The pattern {pattern!r} isn't text. Give one such as '*.failed'.")
        check_callable(handler, "handler", "event")
        if when is not None:
            check_callable(when, "condition", "event")
        if isinstance(every, bool) or not isinstance(every, int) or every < 1:
            raise MisconfigurationException(f"every={every!r} isn't a number of passes. Give a whole number from 1.")
        with self.lock:
            signals = self._matching(pattern)
            if not signals:
                raise MisconfigurationException(f"No signal matches {pattern!r}.{self._suggest(pattern)}")
            if every > 1 and not signals[0].state:
                raise MisconfigurationException(f"every={every} counts passes, and {pattern!r} has none. Use when=.")
            subscription = self._add(self._handlers, pattern, handler, order, name, this_run)
            subscription.every, subscription.once, subscription.when = every, once, when
            subscription.durable, subscription.name_only = durable, name_only
            self._connect(subscription, signals)
        return subscription

    def around(
        self, machine: str, wrapper: Callable[[Any, Any], Any], *, order: int = Order.USER, this_run: bool = False
    ) -> Subscription:
        """Wraps the work of the machines that match: `wrapper(event, work)` returns `work()`, or its own result.

        The wrapper of the lowest order is the outermost.
        """
        check_callable(wrapper, "wrapper", "event", "work")
        with self.lock:
            if not any(fnmatchcase(name, machine) for name in self.machines):
                raise MisconfigurationException(f"There is no machine {machine!r}.{nearest(machine, self.machines)}")
            subscription = self._add(self._wrappers, machine, wrapper, order, None, this_run)
            self._resolve_wrappers()
        return subscription

    def around_handlers(self, wrapper: Callable[[Any, Any], Any], *, this_run: bool = False) -> Subscription:
        """Wraps every handler: `wrapper(event, work)` calls `work()`, and finds the subscriber in `bus.current`."""
        check_callable(wrapper, "wrapper", "event", "work")
        with self.lock:
            subscription = self._add(self._handler_wrappers, "*", wrapper, Order.USER, None, this_run)
            self._resolve_signals()
        return subscription

    @internal
    def remove(self, subscription: Subscription) -> None:
        with self.lock:
            if subscription in self._handlers:
                self._handlers.remove(subscription)
                for signal in self._matching(subscription.pattern):
                    signal.disconnect(subscription)
            elif subscription in self._wrappers:
                self._wrappers.remove(subscription)
                self._resolve_wrappers()
            elif subscription in self._handler_wrappers:
                self._handler_wrappers.remove(subscription)
                self._resolve_signals()

    @internal
    def end_run(self) -> None:
        """Removes what was subscribed with `this_run=True`."""
        for subscription in [*self._handlers, *self._wrappers, *self._handler_wrappers]:
            if subscription.this_run:
                self.remove(subscription)

    @internal
    def next_serial(self) -> int:
        self._serial += 1
        return self._serial

    @internal
    def listener(self, subscription: Subscription) -> Listener:
        """A subscription and the shortest call that serves it."""
        call: Callable[[Event], Any] = subscription if subscription.filtered else subscription.handler
        for wrapper in reversed(self._handler_wrappers):
            call = partial(_call_wrapped, wrapper.handler, call)
        return subscription, call

    def _add(
        self, kind: list[Subscription], pattern: str, function: Any, order: int, name: str | None, this_run: bool
    ) -> Subscription:
        if isinstance(order, bool) or not isinstance(order, int):
            raise MisconfigurationException(f"order={order!r} isn't an order. Give one such as Order.REPORT.")
        name = name or name_of(function)
        kind.append(Subscription(self, pattern, function, name, order, self.next_serial(), this_run=this_run))
        return kind[-1]

    def _matching(self, pattern: str) -> list[Signal]:
        names = [pattern] if pattern in self.namespace else [name for name in self.namespace if _matches(name, pattern)]
        return [self.signal(name) for name in names]

    def _connect(self, subscription: Subscription, signals: list[Signal]) -> None:
        for signal in signals:
            if _matches(signal.name, subscription.pattern):
                signal.connect(subscription, weak=False)

    def _resolve_wrappers(self) -> None:
        innermost_first = sorted(self._wrappers, key=_in_order, reverse=True)
        for name, machine in self.machines.items():
            machine.wrappers = tuple(each.handler for each in innermost_first if fnmatchcase(name, each.pattern))
            machine.refresh()

    def _resolve_signals(self) -> None:
        for name in self.namespace:
            self.signal(name).resolve()

    def _suggest(self, pattern: str) -> str:
        if pattern in self.machines:
            return f" That is a machine: name a state too, as in '{pattern}.completed', or '{pattern}.*' for all."
        globs = [*(f"*.{state}" for state in SIGNALLED), *(f"{name}.*" for name in self.machines)]
        return nearest(pattern, globs if "*" in pattern else self.namespace)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "lock": None, "current": None, "interruption": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, lock=threading.RLock())


def _matches(name: str, pattern: str) -> bool:
    return name == pattern or ("." in name and fnmatchcase(name, pattern))
