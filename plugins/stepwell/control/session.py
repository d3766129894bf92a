"""What has been asked of one run, and the subscribers that hold its thread to serve that.

The *gate* stands between two batches, and is subscribed only while a pause, a step or a call is waiting for it.
With several ranks it always is, since a command can come at a meeting during the very signal that the gate hears.
"""

from __future__ import annotations

import logging
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from time import perf_counter
from typing import Any

from stepwell.control.calls import serve
from stepwell.control.rank_sync import Command, RankSync, only_waits, strategy_of
from stepwell.control.turns import Turns
from stepwell.orders import Slot
from stepwell_runtime.api import (
    BATCH_ENDS,
    STAGES,
    Event,
    MisconfigurationException,
    Runtime,
    Subscription,
    TrainerFn,
    check_callable,
    fixed_name,
    limits,
)

log = logging.getLogger("stepwell")

#: `Runtime.suspend` only sets a flag, as a signal handler must, so a held thread has to look at it.
_POLL_SECONDS = 0.05


class RunEnded(RuntimeError):
    """A `call` came when there was no run, or too late for it."""


def promise() -> Future[bool]:
    """A future that many can wait for, since none of them can cancel it."""
    future: Future[bool] = Future()
    future.set_running_or_notify_cancel()
    return future


def _answer(value: bool) -> Future[bool]:
    future = promise()
    future.set_result(value)
    return future


