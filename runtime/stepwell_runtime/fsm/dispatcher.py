"""The side of a machine that faces the bus: it sends the signals, and knows how far one has got."""

from __future__ import annotations

from collections.abc import Callable, Collection
from functools import partial
from typing import TYPE_CHECKING, Any

from stepwell_runtime.bus.events import Fields
from stepwell_runtime.errors import Suspension
from stepwell_runtime.fsm.progress import COUNTED
from stepwell_runtime.visibility import internal

if TYPE_CHECKING:
    from stepwell_runtime.bus.bus import Bus
    from stepwell_runtime.bus.events import Event
    from stepwell_runtime.bus.signal import Signal
    from stepwell_runtime.bus.subscription import Subscription

#: A subscription, and the call that serves it.
Listener = tuple["Subscription", Callable[["Event"], Any]]


class Dispatcher:
    """The base of `Machine`. It changes no state."""

    state: str

    def __init__(self, bus: Bus, signals: dict[str, Signal], fields: Fields) -> None:
        self.bus = bus
        #: Where this machine's events take their fields from.
        self.fields = fields
        #: What `Bus.around` has put around the work, innermost first.
        self.wrappers: tuple[Callable[[Any, Any], Any], ...] = ()
        self._signals = signals
        #: While a signal is being sent: who is to hear it, and who is hearing it now.
        self._listeners: tuple[Listener, ...] = ()
        self._hearing: Subscription | None = None
        self._resumed = False
        self.refresh()

    @internal
    def refresh(self) -> None:
        """Takes over the signals' listeners, so that a move which nobody hears needn't look at its signal."""
        signals = self._signals
        self._on_ready, self._on_started = signals["ready"].listeners, signals["started"].listeners
        self._on_processed, self._on_completed = signals["processed"].listeners, signals["completed"].listeners
        self._table = table = self.bus.table_in_use
        self._start_is_heard = bool(self._on_ready or self._on_started or self.wrappers or table is not None)
        self._end_is_heard = bool(self._on_processed or self._on_completed or table is not None)

    @internal
    def release(self) -> None:
        """Drops what the last signals referred to: batches, and subscribers that have left since."""
        Fields.__init__(self.fields)
        self._listeners, self._hearing = (), None

    @internal
    def repeat_ready(self, before_order: int) -> None:
        """Lets the subscribers to `ready` below an order prepare the input again, for a pass that is only finished."""
        self._send(self._signals["ready"], tuple(each for each in self._on_ready if each[0].order < before_order))

    @internal
    def call_within_wrappers(self, work: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        signal = self._signals["started"]
        event = signal.new_event(None, signal.read_fields(self.fields), self._resumed)
        call = partial(work, *args)
        for wrapper in self.wrappers:
            call = partial(wrapper, event, call)
        return call()

    def _send(self, signal: Signal, listeners: tuple[Listener, ...]) -> None:
        if signal.is_muted:
            return
        bus = self.bus
        event: Any = signal
        if listeners is not signal.name_only:
            event = signal.new_event(self.fields, signal.read_fields(self.fields), self._resumed)
        outer, self._listeners = bus.current, listeners
        try:
            for subscription, call in listeners:
                bus.current = self._hearing = subscription
                call(event)
        except BaseException as error:
            signal.blame(error)
            raise
        finally:
            bus.current = outer
            if event is not signal:
                event._fields = None
        self._hearing = None

    def _send_to_all(self, signal: Signal, exception: BaseException | None) -> list[BaseException]:
        if signal.is_muted or not signal.listeners:
            return []
        if isinstance(exception, Suspension) and exception.exception is not None:
            # Subscribers hear of what the call will raise, and as the exception being handled.
            frames = exception.exception.__traceback__
            try:
                raise exception.exception from None
            except BaseException as raised:
                return self._send_to_all(signal, raised.with_traceback(frames))
        bus, errors = self.bus, []
        event = signal.new_event(self.fields, signal.read_fields(self.fields), self._resumed)
        event.exception = None if isinstance(exception, Suspension) else exception
        outer = bus.current
        for bus.current, call in signal.listeners:
            try:
                call(event)
            except BaseException as error:
                signal.blame(error)
                errors.append(error)
        bus.current, event._fields = outer, None
        return errors

    @internal
    def yet_to_hear(self, raised: bool) -> tuple[list[str], bool] | None:
        """The names of those whom the signal being sent hasn't reached, and whether all of them are durable."""
        if self._hearing is None:
            return None
        subscriptions = [subscription for subscription, _ in self._listeners]
        waiting = subscriptions[subscriptions.index(self._hearing) + (not raised) :]
        names = [name for name, (each, _) in _named(self._signals[self.state].listeners) if each in waiting]
        return names, all(each.durable for each in waiting)

    @property
    @internal
    def hearing(self) -> Subscription | None:
        """The handler that is hearing this machine's signal."""
        return self._hearing

    def _send_to_those_named(self, state: str, names: Collection[str]) -> None:
        signal = self._signals[state]
        self._send(signal, tuple(each for name, each in _named(signal.listeners) if name in names))

    def __getstate__(self) -> dict[str, Any]:
        copied = {f"_on_{state}": self._signals[state].copied_listeners() for state in COUNTED}
        # The table has given its models methods of its own, and stays behind with its callbacks.
        own = {name: value for name, value in self.__dict__.items() if not isinstance(value, partial)}
        return {**own, **copied, "_listeners": (), "_hearing": None, "_table": None}


def _named(listeners: tuple[Listener, ...]) -> list[tuple[str, Listener]]:
    """Each listener with its name, numbered where several share one."""
    names = [subscription.name for subscription, _ in listeners]
    return [(f"{name}#{names[:at].count(name)}", listeners[at]) for at, name in enumerate(names)]
