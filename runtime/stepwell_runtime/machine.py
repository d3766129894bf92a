"""The state machine that every loop, phase and step is. This is the only place where a state changes.

One *pass* of a machine does one piece of work, such as a batch:

    ready       the input is at hand, and subscribers may still change it
    started     the work begins
    processed   the work is done
    completed   everybody has seen the result

An exception leaves the open passes `failed`, and `Runtime.suspend()` leaves them `suspended`, innermost first.
A move sets the state and its time, counts, and sends the signal "<machine>.<state>" if anybody listens.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable
from functools import partial
from time import perf_counter
from typing import TYPE_CHECKING, Any

from stepwell_runtime.errors import Suspension, note_later_errors
from stepwell_runtime.progress import Odometer, Progress
from stepwell_runtime.sender import Sender
from stepwell_runtime.visibility import handed_out, internal

with warnings.catch_warnings():  # Importing it adds a warning filter to the whole process.
    import transitions

if TYPE_CHECKING:
    from stepwell_runtime.bus import Bus, Signal
    from stepwell_runtime.events import Fields

ACTIVE = ("ready", "started", "processed")
SIGNALLED = (*ACTIVE, "completed", "failed", "suspended")


class _Destinations(dict[str, str]):
    """Where one move leads from each state."""

    def __init__(self, move: str) -> None:
        self.move = move

    def __missing__(self, state: str) -> str:
        raise transitions.MachineError(f"A machine can't {self.move} while it is {state}, only from {list(self)}.")


class _Move(transitions.Event):
    """A move without conditions or callbacks, which is therefore one lookup. A stock one costs 40 times as much."""

    def __init__(self, name: str, machine: transitions.Machine) -> None:
        super().__init__(name, machine)
        self.destinations = _Destinations(name)

    def add_transition(self, transition: transitions.Transition) -> None:
        super().add_transition(transition)
        self.destinations[str(transition.source)] = str(transition.dest)


class _Table(transitions.Machine):
    event_cls = _Move


TABLE = _Table(
    model=None,
    states=["idle", *SIGNALLED],
    initial="idle",
    auto_transitions=False,
    transitions=[
        ["ready", ["idle", "completed", "failed", "suspended"], "ready"],
        ["start", "ready", "started"],
        ["process", "started", "processed"],
        ["complete", "processed", "completed"],
        # A pass is open until its `completed` has been heard by all, so a handler can still fail it there.
        ["fail", [*ACTIVE, "completed"], "failed"],
        ["suspend", [*ACTIVE, "completed"], "suspended"],
    ],
)
_READY, _START, _PROCESS, _COMPLETE, _FAIL, _SUSPEND = (move.destinations for move in TABLE.events.values())  # type: ignore[attr-defined]


def _both(first: _Destinations, second: _Destinations) -> _Destinations:
    """Two moves with nobody to hear the state between them."""
    both = _Destinations(first.move)
    both.update({source: second[middle] for source, middle in first.items()})
    return both


_BEGIN, _FINISH = _both(_READY, _START), _both(_PROCESS, _COMPLETE)


@handed_out
class Machine(Sender):
    """A model of `TABLE`. Get one from `Runtime.machine`, and drive it with `run`, or `begin` and `finish`."""

    def __init__(self, name: str, bus: Bus, signals: dict[str, Signal], fields: Fields) -> None:
        super().__init__(bus, signals, fields)
        self.name = name
        self.state = "idle"
        #: When the state was entered, by `time.perf_counter`.
        self.since = perf_counter()
        #: The state that a failed or suspended pass had got to.
        self.reached: str | None = None
        #: Whether a resume re-enters this machine's open pass. True of the loops' machines.
        self.resumable = False
        #: After `seek`, the pass that is waiting to be re-entered, as `open_passes` describes it.
        self.cut: dict[str, Any] | None = None
        self._odometer = Odometer()
        self._own_progress = self.progress = Progress()
        self.count_in(self._own_progress)

    # A pass. These two run nine times on every batch, so they look for listeners before anything else.

    def begin(self, work: Callable[..., Any], *args: Any) -> Any:
        """Moves to `ready` and `started`, and returns the result of `work(*args)` within the wrappers."""
        if self._start_is_heard or self.cut is not None:
            return self._begin_aloud(work, args)
        self.state = _BEGIN[self.state]
        self.since = perf_counter()
        self._odometer.begun += 1
        try:
            return work(*args) if args else work()
        except BaseException as exception:
            self.leave(exception)
            raise

    def finish(self, between: Callable[[], None] | None = None) -> None:
        """Moves to `processed`, calls `between`, and moves to `completed`."""
        try:
            if self._on_processed or between:
                self._process_aloud(between)
            else:
                self.state = _FINISH[self.state]
                self._odometer.worked += 1
            self.since = perf_counter()
            if self._on_completed:
                self._send(self._signals["completed"], self._on_completed)
        except BaseException as exception:
            self.leave(exception)
            raise

    def _begin_aloud(self, work: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        if self.cut is not None:
            return self._begin_again(work, args)
        self.state = _READY[self.state]
        self.since = perf_counter()
        self._odometer.begun += 1
        try:
            if self._on_ready:
                self._odometer.unstarted += 1
                self._send(self._signals["ready"], self._on_ready)
                self._odometer.unstarted -= 1
                self.since = perf_counter()
            self.state = _START[self.state]
            if self._on_started:
                self._send(self._signals["started"], self._on_started)
            if self.wrappers:
                return self._wrapped(work, args)
            return work(*args) if args else work()
        except BaseException as exception:
            self.leave(exception)
            raise

    def _process_aloud(self, between: Callable[[], None] | None) -> None:
        self.state = _PROCESS[self.state]
        self.since = perf_counter()
        self._odometer.worked += 1
        self._odometer.uncompleted += 1
        if self._on_processed:
            self._send(self._signals["processed"], self._on_processed)
        if between is not None:
            between()
        self._odometer.uncompleted -= 1
        self.state = _COMPLETE[self.state]

    def run(self, work: Callable[..., Any], *args: Any) -> Any:
        """One whole pass around `work(*args)`, whose result it returns."""
        result = self.begin(work, *args)
        self.finish()
        return result

    @internal
    def leave(self, exception: BaseException) -> None:
        """Ends the open pass, and first any still open inside it, as `failed` or, for a `Suspension`, `suspended`."""
        if not self.is_open:
            return
        bus, since = self.bus, self.since
        if bus.interruption is None or bus.interruption[0] not in (exception, exception.__context__):
            bus.interruption = (exception, perf_counter(), open_passes(bus.machines.values(), raised=True))
        for inner in reversed(active(bus.machines.values())):
            if inner.since > since:
                inner.leave(exception)
        suspending = isinstance(exception, Suspension)
        self.reached, self._hearing = self.state, None
        self.state = (_SUSPEND if suspending else _FAIL)[self.state]
        self.since = perf_counter()
        errors = self._send_to_all(self._signals[self.state], exception)
        if errors and suspending:
            raise errors[0]
        note_later_errors(exception, errors)

    @internal
    def run_regardless(
        self, work: Callable[[], None], between: Callable[[], None], exception: BaseException | None
    ) -> None:
        """A pass for cleaning up after `exception`, if any: nothing that raises keeps the rest from running."""
        errors: list[BaseException] = []
        steps: dict[str, Callable[[], Any]] = {
            "started": partial(self._wrapped, work, ()) if self.wrappers else work,
            "processed": between,
        }
        for move in (_READY, _START, _PROCESS, _COMPLETE):
            self._move(move)
            errors += self._send_to_all(self._signals[self.state], exception)
            try:
                if self.state in steps:
                    steps[self.state]()
            except BaseException as error:
                errors.append(error)
        if errors and (exception is None or isinstance(exception, Suspension)):
            note_later_errors(errors[0], errors[1:])
            raise errors[0]
        if exception is not None:
            note_later_errors(exception, errors)

    # Resuming.

    @property
    @internal
    def worked(self) -> bool:
        """Whether the pass that is waiting to be resumed had its work done, so that `go_on` must be used."""
        return self.cut is not None and self.cut["reached"] in ("processed", "completed")

    @internal
    def go_on(self, arrive: Callable[[Machine], None], between: Callable[[], None] | None = None) -> None:
        """Finishes a pass that was cut at `processed` or `completed`, beginning with those who missed that signal."""
        assert self.cut is not None
        cut, self.cut = self.cut, None
        self.state, self.since, self._resumed = cut["reached"], perf_counter(), True
        try:
            arrive(self)
            self._send_to_those_named(self.state, cut["missed"] or ())
            if self.state == "processed":
                if between is not None:
                    between()
                self._move(_COMPLETE)
                self._send(self._signals["completed"], self._on_completed)
        except BaseException as exception:
            self.leave(exception)
            raise
        finally:
            self._resumed = False

    @internal
    def describe(self) -> dict[str, Any]:
        """The state and the counters, as plain data."""
        return {
            "state": self.state,
            "reached": self.reached if self.state in ("failed", "suspended") else None,
            "total": self.total.state_dict(),
            "current": self.current.state_dict(),
        }

    @internal
    def seek(self, described: dict[str, Any] | None, cut: dict[str, Any] | None) -> None:
        """Takes over what `describe` returned. A pass that was open then waits, as `cut`, to be re-entered."""
        self.cut = cut
        if described is not None:
            self.state, self.reached = described["state"], described["reached"]
            self._own_progress.load_state_dict({key: described[key] for key in ("total", "current")})
        if cut is not None and self.state != "failed":
            self.state, self.reached = "suspended", cut["reached"]
        elif self.state in ACTIVE:
            self.state = "idle"

    # Counting.

    @internal
    def count_in(self, progress: Progress) -> None:
        """Moves the counters of a loop's `progress` from now on."""
        self.progress.follow(Odometer())
        progress.follow(self._odometer)
        self.progress, self.total, self.current = progress, progress.total, progress.current

    @internal
    def forget_attempt(self, progress: Progress) -> None:
        """Lowers `progress.current` to the completed passes, unless the interrupted one will go on."""
        if not self.worked:
            progress.current.set(progress.current.completed)

    @property
    def seconds(self) -> float:
        """How long the machine has been in its state."""
        return -self.since + perf_counter()

    @property
    def is_open(self) -> bool:
        return self.state in ACTIVE or (self.state == "completed" and self._hearing is not None)

    def _begin_again(self, work: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        self.cut, self._resumed = None, True
        try:
            return self.begin(work, *args)
        finally:
            self._resumed = False

    def _move(self, move: _Destinations) -> None:
        self.state, self.since = move[self.state], perf_counter()
        for tally in (self.total, self.current):
            setattr(tally, self.state, getattr(tally, self.state) + 1)

    def __repr__(self) -> str:
        return f"<Machine {self.name} {self.state}>"


def active(machines: Iterable[Machine]) -> list[Machine]:
    """The machines with an open pass, outermost first. An outer one doesn't move while an inner one is open."""
    return sorted((machine for machine in list(machines) if machine.is_open), key=lambda machine: machine.since)


def open_passes(machines: Iterable[Machine], raised: bool = False) -> list[dict[str, Any]]:
    """The passes that a resume would re-enter, outermost first, as plain data.

    If a signal is being sent, the last entry names in `missed` who is yet to hear it, and says in `durable` whether
    all of those are durable. A handler that `raised` has not heard it; one that is merely saving has.
    """
    passes = []
    for machine in active(machines):
        entry: dict[str, Any] = {"machine": machine.name, "reached": machine.state, "missed": None, "durable": True}
        if machine.resumable:
            passes.append(entry)
        if machine._hearing is not None:
            entry["missed"], entry["durable"] = machine._yet_to_hear(machine.state, raised)
            entry["raised_by"] = next(iter(entry["missed"]), None) if raised else None
            break  # What a handler has opened is the handler's own business.
    return passes