class Session:
    """The control of one run. Every run has its own, so a late command never reaches the next."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        #: The training thread's ident, from the run's first signal to its last.
        self.thread: int | None = None
        self.held = False
        #: When several ranks last stood in a hold together, by `time.perf_counter`.
        self.held_at: float | None = None
        #: Whether a handle owns the run, and will `close` the session when it has the outcome.
        self.reserved = False
        #: Whether the run did begin, once that is known.
        self.begun = promise()
        self.closed = promise()
        self._rank_sync: RankSync | None = None
        self._turns: Turns | None = None
        self._changed = threading.Condition()
        self._over = self._wanted = self._serving = False
        self._steps = 0
        self._calls: deque[tuple[Callable[[Any], Any], Future[Any]]] = deque()
        self._gate: list[Subscription] = []
        self._last_hold: tuple[str, float] | None = None
        #: Each says whether a hold came. A `resume` gives up the first, but not the second.
        self._asked, self._next_hold = promise(), promise()

    @property
    def pausing(self) -> bool:
        command = self._own_command
        return (self._wanted if command is None else command != "resume") and not self.held

    @property
    def _own_command(self) -> Command | None:
        return None if self._rank_sync is None else self._rank_sync.last_command

    @property
    def on_training_thread(self) -> bool:
        return self.thread == threading.get_ident()

    # Its life.

    def reserve(self, paused: bool) -> None:
        if paused:
            self._refuse_if_only_waiting("start(paused=True)")
        with self._changed:
            if self.reserved or self.runtime.running:
                raise MisconfigurationException(
                    "start was called while this trainer is running. Wait for that run, or use a second trainer."
                )
            self.reserved, self._wanted = True, paused

    def begin(self) -> None:
        with self._changed:
            self.thread = threading.get_ident()
            self._turns = None if only_waits(self.runtime) else Turns(self.runtime)
            if (strategy := strategy_of(self.runtime)) is not None and not only_waits(self.runtime):
                self._join(RankSync(self.runtime, strategy))
            self._update()
        self._go_on()
        self.begun.set_result(True)

    def _join(self, rank_sync: RankSync) -> None:
        self._rank_sync = rank_sync
        if self._wanted:
            self._wanted = False
            rank_sync.propose("begin paused")
        # Before the strategy votes, so that it knows of any suspension that ends a hold.
        self.listen("vote", rank_sync.vote, Slot.FIRST)
        self.listen("voted", partial(self._count, rank_sync), Slot.GATE)
        self.listen("setup.ready", lambda event: setattr(rank_sync, "joined", True), Slot.FIRST)
        if (fn := self.runtime.state.fn) is not TrainerFn.FITTING and fn is not None:
            self.listen(f"{STAGES[fn]}.started", partial(self._before_evaluation, rank_sync), Slot.GATE)

    def end(self) -> None:
        """The run has sent its last signal, and takes no more commands."""
        with self._changed:
            if self._turns is not None:
                self._turns.end(in_background=self.reserved)
            self.thread, self._steps, self._turns = None, 0, None
            self._over, self._wanted, self.held = True, False, False
            self._update()

    def close(self) -> None:
        """Answers everybody who is still waiting."""
        with self._changed:
            self.end()
            unserved, self._calls = self._calls, deque()
        futures = [future for _, future in unserved if future.set_running_or_notify_cancel()]
        for future in futures + ([] if self._rank_sync is None else self._rank_sync.unserved()):
            future.set_exception(RunEnded("The run ended before it came to this call. Use the trainer directly."))
        for waiting in (self.closed, self._asked, self._next_hold, self.begun):
            if not waiting.done():
                waiting.set_result(False)

    # Commands, from any thread. A future says whether the run was held in the end.

    def pause(self) -> Future[bool]:
        with self._changed:
            if self.thread is None or self.held:
                return self.next_hold()
            self._request("pause")
            return self._asked

    def step(self, n: int) -> Future[bool]:
        n = limits.whole_number("n", n, 1)
        with self._changed:
            if self.thread is None:
                return self.next_hold()
            self._request("step", n)
            return self._asked

    def next_hold(self) -> Future[bool]:
        with self._changed:
            if self.held or (self.thread is None and not self.reserved):
                return _answer(self.held)
            return self._next_hold

    def resume(self) -> None:
        with self._changed:
            if self.thread is not None:
                self._request("resume")
                self._give_up_asking()

    def stop(self) -> None:
        with self._changed:
            # Under the lock, so that the flag can't be set after the run has cleared it.
            if self.thread is not None:
                self.runtime.suspend()
                self.held = False
                self._changed.notify_all()

    def call(self, fn: Callable[[Any], Any], all_ranks: bool) -> Future[Any]:
        check_callable(fn, "function", "trainer")
        future: Future[Any] = Future()
        rank_sync = self._rank_sync if limits.switch("all_ranks", all_ranks) else None
        if self.thread is not None:
            self._refuse_if_only_waiting("call")
        if self.on_training_thread and rank_sync is None:
            self._serve(fn, future)  # At once, or a handler that waits for the result would wait for itself.
            return future
        with self._changed:
            if self.thread is None:
                future.set_exception(RunEnded("No run is under way to take this call. Use the trainer directly."))
            elif rank_sync is None:
                self._calls.append((fn, future))
            else:
                rank_sync.propose_call(fn, future)
            self._update()
        return future

    def break_at(self, pattern: str, when: Callable[[Any], Any] | None) -> Subscription:
        if when is not None:
            check_callable(when, "condition", "event")
        self._refuse_if_only_waiting("break_at")
        return self.listen(pattern, partial(self._break, when), Slot.BREAKPOINT)

    def listen(self, pattern: str, handler: Callable[[Any], Any], order: int, **options: Any) -> Subscription:
        """Subscribes for this run and no other."""
        with self._changed:
            subscription = self.runtime.on(pattern, handler, order=order, durable=True, this_run=True, **options)
            if self._over:
                subscription.remove()
            return subscription

    def _refuse_if_only_waiting(self, command: str) -> None:
        if only_waits(self.runtime):
            raise MisconfigurationException(
                f"{command} can't reach the ranks from here, since this process only waits for those it has spawned. "
                "Use the stepwell command, or trainer.control in a hook, or strategy='ddp'."
            )

    def _request(self, command: Command, steps: int = 0) -> None:
        self._refuse_if_only_waiting(command)
        if self._rank_sync is None:
            self._obey(command, steps)
        else:
            self.held = self.held and command == "pause"
            self._rank_sync.propose(command, steps)
        self._update()

    def _obey(self, command: Command, steps: int) -> None:
        self._wanted = command != "resume"
        self._steps = self._steps + steps if command == "step" else 0
        self.held = self.held and self._wanted and not self._steps

    def _give_up_asking(self) -> None:
        asked, self._asked = self._asked, promise()
        asked.set_result(False)

    def _update(self) -> None:
        if self.thread is None or not (self._wanted or self._calls or self._rank_sync):
            while self._gate:
                self._gate.pop().remove()
        elif not self._gate:
            # The second is for the first batch, and for a request that came during `completed`, too late to hear it.
            self._gate = [self.listen(each, self._at_gate, Slot.GATE) for each in (*BATCH_ENDS, "fetch.ready")]
        self._changed.notify_all()

    # On the training thread.

    @fixed_name("Session._at_gate")
    def _at_gate(self, event: Event) -> None:
        runtime, rank_sync = self.runtime, self._rank_sync
        if not (self._wanted or self._calls or (rank_sync is not None and rank_sync.calls)):
            return
        if self._serving or runtime.sanity_checking or not self.on_training_thread:
            return
        if any(each.kind == "batch" and each.name != event.machine for each in runtime.active_machines()):
            return
        if rank_sync is not None and not rank_sync.all_come_to(event):
            self._serve_calls()
            return
        counts = runtime.state.fn is not TrainerFn.FITTING or event.machine == "train_batch"
        # A batch whose end is only being told again after a resume was worked on in the run before.
        if counts and event.state == "completed" and not event.resumed:
            with self._changed:
                self._steps = max(self._steps - 1, 0)
        if rank_sync is None:
            self._hold(event)
        else:
            self._hold_together(rank_sync, event)
        if event.machine == "fetch" and (rank_sync is None or rank_sync.leaving):
            runtime.honour_suspension()  # The loop has already looked, and would train one more batch.

    def _count(self, rank_sync: RankSync, event: Event) -> None:
        with self._changed:
            rank_sync.count(event, self._obey)
            if not self._wanted and rank_sync.last_command is None:
                self._give_up_asking()
        # Only a meeting shows that all ranks have an evaluation's batch.
        if (rank_sync.calls or self._wanted) and not self.held:
            rank_sync.call_meeting()

    @fixed_name("Session._before_evaluation")
    def _before_evaluation(self, rank_sync: RankSync, event: Event) -> None:
        rank_sync.meet()
        self._hold_together(rank_sync, event)
        if rank_sync.leaving:
            self.runtime.honour_suspension()

    @fixed_name("Session._break")
    def _break(self, when: Callable[[Any], Any] | None, event: Event) -> None:
        if self._serving or not self.on_training_thread or self._last_hold == self._position(event):
            return
        try:
            if when is not None and not when(event):
                return
        except Exception:
            log.exception("The condition of the breakpoint at %s failed, so the run is held there.", event.name)
        with self._changed:
            self._request("pause")
        # The other ranks may be anywhere, and would wait for this one in a collective until that times out.
        if self._rank_sync is None:
            self._hold(event)

    def _position(self, event: Event) -> tuple[str, float]:
        machine = self.runtime.bus.machines.get(event.machine)
        return event.name, float("nan") if machine is None else machine.since

    def _hold(self, event: Event) -> None:
        """Serves the calls that have come, and stays for as long as a pause is wanted."""
        try:
            while True:
                self._serve_calls()
                with self._changed:
                    if self.runtime.suspension is not None and self._calls and self._last_hold == self._position(event):
                        self._last_hold = None  # One more round, for what was asked just before the stop.
                        continue
                    if not self._wanted or self._steps or self.runtime.suspension is not None:
                        self._update()
                        return
                    if not self.held:
                        self._announce_hold(event)
                    if not self._calls:
                        self._changed.wait(_POLL_SECONDS)
        finally:
            self._go_on()

    def _hold_together(self, rank_sync: RankSync, event: Event) -> None:
        """`_hold` on all ranks. They keep meeting, so no collective lasts long, and only what all know ends it."""
        try:
            while True:
                while rank_sync.calls:
                    rank_sync.run_call(self._serve)
                self._serve_calls()
                with self._changed:
                    if not self._wanted or self._steps or rank_sync.leaving:
                        return
                    self.held_at = perf_counter()
                    if self.runtime.suspension is None:
                        if not self.held and rank_sync.last_command is None:
                            self._announce_hold(event)
                        if not (self._calls or rank_sync.has_news):
                            self._changed.wait(_POLL_SECONDS)
                self._serve_calls()
                rank_sync.meet()
        finally:
            self._go_on()

    def _serve_calls(self) -> None:
        # Only those that are there now, so that a stream of calls can't keep a run from training.
        for _ in range(len(self._calls)):
            self._serve(*self._calls.popleft())

    def _go_on(self) -> None:
        self.held = False
        if self._turns is not None:
            self._turns.take()

    def _announce_hold(self, event: Event) -> None:
        if self._turns is not None:
            self._turns.give()
        self.held, self._last_hold = True, self._position(event)
        waiting = self._asked, self._next_hold
        self._asked, self._next_hold = promise(), promise()
        for each in waiting:
            each.set_result(True)

    def _serve(self, fn: Callable[[Any], Any], future: Future[Any]) -> None:
        outer, self._serving = self._serving, True
        try:
            serve(self.runtime, self._turns, fn, future)
        finally:
            self._serving = outer

    def __getstate__(self) -> dict[str, Any]:
        return {"runtime": self.runtime}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Session.__init__(self, state["runtime"])
