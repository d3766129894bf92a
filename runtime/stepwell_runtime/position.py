"""Where a run is, as plain data, and how it gets back there. This is all that the core knows about resume.

At any moment a run is either inside a *unit*, which an interruption would have to repeat, or between units, where it
can go on from the state as it stands. A loop calls `begin` where a unit starts, and sets `unit` to `None` as soon as
its work is done for good. A unit that starts inside another, before anything is done for good, is part of it.

After `seek`, the loops re-enter the open passes and skip what is done. When they arrive at the saved place, the
signal "resumed" goes out: that is the moment to put back generators and whatever else the way in has changed.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from stepwell_runtime.events import Event, RestorePointEvent
from stepwell_runtime.machine import Machine, open_passes

if TYPE_CHECKING:
    from stepwell_runtime.loops.loop import Loop
    from stepwell_runtime.runtime import Runtime

Position = dict[str, Any]

#: Stands for whichever unit comes first, in the position of a run whose loop hasn't begun.
FIRST_UNIT = "*"


class Tracker:
    """`trainer.tracker`: follows the loops through their units."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        #: The unit that an interruption now would repeat.
        self.unit: str | None = None
        #: Why no repeat could undo what the unit has done so far.
        self.torn: str | None = None
        #: The position that was sought, until the loops have arrived there.
        self.target: Position | None = None
        self._held: Position | None = None
        self._begun = False
        self._restore_point = runtime.bus.declare("restore_point", RestorePointEvent)
        self._resumed = runtime.bus.declare("resumed", Event)

    @property
    def watched(self) -> bool:
        """Whether anybody keeps restore points, so that it's worth noting where the loaders are before each batch."""
        return bool(self._restore_point.listeners) and self._held is None

    def reset(self) -> None:
        self.unit = self.torn = self.target = self._held = None
        self._begun = False
        self._runtime.bus.interruption = None
        for machine in self._runtime.bus.machines.values():
            machine.cut = None

    def begin(self, unit: str) -> None:
        """Starts a unit. Call it only when `self.unit` is `None`."""
        if self._held is not None:
            return
        if self.target is not None:
            if self.target["unit"] not in (unit, FIRST_UNIT):
                return
            self.arrive()
        self._begun, self.unit, self.torn = True, unit, None
        if self._restore_point.listeners:
            self._restore_point.announce((unit,))

    def reentered(self, machine: Machine) -> None:
        """Says that `machine` is back in the state that it had reached. If it's the innermost, this is the place."""
        if self.target is not None and self.target["unit"] is None and self.target["innermost"] == machine.name:
            self.arrive()

    def arrive(self) -> None:
        if self.target is not None:
            self._resumed.announce(())
            self._begun, self.target = True, None

    @contextmanager
    def aside(self, root: Loop) -> Iterator[None]:
        """For passes that must leave no trace: the position stays as it is, and counters are put back."""
        held, unit = self.position(root), self.unit
        self._held = held
        try:
            yield
        finally:
            for name, described in held["machines"].items():
                machine = self._runtime.bus.machines[name]
                if machine.resumable and not machine.is_open:
                    machine.seek({**described, "state": machine.state, "reached": machine.reached}, None)
            self._seek_loops(root, held)
        # After a failure the position stays held, since nothing that counts has happened since.
        self._held, self.unit = None, unit

    def position(self, root: Loop) -> Position:
        if (fixed := self.target or self._held) is not None:
            return fixed
        runtime = self._runtime
        passes, interrupted = self._open_passes()
        last = passes[-1] if passes else None
        # Only those who have yet to hear of a completed batch could want it fetched again.
        batch_done = bool(
            last and last["machine"].endswith("_batch") and last["reached"] == "completed" and last["durable"]
        )
        return {
            "machines": {name: machine.describe() for name, machine in runtime.bus.machines.items()},
            "open": passes,
            "innermost": last["machine"] if last else root.name,
            "unit": self.unit if self._begun else FIRST_UNIT,
            "torn": self.torn,
            "epoch": runtime.current_epoch,
            "global_step": runtime.global_step,
            # A finished run may be continued on purpose, so only an interrupted one keeps its request to stop.
            "should_stop": interrupted and runtime.should_stop,
            "loops": {path: loop.position() for path, loop in root.walk()},
            "optimization": runtime.optimization.position(),
            "data": runtime.data.position(batch_done),
        }

    def seek(self, root: Loop, position: Position) -> None:
        runtime = self._runtime
        cuts = {entry["machine"]: entry for entry in position["open"]}
        for _, loop in root.walk():
            # The root always restarts. Any other loop that wasn't running begins its next pass afresh.
            loop.restarting = loop is root or loop.machine.name in cuts
        self._seek_loops(root, position)
        for name, machine in runtime.bus.machines.items():
            if machine.resumable and not machine.is_open:
                machine.seek(position["machines"].get(name), cuts.get(name))
        runtime.current_epoch, runtime.global_step = position["epoch"], position["global_step"]
        runtime.should_stop = position["should_stop"]
        runtime.optimization.seek(position["optimization"])
        runtime.data.seek(position["data"])
        self.unit, self.target = None, position

    @staticmethod
    def _seek_loops(root: Loop, position: Position) -> None:
        for path, loop in root.walk():
            if path in position["loops"]:
                loop.seek(position["loops"][path])

    def _open_passes(self) -> tuple[list[dict[str, Any]], bool]:
        bus = self._runtime.bus
        if bus.interruption is not None:
            _, since, passes = bus.interruption
            loops = [machine for machine in bus.machines.values() if machine.resumable]
            # If a loop has moved on since, then somebody caught that exception.
            if all(machine.since < since or machine.state in ("failed", "suspended") for machine in loops):
                return passes, True
        return open_passes(bus.machines.values()), False
