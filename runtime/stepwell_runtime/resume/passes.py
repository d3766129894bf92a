"""The passes that are open when a run is interrupted, and which of them a resume repeats."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from stepwell_runtime.fsm.machine import Machine


@dataclass(frozen=True)
class InterruptedPass:
    """A pass that a resume enters again."""

    reached: str = "started"
    #: If so, the pass is only finished. Otherwise it is repeated from `ready`.
    work_was_done: bool = False
    #: The listeners that had yet to hear of `reached`, and whether all of them are durable.
    missed: tuple[str, ...] = ()
    durable: bool = True


def open_passes(open_machines: list[Machine], raised: bool = False) -> list[dict[str, Any]]:
    """The passes that a resume would enter again, outermost first, as plain data.

    If a signal is being sent, the last entry names in `missed` who is yet to hear it, and says in `durable` whether
    all of those are durable. A handler that `raised` has not heard it; one that is merely saving has.
    """
    passes = []
    for machine in open_machines:
        entry: dict[str, Any] = {"machine": machine.name, "reached": machine.state, "missed": None, "durable": True}
        if machine.resumable:
            passes.append(entry)
        if (waiting := machine.yet_to_hear(raised)) is not None:
            entry["missed"], entry["durable"] = waiting
            entry["raised_by"] = next(iter(entry["missed"]), None) if raised else None
            break  # What a handler has opened is the handler's own business.
    return passes


def interrupted_passes(position: dict[str, Any], machines: dict[str, Machine]) -> dict[str, InterruptedPass]:
    """The one rule for resuming: a pass whose work was committed is finished, and any other is repeated."""
    found = {}
    for entry in position["open"]:
        name, reached = entry["machine"], entry["reached"]
        # Loops and batches commit before `processed`. A step may be only a part of a unit that is still open.
        committed = position["unit"] is None or (name in machines and machines[name].kind != "step")
        done = committed and reached in ("processed", "completed")
        found[name] = InterruptedPass(reached, done, tuple(entry["missed"] or ()), entry["durable"])
    return found
