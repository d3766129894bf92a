"""The state machine that every loop, phase and step is. This is the only place where a state changes.

A move sets the state and its time, counts, and sends the signal "<machine>.<state>" if anybody listens.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from time import perf_counter
from typing import TYPE_CHECKING, Any, Literal

from stepwell_runtime.errors import Suspension, note_later_errors
from stepwell_runtime.fsm.dispatcher import Dispatcher
from stepwell_runtime.fsm.progress import Odometer, Progress
from stepwell_runtime.fsm.table import ACTIVE, COMPILED, transitions
from stepwell_runtime.visibility import handed_out, internal

if TYPE_CHECKING:
    from stepwell_runtime.bus.bus import Bus
    from stepwell_runtime.bus.events import Fields
    from stepwell_runtime.bus.signal import Signal
    from stepwell_runtime.resume.passes import InterruptedPass

#: A "loader" is a loop over one loader, and a "step" is a piece of a batch. A user's own machine is "custom".
Kind = Literal["phase", "loop", "loader", "batch", "step", "custom"]

_BEGIN, _FINISH = COMPILED["ready"].then(COMPILED["start"]), COMPILED["process"].then(COMPILED["complete"])


@handed_out
class Machine(Dispatcher):
    """A model of `bus.table`. Get one from `Runtime.machine`, and drive it with `run`, or `begin` and `finish`."""

    def __init__(self, name: str, bus: Bus, signals: dict[str, Signal], fields: Fields) -> None:
        self.name = name
        #: What one pass is: a "phase" of the run, a "loop", a "loader", a "batch", a "step" of a batch, or "custom".
        self.kind: Kind = "custom"
        self.state = "idle"
        #: When the state was entered, by `time.perf_counter`.
        self.since = perf_counter()
        #: The state that a failed or suspended pass had got to.
        self.reached: str | None = None
        #: After a resume, the pass that is waiting to be entered again, and whether it only has to be finished.
        self.interrupted_pass: InterruptedPass | None = None
        self.work_was_done = False
        self._open, self._resume_state = bus.open_machines, bus.resume_state
        self._odometer = Odometer()
        self._own_progress = self.progress = Progress()
        self.count_in(self._own_progress)
        super().__init__(bus, signals, fields)

    # A pass. These run nine times on every batch, so they look for listeners before anything else.

    def begin(self, work: Callable[..., Any], *args: Any) -> Any:
        """Moves to `ready` and `started`, and returns the result of `work(*args)` within the wrappers."""
        if self._start_is_heard or self.interrupted_pass is not None:
            return self._begin_with_listeners(work, args)
        self.state = _BEGIN[self.state]
        self._open.append(self)
        self.since = perf_counter()
        self._odometer.begun += 1
        try:
            return work(*args) if args else work()
        except BaseException as exception:
            self.leave(exception)
            raise

    def finish(self, between: Callable[[], None] | None = None) -> None:
        """Moves to `processed`, calls `between`, and moves to `completed`."""
        if self._end_is_heard or between:
            self._finish_with_listeners(between)
            return
        self.state = _FINISH[self.state]
        self._odometer.worked += 1
        self.since = perf_counter()
        self._open.remove(self)

    def run(self, work: Callable[..., Any], *args: Any) -> Any:
        """One whole pass around `work(*args)`, whose result it returns."""
        result = self.begin(work, *args)
        self.finish()
        return result

    def _begin_with_listeners(self, work: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        self._move("ready")
        self._open.append(self)
        self._resumed = self.interrupted_pass is not None
        self.interrupted_pass, self.work_was_done = None, False
        self._odometer.begun += 1
        try:
            self._odometer.unstarted += 1
            if self._on_ready:
                self._send(self._signals["ready"], self._on_ready)
            self._odometer.unstarted -= 1
            self._move("start")
            if self._on_started:
                self._send(self._signals["started"], self._on_started)
            if self.wrappers:
                return self.call_within_wrappers(work, args)
            return work(*args) if args else work()
        except BaseException as exception:
            self.leave(exception)
            raise
        finally:
            self._resumed = False

    def _finish_with_listeners(self, between: Callable[[], None] | None) -> None:
        odometer = self._odometer
        try:
            if self._on_processed or between or self._table is not None:
                self._move("process")
                odometer.worked += 1
                odometer.uncompleted += 1
                if self._on_processed:
                    self._send(self._signals["processed"], self._on_processed)
                if between is not None:
                    between()
                odometer.uncompleted -= 1
                self._move("complete")
            else:
                self.state = _FINISH[self.state]
                odometer.worked += 1
                self.since = perf_counter()
            if self._on_completed:
                self._send(self._signals["completed"], self._on_completed)
        except BaseException as exception:
            self.leave(exception)
            raise
        # Not always the last: a handler may have begun a pass of its own machine, which outlasts this one.
        self._open.remove(self)

    def _move(self, move: str) -> None:
        if self._table is None:
            self.state = COMPILED[move][self.state]
        else:
            self._trigger(self._table, move)
        self.since = perf_counter()

    def _trigger(self, table: transitions.Machine, move: str) -> None:
        try:
            if not table.events[move].trigger(self):
                raise transitions.MachineError(f"A condition on bus.table kept {self.name} from the move {move!r}.")
        except BaseException:
            self._resume_state.tear_between_units("a callback on bus.table had raised in the middle of a move")
            raise

    # Leaving early.

    @internal
    def leave(self, exception: BaseException) -> None:
        """Ends the open pass, and first any still open inside it, as `failed` or `suspended`."""
        if self not in self._open:
            return
        resume = self._resume_state
        resume.note_interruption(exception, self)
        for inner in self._open[: self._open.index(self) : -1]:
            inner.leave(exception)
        suspending = isinstance(exception, Suspension) or resume.is_undoing(exception)
        self.reached, self._hearing = self.state, None
        self._open.remove(self)
        self._move("suspend" if suspending else "fail")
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
            "started": partial(self.call_within_wrappers, work, ()) if self.wrappers else work,
            "processed": between,
        }
        try:
            self._open.append(self)
            for move in ("ready", "start", "process", "complete"):
                self._move(move)
                self.progress.count(self.state)
                errors += self._send_to_all(self._signals[self.state], exception)
                try:
                    if self.state in steps:
                        steps[self.state]()
                except BaseException as error:
                    errors.append(error)
        finally:
            self.abandon()
        if errors and (exception is None or isinstance(exception, Suspension)):
            note_later_errors(errors[0], errors[1:])
            raise errors[0]
        if exception is not None:
            note_later_errors(exception, errors)

    @internal
    def abandon(self) -> None:
        """Closes the open pass without a signal."""
        if self in self._open:
            self._open.remove(self)
        if self.state in ACTIVE:
            self._move("abandon")

    # Resuming.

    @internal
    def commit(self) -> None:
        """Says that all work so far is done for good: a resume will go on from here, and repeat none of it.

        Call it first, and then write down what was done. Until the next signal or unit the state counts as torn.
        """
        resume = self._resume_state
        resume.unit = resume.torn = resume.interruption = None

    @internal
    def resume(self, between: Callable[[], None] | None = None) -> bool:
        """Finishes the interrupted pass if its work was done, beginning with those who missed its last signal."""
        interrupted = self.interrupted_pass
        if interrupted is None or not self.work_was_done:
            return False
        self._move(f"resume_{interrupted.reached}")
        self._open.append(self)
        self.interrupted_pass, self.work_was_done, self._resumed = None, False, True
        try:
            self._resume_state.reentered(self)
            self._send_to_those_named(self.state, interrupted.missed)
            if self.state == "processed":
                if between is not None:
                    between()
                self._move("complete")
                self.progress.count("completed")
                self._send(self._signals["completed"], self._on_completed)
        except BaseException as exception:
            self.leave(exception)
            raise
        finally:
            self._resumed = False
        self._open.remove(self)
        return True

    @internal
    def await_pass(self, interrupted: InterruptedPass | None) -> None:
        """Sets the pass that the next `begin` or `resume` takes up."""
        self.interrupted_pass = interrupted
        self.work_was_done = interrupted is not None and interrupted.work_was_done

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
    def seek(self, described: dict[str, Any], interrupted: InterruptedPass | None) -> None:
        """Takes over what `describe` returned, and the pass that was open then."""
        state, self.reached = described["state"], described["reached"]
        if interrupted is not None and state != "failed":
            state, self.reached = "suspended", interrupted.reached
        elif state in ACTIVE:
            state = "idle"
        self.abandon()
        if state != self.state:
            self._move(f"restore_{state}")
        self._own_progress.load_state_dict({key: described[key] for key in ("total", "current")})
        self.await_pass(interrupted)

    # Counting.

    @internal
    def count_in(self, progress: Progress, restarting: bool = False) -> None:
        """Moves a loop's `progress` from now on. If `restarting`, an attempt that will be repeated is taken off it."""
        self.progress.follow(Odometer())
        progress.follow(self._odometer)
        self.progress, self.total, self.current = progress, progress.total, progress.current
        if restarting and not self.work_was_done:
            progress.current.set(progress.current.completed)

    @property
    @internal
    def index(self) -> int:
        """Which pass comes next within the enclosing one. That may be one that was interrupted at its very end."""
        interrupted = self.interrupted_pass
        return self.current.completed - (interrupted is not None and interrupted.reached == "completed")

    @property
    def seconds(self) -> float:
        """How long the machine has been in its state."""
        return -self.since + perf_counter()

    @property
    def is_open(self) -> bool:
        # At `completed` it stays open while that is being heard.
        return self.state in ACTIVE or (self._hearing is not None and self in self._open)

    @property
    def resumable(self) -> bool:
        """Whether a resume enters this machine's open pass again. A phase runs again from its start."""
        return self.kind not in ("phase", "custom")

    def __repr__(self) -> str:
        return f"<Machine {self.name} {self.state}>"
