"""The two signals of a meeting, at which the ranks of a run tell each other what they want."""

from __future__ import annotations

from typing import Any

from stepwell_runtime.api import Event, Runtime, Sender


class VoteEvent(Event[Sender]):
    """At "vote", subscribers add their own keys to this rank's `ballot`. At "voted", `ballots` has every rank's."""

    __slots__ = ()
    ballot: dict[str, Any]
    ballots: list[dict[str, Any]]


def declare_votes(runtime: Runtime) -> None:
    """Lets a plugin subscribe to the signals, whether or not a strategy will send them."""
    for name in ("vote", "voted"):
        runtime.bus.declare(name, VoteEvent)
