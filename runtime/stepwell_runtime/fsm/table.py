"""The states that every machine has, and all moves between them.

One *pass* of a machine does one piece of work, such as a batch:

    ready       the input is at hand, and subscribers may still change it
    started     the work begins
    processed   the work is done
    completed   everybody has seen the result

An exception leaves the open passes `failed`. A suspension or a rewind leaves them `suspended`.
"""

from __future__ import annotations

import warnings
from typing import Any

with warnings.catch_warnings():  # Importing it adds a warning filter to the whole process.
    import transitions as transitions

ACTIVE = ("ready", "started", "processed")
SIGNALLED = (*ACTIVE, "completed", "failed", "suspended")
AT_REST = ("idle", "completed", "failed", "suspended")

MOVES: list[list[Any]] = [
    ["ready", AT_REST, "ready"],
    ["start", "ready", "started"],
    ["process", "started", "processed"],
    ["complete", "processed", "completed"],
    # A pass is open until its `completed` has been heard by all, so a handler can still fail it there.
    ["fail", (*ACTIVE, "completed"), "failed"],
    ["suspend", (*ACTIVE, "completed"), "suspended"],
    # A resume gives each machine the state that was saved, and takes up a pass whose work was done where it stopped.
    *([f"restore_{state}", AT_REST, state] for state in AT_REST),
    *([f"resume_{state}", ("failed", "suspended"), state] for state in ("processed", "completed")),
    # For the copy of a runtime that was made in the middle of a pass.
    ["abandon", ACTIVE, "idle"],
]


def new_table() -> transitions.Machine:
    """A table that has no models yet."""
    moves = [[name, source if isinstance(source, str) else list(source), dest] for name, source, dest in MOVES]
    states = ["idle", *SIGNALLED]
    return transitions.Machine(model=None, states=states, initial="idle", auto_transitions=False, transitions=moves)


class Destinations(dict[str, str]):
    """Where one move leads from each state. A stock trigger takes as long as 40 lookups in this."""

    def __init__(self, move: str, destinations: dict[str, str]) -> None:
        super().__init__(destinations)
        self.move = move

    def __missing__(self, state: str) -> str:
        raise transitions.MachineError(f"A machine can't {self.move} while it is {state}, only from {list(self)}.")

    def then(self, second: Destinations) -> Destinations:
        """This move and `second` as one, for when nobody hears the state between them."""
        return Destinations(self.move, {source: second[middle] for source, middle in self.items()})


def _compile(table: transitions.Machine) -> dict[str, Destinations]:
    return {
        move: Destinations(move, {str(each.source): str(each.dest) for each in table.get_transitions(move)})
        for move in table.events
    }


#: What the machines move by until somebody asks for their runtime's own table.
COMPILED = _compile(new_table())
