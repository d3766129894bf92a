"""A blinker signal that keeps its receivers resolved and in order.

blinker looks its receivers up on every send, in no particular order. Here each signal sorts them into the tuple
`listeners` whenever they change, so that a sender only has to test that tuple, and loop over it.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Generator, Hashable
from functools import partial
from inspect import iscoroutinefunction
from operator import attrgetter
from typing import TYPE_CHECKING, Any, TypeVar

import blinker

from stepwell_runtime.bus.events import Event
from stepwell_runtime.bus.subscription import Subscription, check_callable, name_of
from stepwell_runtime.errors import add_note

if TYPE_CHECKING:
    from stepwell_runtime.bus.bus import Bus
    from stepwell_runtime.fsm.dispatcher import Listener

_Receiver = TypeVar("_Receiver", bound=Callable[..., Any])
_new = object.__new__


class Signal(blinker.NamedSignal):
    """A blinker signal whose receivers are called with the event. Its senders are the trainer, and its machine."""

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
        if iscoroutinefunction(receiver):
            check_callable(receiver, "receiver", "event")
        with self.bus.lock:
            super().connect(receiver, sender, weak)
            self.resolve()
        return receiver

    def disconnect(self, receiver: Callable[..., Any], sender: Any = blinker.ANY) -> None:
        with self.bus.lock:
            super().disconnect(receiver, sender)
            self.resolve()

    def receivers_for(self, sender: Any) -> Generator[Callable[..., Any], None, None]:
        """blinker's, in the declared order. Its `send` goes by this."""
        connected = self._connected_to(self._senders() if isinstance(sender, Event) else (sender,))
        for key in list(self._subscriptions):
            if (receiver := _alive(self.receivers.get(key))) in connected:
                yield receiver

    def resolve(self) -> None:
        """Sorts the receivers into `listeners`. One that was connected directly is given a subscription."""
        known, receivers = self._subscriptions, dict(self.receivers)
        found = [(known.get(key) or self._subscription_for(each), key) for key, each in receivers.items()]
        found.sort(key=lambda pair: (pair[0].order, pair[0].serial))
        self._subscriptions = {key: each for each, key in found}
        listeners, name_only = [], True
        for each, key in found:
            if each is receivers[key] or _alive(receivers[key]) in self._connected_to(self._senders()):
                listeners.append(listener := self.bus.listener(each))
                name_only = name_only and each.name_only and listener[1] is each.handler
        self.listeners = tuple(listeners)
        self.name_only = self.listeners if name_only else ()
        if self.machine in self.bus.machines:
            self.bus.machines[self.machine].refresh()

    def _senders(self) -> tuple[Any, ...]:
        return self.bus.runtime, self.bus.machines.get(self.machine, self.bus)

    def _connected_to(self, senders: tuple[Any, ...]) -> list[Callable[..., Any]]:
        return [receiver for sender in senders for receiver in blinker.Signal.receivers_for(self, sender)]

    def _call_if_alive(self, reference: weakref.ref[Callable[[Event], Any]], event: Event) -> None:
        if (receiver := reference()) is not None:
            receiver(event)
        else:
            with self.bus.lock:
                self.resolve()

    def _subscription_for(self, receiver: Any) -> Subscription:
        if isinstance(receiver, Subscription):
            return receiver
        if isinstance(receiver, weakref.ref):
            handler, name = partial(self._call_if_alive, receiver), name_of(receiver() or receiver)
        else:
            handler, name = receiver, name_of(receiver)
        return Subscription(self.bus, self.name, handler, name, serial=self.bus.next_serial())

    def new_event(self, fields: Any, values: tuple[Any, ...], resumed: bool) -> Event:
        """A constructor would take twice as long."""
        event = _new(self.event_type)
        event._signal, event._module, event._fields = self, self.bus.runtime.module, fields
        event._values, event.exception, event.resumed = values, None, resumed
        return event

    def announce(self, fields: Any) -> Event:
        """Sends a signal that belongs to no machine. Fields that are all closed can be given as a tuple, in order."""
        bus = self.bus
        event = self.new_event(fields, fields if isinstance(fields, tuple) else self.read_fields(fields), False)
        outer = bus.current
        try:
            for bus.current, call in () if self.is_muted else self.listeners:
                call(event)
        except BaseException as error:
            self.blame(error)
            raise
        finally:
            bus.current, event._fields = outer, None
        return event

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
        self._subscriptions = dict(self.receivers)


def _alive(receiver: Any) -> Any:
    return receiver() if isinstance(receiver, weakref.ref) else receiver
