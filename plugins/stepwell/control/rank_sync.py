"""How the sessions of a job's ranks come to hold the same commands, and carry them out at the same batch.

A command is first only proposed. It takes effect when a meeting has given it to all ranks.
"""

from __future__ import annotations

import pickle
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Literal, NamedTuple

from stepwell.strategies import Strategy
from stepwell_runtime.api import Event, MisconfigurationException, Runtime

_KEY = "control"

#: "begin paused" is a pause that yields to every other command, since each rank's script asks for it.
Command = Literal["begin paused", "pause", "step", "resume"]


class AllRanksCall(NamedTuple):
    """A function for all ranks. Only on the rank that asked is there anybody who waits for its `future`."""

    pickled: bytes
    future: Future[Any]

    def run(self, runtime: Runtime) -> Any:
        return pickle.loads(self.pickled)(runtime)


def strategy_of(runtime: Runtime) -> Strategy | None:
    """The runtime's strategy, if that has several ranks."""
    return next((each for each in runtime.plugins if isinstance(each, Strategy) and each.world_size > 1), None)


def only_waits(runtime: Runtime) -> bool:
    """Whether this process has the ranks started and waits for them, and trains nothing itself."""
    return bool(getattr(strategy_of(runtime), "only_waits", False))


class RankSync:
    """One rank's side. `propose` is for any thread, and the rest for the training thread."""

    def __init__(self, runtime: Runtime, strategy: Strategy) -> None:
        self._runtime = runtime
        self._strategy = strategy
        #: The calls that all ranks have been given.
        self.calls: deque[AllRanksCall] = deque()
        #: Whether the last meeting heard of a rank that has been told to leave the run.
        self.leaving = False
        self.joined = False
        self._commands: deque[tuple[Command, int]] = deque()
        self._proposed: deque[AllRanksCall] = deque()
        self._met_in: tuple[str, int] | None = None

    @property
    def last_command(self) -> Command | None:
        """The latest of this rank's commands that the others haven't heard yet."""
        return next((command for command, _ in reversed(self._commands.copy())), None)

    @property
    def has_news(self) -> bool:
        return bool(self._commands or self._proposed)

    def propose(self, command: Command, steps: int = 0) -> None:
        self._commands.append((command, steps))
        self.call_meeting()

    def propose_call(self, fn: Callable[[Any], Any], future: Future[Any]) -> None:
        try:
            pickled = pickle.dumps(fn)
        except Exception as error:
            raise MisconfigurationException(
                f"{fn!r} can't be sent to the other ranks: {error}. Give a function from the top level of a module, "
                "or a functools.partial of one."
            ) from None
        future.set_running_or_notify_cancel()  # What the others may have heard of can't be withdrawn.
        self._proposed.append(AllRanksCall(pickled, future))
        self.call_meeting()

    def call_meeting(self) -> None:
        if self.joined:
            self._strategy.call_meeting()

    def meet(self) -> None:
        """A meeting at a signal that all ranks are known to come to."""
        self._strategy.meet("paused")

    def vote(self, event: Any) -> None:
        calls = [each.pickled for each in self._proposed.copy()]
        event.ballot[_KEY] = list(self._commands.copy()), calls, self._runtime.suspension is not None

    def count(self, event: Any, obey: Callable[[Command, int], None]) -> None:
        """Has `obey` hear everybody's commands, in an order that is the same on all ranks."""
        if lacking := [rank for rank, ballot in enumerate(event.ballots) if _KEY not in ballot]:
            raise MisconfigurationException(f"Ranks {lacking} have no Control plugin. Add it on all ranks, or on none.")
        commands, calls, leaving = zip(*(ballot[_KEY] for ballot in event.ballots), strict=True)
        own = self._strategy.global_rank
        for command in sorted(
            (command for each in commands for command in each), key=lambda command: command[0] != "begin paused"
        ):
            obey(*command)
        for _ in commands[own]:
            self._commands.popleft()
        for rank, functions in enumerate(calls):
            self.calls.extend(
                self._proposed.popleft() if rank == own else AllRanksCall(fn, Future()) for fn in functions
            )
        self.leaving, self._met_in = any(leaving), self._open_batch()

    def all_come_to(self, event: Event) -> bool:
        """Ranks train in step. Their shares of an evaluation may differ, but a batch with a meeting is everybody's."""
        runtime = self._runtime
        # After a failure, only some ranks may have to fetch a batch again, and hear of its end.
        if event.resumed or runtime.bus.machines["train_batch"].work_was_done:
            return False
        if event.machine == "fetch":
            return bool(runtime.fields.stage == "train")
        return event.machine == "train_batch" or self._met_in == self._open_batch()

    def run_call(self, serve: Callable[[Callable[[Any], Any], Future[Any]], None]) -> None:
        """Runs the next call, and gives its future this rank's result, or else any rank's failure."""
        call = self.calls[0]
        outcome: Future[Any] = Future()
        serve(call.run, outcome)
        error = outcome.exception()
        failures = self._strategy.exchange(error and f"{type(error).__name__}: {error}", "a call for all ranks")
        self.calls.popleft()
        if error is None and (failed := [(rank, text) for rank, text in enumerate(failures) if text]):
            error = RuntimeError(f"The call failed on rank {failed[0][0]} with {failed[0][1]}")
        if error is None:
            call.future.set_result(outcome.result())
        else:
            call.future.set_exception(error)

    def unserved(self) -> list[Future[Any]]:
        return [each.future for each in (*self.calls, *self._proposed) if not each.future.done()]

    def _open_batch(self) -> tuple[str, int] | None:
        batches = (each for each in self._runtime.active_machines() if each.kind == "batch")
        return next(((each.name, each.total.ready) for each in batches), None)
