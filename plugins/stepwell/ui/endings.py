"""How a run ended, as its socket tells. That is all there is for a run without a record."""

from __future__ import annotations

import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from stepwell.history.summary import is_echo
from stepwell.remote import NoAnswer, RemoteError, RunAddress, ask
from stepwell.remote.stack import telling_line
from stepwell.storage.blocks import is_alive

_OUTCOMES = {"completed": "finished", "suspended": "stopped", "failed": "failed"}
_WAIT_SECONDS = 3600.0


def last_snapshot(run: RunAddress) -> dict[str, Any] | None:
    """Waits for the run to end. `None` if its process died, and a `RemoteError` if there is no telling."""
    while True:
        try:
            with suppress(NoAnswer):
                snapshot = ask(run, "snapshot", _WAIT_SECONDS, at_end=True)
                if snapshot["machines"]["run"]["state"] in _OUTCOMES:
                    return snapshot
        except RemoteError as error:
            time.sleep(0.2)  # A dying process closes its sockets a moment before it is gone.
            if isinstance(error.__context__, ConnectionResetError) and not is_alive(run.pid):
                return None
            raise


def ending_of(snapshot: dict[str, Any], killed: bool = False) -> dict[str, Any]:
    """The fields of a record's `Ending` that a snapshot has. One from before the end needs an exception."""
    place = {"rank": snapshot.get("rank", 0), "step": snapshot.get("global_step", 0)}
    exception, stack = snapshot.get("exception") or "", snapshot.get("exception_stack") or []
    if exception.startswith(("KeyboardInterrupt", "SystemExit")):
        return {**place, "outcome": "stopped", "reason": exception.partition("\n")[0]}
    if exception:
        return {**place, "outcome": "failed", "exception": exception, "stack": stack, "line": telling_line(stack)}
    if killed:
        return {**place, "outcome": "killed", "reason": "its process went without a word"}
    return {**place, "outcome": _OUTCOMES[snapshot["machines"]["run"]["state"]]}


def cause(endings: Sequence[dict[str, Any]]) -> dict[str, Any] | None:
    """Among the ranks' endings, one with an error of its own, or else one that was killed."""

    def order(ending: dict[str, Any]) -> tuple[bool, ...]:
        error = ending.get("exception", "")
        own = bool(error) and not is_echo(error) and "DeadlockDetected" not in error
        return not own, ending["outcome"] != "killed", not error

    return min(endings, key=order, default=None)
