"""The bus: one runtime's signals, machines and subscribers."""

from __future__ import annotations

import threading
from collections.abc import Callable
from datetime import timedelta
from fnmatch import fnmatchcase
from functools import partial
from operator import attrgetter
from types import SimpleNamespace
from typing import Any, Literal

import blinker

from stepwell_runtime import intervals
from stepwell_runtime.bus.background import Background
from stepwell_runtime.bus.events import Event, Fields
from stepwell_runtime.bus.signal import Signal
from stepwell_runtime.bus.subscription import Order, Subscription, check_callable, is_async, name_of
from stepwell_runtime.errors import MisconfigurationException, nearest
from stepwell_runtime.fsm.dispatcher import Listener
from stepwell_runtime.fsm.machine import Machine
from stepwell_runtime.fsm.table import SIGNALLED, new_table, transitions
from stepwell_runtime.limits import switch
from stepwell_runtime.resume.state import ResumeState
from stepwell_runtime.visibility import handed_out, internal

_in_order = attrgetter("order", "serial")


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
        #: The machines with an open pass, outermost first.
        self.open_machines: list[Machine] = []
        #: `table`, once somebody has asked for it.
        self.table_in_use: transitions.Machine | None = None
        self.lock = threading.RLock()
        self._serial = 0
        self._handlers: list[Subscription] = []
        self._wrappers: list[Subscription] = []
        self._handler_wrappers: list[Subscription] = []
        #: Delivers to async and background handlers, and has the limits of their queues.
        self.background = Background()
        self.resume_state = ResumeState(self)

    @property
    def table(self) -> transitions.Machine:
        """This runtime's `transitions.Machine`, whose models its machines are.

        Until it is first read, they move by lookups that were compiled from the same moves. From then on they move by
        its triggers, so that callbacks on it are heard, which makes each move slower.
        """
        with self.lock:
            if self.table_in_use is None:
                table = new_table()
                for machine in self.machines.values():
                    table.add_model(machine, initial=machine.state)
                self.table_in_use = table
                self._resolve_wrappers()
            return self.table_in_use

    def machine(self, name: str, event_type: type[Event] = Event, fields: Fields | None = None) -> Machine:
        """The machine called `name`, which is made, with its signals, on first use."""
        if (machine := self.machines.get(name)) is not None:
            return machine
        if not (isinstance(name, str) and name.isidentifier()):
            raise MisconfigurationException(f"{name!r} can't name a machine. Use letters, digits and underscores.")
        with self.lock:
            signals = {state: self.declare(f"{name}.{state}", event_type) for state in SIGNALLED}
            machine = self.machines[name] = Machine(name, self, signals, Fields() if fields is None else fields)
            if self.table_in_use is not None:
                self.table_in_use.add_model(machine)
            for subscription in self._handlers:
                self._connect(subscription, list(signals.values()))
            if self._wrappers:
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

    def send(self, name: str, **fields: Any) -> Any:
        """Sends a signal that `declare` has added, and returns its event as the subscribers have left it.

        A field that isn't given is `None`. One in the event's `OPEN`, with the state "", can be assigned.
        """
        signal = self.signal(name)
        if signal.machine in self.machines and signal.state:
            raise MisconfigurationException(f"Only a pass of {signal.machine} sends {name}. Use the machine's run.")
        known = signal.event_type.FIELDS
        for field in fields.keys() - set(known):
            raise MisconfigurationException(f"The event of {name} has no field {field!r}.{nearest(field, known)}")
        return signal.announce(SimpleNamespace(**{**dict.fromkeys(known), **fields}))

    def subscribers(self, name: str) -> list[Subscription]:
        """Who hears the signal `name`, in the order in which they will."""
        return [subscription for subscription, _ in self.signal(name).listeners]

    def on(
        self,
        pattern: str,
        handler: Callable[[Any], Any],
        *,
        every: int | str | timedelta = 1,
        once: bool = False,
        when: Callable[[Any], Any] | None = None,
        order: int = Order.USER,
        name: str | None = None,
        durable: bool = False,
        this_run: bool = False,
        name_only: bool = False,
        on_error: Literal["raise", "warn"] = "raise",
        background: bool = False,
    ) -> Subscription:
        """Subscribes `handler` to each signal that matches `pattern`. `Runtime.on` describes the arguments."""
        if not isinstance(pattern, str):
            raise MisconfigurationException(f"The pattern {pattern!r} isn't text. Give one such as '*.failed'.")
        check_callable(handler, "handler", "event", awaited=True)
        if when is not None:
            check_callable(when, "condition", "event")
        passes = every if (interval := intervals.parse("every", every)) is None else 1
        if isinstance(passes, bool) or not isinstance(passes, int) or passes < 1:
            raise MisconfigurationException(
                f"every={every!r} isn't a number of passes. Give a whole number from 1, '100 steps' or '10min'."
            )
        if on_error not in ("raise", "warn"):
            raise MisconfigurationException(f"{on_error=} is unknown. Give 'raise' or 'warn'.")
        background = switch("background", background) or is_async(handler)
        with self.lock:
            signals = self._matching(pattern)
            if not signals:
                raise MisconfigurationException(f"No signal matches {pattern!r}.{self._suggest(pattern)}")
            if passes > 1 and not signals[0].state:
                raise MisconfigurationException(f"every={every} counts passes, and {pattern!r} has none. Use when=.")
            subscription = self._add(self._handlers, pattern, handler, order, name, this_run)
            subscription.every, subscription.once, subscription.when = passes, once, when
            subscription.durable, subscription.name_only = durable, name_only
            subscription.on_error, subscription.background = on_error, background
            if background:
                self.background.note_loop(subscription)
            if interval is not None:
                subscription._interval = self.runtime.clock.add(f"{subscription.name} on {pattern}", interval)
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
                subscription._removed = True
                if subscription._interval is not None:
                    self.runtime.clock.remove(subscription._interval)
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
            subscription.sum_up_errors()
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
        return {**self.__dict__, "lock": None, "current": None, "table_in_use": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, lock=threading.RLock())


def _matches(name: str, pattern: str) -> bool:
    return name == pattern or ("." in name and fnmatchcase(name, pattern))
