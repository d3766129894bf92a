"""The commands that the plugin and a handle have in common."""

from __future__ import annotations

import concurrent.futures
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from stepwell.control.session import Session
from stepwell_runtime.api import MisconfigurationException, Subscription

_Result = TypeVar("_Result")


class Commands:
    """All of these are safe in any thread. On the training thread itself none of them waits."""

    _session: Session

    @property
    def paused(self) -> bool:
        """Whether the training thread is held."""
        return self._session.held

    @property
    def pausing(self) -> bool:
        """Whether the run is on its way to a hold that was asked for."""
        return self._session.pausing

    def pause(self, timeout: float | None = None) -> bool:
        """Holds the run between two batches, and returns true then; false if it ended or was resumed first.

        After `timeout` seconds it raises `TimeoutError`, and the request stands.
        """
        return self._until_held(timeout, Session.pause)

    def step(self, n: int = 1, timeout: float | None = None) -> bool:
        """Lets `n` more batches finish, and then is like `pause`. In a `fit`, only training batches count."""
        return self._until_held(timeout, lambda session: session.step(n))

    def wait_for_pause(self, timeout: float | None = None) -> bool:
        """Waits for a hold without asking for one, as for a breakpoint. False if the run ended first."""
        return self._until_held(timeout, Session.next_hold)

    def resume(self) -> None:
        """Lets the run go on, and withdraws a pause or a step that is still to come."""
        self._session.resume()

    def stop(self) -> None:
        """Asks the run to leave after the present batch, so that it can be resumed. Doesn't wait for that."""
        self._session.stop()

    def call(self, fn: Callable[[Any], _Result], *, all_ranks: bool = False) -> Future[_Result]:
        """Runs `fn(trainer)` on the training thread: where it's held, or else between the next two batches.

        Generators, the modules' modes and the gradient mode are put back afterwards. The future gets the result,
        what `fn` raised, or `RunEnded`. With `all_ranks`, every rank runs a pickled copy of `fn`, at the same step.
        """
        return self._session.call(fn, all_ranks)

    def break_at(self, pattern: str, when: Callable[[Any], Any] | None = None) -> Subscription:
        """Holds the run at each signal that matches, if `when(event)`, until the subscription is removed.

        With several ranks it calls `pause` there instead, so the hold comes between two batches.
        """
        return self._session.break_at(pattern, when)

    def _until_held(self, timeout: float | None, ask: Callable[[Session], Future[bool]]) -> bool:
        session = self._session
        limit = seconds(timeout)
        future = ask(session)
        if session.on_training_thread:
            return session.held
        if not concurrent.futures.wait([future], limit).done:
            raise self._late("held", timeout)
        return future.result()

    def _late(self, wanted: str, timeout: float | None) -> TimeoutError:
        where = " > ".join(each.name for each in self._session.runtime.active_machines())
        return TimeoutError(f"The run wasn't {wanted} within {timeout} s, and is in {where or 'its end'}. Wait longer.")


def seconds(timeout: float | None) -> float | None:
    if timeout is None:
        return None
    if isinstance(timeout, bool) or not isinstance(timeout, int | float) or not timeout >= 0:
        raise MisconfigurationException(f"{timeout=} isn't a time. Give seconds, from 0, or None for no limit.")
    return timeout if timeout < threading.TIMEOUT_MAX else None
