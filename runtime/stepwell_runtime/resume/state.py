"""Where a run is, as plain data, and how it gets back there. This is all that the core knows about resuming.

At any moment a run is either inside a *unit*, which an interruption would have to repeat, or between units, where it
can go on from the state as it stands. A unit lasts from `begin_unit` until a machine's `commit`. One that would begin
inside another is part of it.

After `seek`, the loops enter the open passes again and skip what is done. When they arrive at the saved place, the
signal "resumed" goes out: that is the moment to put back generators and whatever else the way in has changed.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

from stepwell_runtime.bus.events import Event, RestorePointEvent, RewindEvent
from stepwell_runtime.errors import Rewind, Suspension
from stepwell_runtime.resume.asynchronous import asynchronous_origin
from stepwell_runtime.resume.passes import interrupted_passes, open_passes

if TYPE_CHECKING:
    from stepwell_runtime.bus.bus import Bus
    from stepwell_runtime.fsm.machine import Machine
    from stepwell_runtime.loops.loop import Loop

Position = dict[str, Any]

#: Stands for whichever unit comes first, in the position of a run whose loop hasn't begun.
FIRST_UNIT = "*"


class Interruption(NamedTuple):
    """The exception that is leaving the loops, and the passes that were open when it was raised."""

    exception: BaseException
    passes: list[dict[str, Any]]
    #: Why a resume from there may differ from an unbroken run, although the weights are sound.
    inexact: str | None = None


class ResumeState:
    """Follows the loops through their units."""

    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        #: The unit that an interruption now would repeat.
        self.unit: str | None = None
        #: Why no repeat could undo what the unit has done so far.
        self.torn: str | None = None
        self.interruption: Interruption | None = None
        #: The position that was sought, until the loops have arrived there.
        self.target: Position | None = None
        #: The rewind that has been asked for, and the one whose point the loops are on their way to.
        self.rewind: Rewind | None = None
        self.rewinding: Rewind | None = None
        self._held: Position | None = None
        self._begun = self._unit_is_new = False
        self._restore_point = bus.declare("restore_point", RestorePointEvent)
        self._interrupted = bus.declare("interrupted", Event)
        self._resumed = bus.declare("resumed", Event)
        self._rewound = bus.declare("rewound", RewindEvent)

    @property
    def keeps_restore_points(self) -> bool:
        """Whether anybody keeps them, so that it's worth noting where the loaders are before each batch."""
        return bool(self._restore_point.listeners) and self._held is None

    def reset(self) -> None:
        self.unit = self.torn = self.interruption = self.target = self.rewind = self.rewinding = self._held = None
        self._begun = self._unit_is_new = False
        self.forget_interrupted_passes()

    def forget_interrupted_passes(self) -> None:
        for machine in self._bus.machines.values():
            machine.await_pass(None)

    # Going forward.

    def begin_unit(self, unit: str) -> None:
        if self.unit is not None or self._held is not None:
            return
        if self.target is not None:
            if self.target["unit"] not in (unit, FIRST_UNIT):
                return
            self.arrive()
        self._begun, self._unit_is_new, self.unit, self.torn, self.interruption = True, True, unit, None, None
        if self._restore_point.listeners:
            self._restore_point.announce((unit,))
        self._unit_is_new = False

    def tear_between_units(self, reason: str) -> None:
        if self.unit is None:
            self.torn = self.torn or reason

    def note_interruption(self, exception: BaseException, leaving: Machine) -> None:
        """Keeps the open passes as they are before the first of the loops' machines is left."""
        if not leaving.resumable or _is_passing(self.interruption and self.interruption.exception, exception):
            return
        passes = open_passes(self._bus.open_machines, raised=True)
        self.interruption = Interruption(exception, passes, self._judge(exception, leaving))
        self._interrupted.announce(())

    def _judge(self, exception: BaseException, leaving: Machine) -> str | None:
        """Marks the state as torn, or says why it is inexact, if a signal handler has raised at a bad moment."""
        # Inside a unit the moment doesn't matter, since all of the unit is repeated.
        origin = None if self.unit is not None or isinstance(exception, Suspension) else asynchronous_origin(exception)
        if origin is None:
            return None
        kind, handler = type(exception).__name__, leaving.hearing
        if not origin.left_the_core:
            self.tear_between_units(f"a {kind} had come while the loops were recording a step")
        # Our own signal handlers let a durable handler finish, unless it is only waiting.
        elif handler is not None and not (handler.durable and origin.raised_by.startswith("stepwell.")):
            return f"a {kind} had cut {handler.name} short, which now runs again"
        return None

    def is_undoing(self, exception: BaseException) -> bool:
        """Whether a rewind is to take the place of failing with `exception`."""
        return self.rewind is not None and _is_passing(self.rewind.instead_of, exception)

    @contextmanager
    def aside(self, root: Loop) -> Iterator[None]:
        """For passes that must leave no trace: the position stays as it is, and counters are put back."""
        held, unit = self.position(root), self.unit
        self._held = held
        try:
            yield
        finally:
            for name, described in held["machines"].items():
                machine = self._bus.machines[name]
                if machine.resumable and not machine.is_open:
                    machine.seek({**described, "state": machine.state, "reached": machine.reached}, None)
            _seek_loops(root, held)
        # After a failure the position stays held, since nothing that counts has happened since.
        self._held, self.unit = None, unit

    def position(self, root: Loop) -> Position:
        if (fixed := self.target or self._held) is not None:
            return fixed
        runtime, machines, interruption = self._bus.runtime, self._bus.machines, self.interruption
        passes = open_passes(self._bus.open_machines) if interruption is None else interruption.passes
        last = passes[-1] if passes else None
        # Only those who have yet to hear of a completed batch could want it fetched again.
        batch_done = bool(
            last and machines[last["machine"]].kind == "batch" and last["reached"] == "completed" and last["durable"]
        )
        return {
            "machines": {name: machine.describe() for name, machine in machines.items()},
            "open": passes,
            "innermost": last["machine"] if last else root.name,
            "unit": self.unit if self._begun else FIRST_UNIT,
            # Its restore point may be only half taken, and isn't needed.
            "unit_is_new": self._unit_is_new,
            "torn": self.torn,
            "inexact": interruption and interruption.inexact,
            "epoch": runtime.current_epoch,
            "global_step": runtime.global_step,
            # A finished run may be continued on purpose, so only an interrupted one keeps its request to stop.
            "should_stop": interruption is not None and runtime.should_stop,
            "loops": {path: loop.position() for path, loop in root.walk()},
            "optimization": runtime.optimization.position(),
            "data": runtime.data.position(batch_done),
            **runtime.clock.position(),
        }

    # Going back.

    def seek(self, root: Loop, position: Position) -> None:
        runtime, machines = self._bus.runtime, self._bus.machines
        interrupted = interrupted_passes(position, machines)
        for _, loop in root.walk():
            # The root always restarts. Any other loop that wasn't running begins its next pass afresh.
            loop.restarting = loop is root or loop.machine.name in interrupted
        _seek_loops(root, position)
        for name, machine in machines.items():
            if machine.resumable and not machine.is_open:
                machine.seek(position["machines"].get(name) or machine.describe(), interrupted.get(name))
        runtime.current_epoch, runtime.global_step = position["epoch"], position["global_step"]
        runtime.should_stop = position["should_stop"]
        runtime.optimization.seek(position["optimization"])
        runtime.data.seek(position["data"])
        runtime.clock.seek(position)
        self.unit, self.target = None, position

    def reentered(self, machine: Machine) -> None:
        """Says that `machine` is back in the state that it had reached. If it's the innermost, this is the place."""
        if self.target is not None and self.target["unit"] is None and self.target["innermost"] == machine.name:
            self.arrive()

    def arrive(self) -> None:
        if self.target is not None:
            self._resumed.announce(())
        rewind, self.rewinding = self.rewinding, None
        if rewind is not None:
            self._rewound.announce((rewind.point,))
        if self.target is not None:
            self._begun, self.target = True, None

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "interruption": None, "rewind": None, "rewinding": None}


def _is_passing(known: BaseException | None, exception: BaseException) -> bool:
    return known is not None and known in (exception, exception.__context__)


def _seek_loops(root: Loop, position: Position) -> None:
    for path, loop in root.walk():
        if path in position["loops"]:
            loop.seek(position["loops"][path])
