"""The subscriber that takes one `fit` to the step, checks it against the record, and ends the process."""

from __future__ import annotations

import bdb
import dataclasses
import os
import pdb
import sys
import traceback
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn

import torch

from stepwell.checkpoints import Checkpoints
from stepwell.checkpoints.format.files import HEADER
from stepwell.history.comparison import Difference, what_differs
from stepwell.history.fingerprints import Fingerprints
from stepwell.history.format import Batch
from stepwell.history.secrets import Secrets
from stepwell.history.settings import settings_of
from stepwell.inspector import rates
from stepwell.launcher.attributes import Attributes
from stepwell.launcher.fitting import KEY
from stepwell.orders import Slot
from stepwell.replay import debugger, states
from stepwell.replay.non_finite import Tracer
from stepwell.replay.plan import Plan
from stepwell.replay.request import Request, tell
from stepwell_runtime.api import BatchEvent, Event, Order, Rewind, RunEvent, Runtime, Suspension


class Replay:
    """Made as that `fit` begins."""

    def __init__(self, runtime: Runtime, plan: Plan, request: Request, event: RunEvent) -> None:
        self._runtime, self._plan, self._request = runtime, plan, request
        self._fingerprints, self._changes = Fingerprints(runtime), plan.rate_changes()
        self._weights_only = event.options.weights_only is not False
        self._tracer: Tracer | None = None
        self._verdict: str | None = None
        self._previous: Batch | None = None
        self._parted: Difference | None = None
        self._matched = 0
        self._tracing = self._arrived = self._stopped = self._from_state = False
        self._own: dict[str, Any] = {}
        if type(threads := plan.attempt.settings.get("threads")) is int and 0 < threads <= 4096:
            torch.set_num_threads(threads)  # Sums are split among them.
        self._begin_at_origin(event)
        self._on = on = partial(runtime.on, durable=True, this_run=True)
        on("setup.completed", self._find_state, order=Slot.BEFORE_PLACE)
        on("restore.completed", self._prepare, order=Slot.PREPARE, once=True)
        on("train_batch.ready", self._begin_batch, order=Slot.JOURNAL)
        on("train_batch.ready", self._trace, order=Order.REPORT)
        on("forward.ready", self._stop, order=Slot.LAST)
        on("train_batch.processed", self._check_batch, order=Slot.JOURNAL)
        on("train_batch.failed", self._end_trace, order=Slot.FIRST)
        for signal in ("train_batch.completed", "update.completed"):
            on(signal, self._end_batch, order=Slot.GATE)
        # Before the script's hooks for the end of training, which may write files.
        for signal in (f"{runtime.fit_loop.name}.failed", f"{runtime.fit_loop.name}.processed", "teardown.ready"):
            on(signal, self._end_fit, order=Slot.LAUNCH)

    # Setting out.

    def _begin_at_origin(self, event: RunEvent) -> None:
        """The script may pick a checkpoint by itself, and would now find one that is past the step."""
        origin = self._plan.origin
        path = self._plan.checkpoint_of(origin)
        if path is None and origin.step:
            return
        self._runtime.require_plugin(Checkpoints).resume_from = None
        if (lightnings := vars(self._runtime).get("trainer")) is None:
            event.options = dataclasses.replace(event.options, ckpt_path=path)
        else:
            connector = lightnings._checkpoint_connector
            restore = connector._restore_modules_and_callbacks
            connector._restore_modules_and_callbacks = lambda *args, **kwargs: restore(path)

    def _find_state(self, event: Event) -> None:
        runtime, request = self._runtime, self._request
        if runtime.world_size > 1:
            self._exit(f"The script has started {runtime.world_size} ranks, and the run had one.", 1)
        if request.from_start:
            return
        if (loaded := states.nearest(self._plan, runtime.module, request.store, self._weights_only)) is not None:
            checkpoint, self._from_state = loaded.checkpoint, True
            checkpoint.pop(KEY, None)
            self._own = checkpoint["plugins"].pop(KEY, {})
            self._changes = [each for each in self._changes if each.time > checkpoint[HEADER]["saved_at"]]
            runtime.require_plugin(Checkpoints).continue_from(loaded)
            tell(f"Starting from the state at step {checkpoint['global_step']}, in {loaded.path}.")

    def _prepare(self, event: Event) -> None:
        runtime, plan = self._runtime, self._plan
        if runtime.global_step > plan.step:
            self._exit(f"The script has gone on from step {runtime.global_step}, which is past step {plan.step}.", 1)
        if not self._from_state:
            tell(f"Starting from the beginning, at step {runtime.global_step}.")
            self._changes = [each for each in self._changes if each.time > plan.origin.time]
        then, now = plan.attempt.settings, settings_of(runtime, Secrets(), False)
        # The command is this process's own, and a saved state brings its seed along.
        if changed := [name for name in now.keys() - {"command", "seed"} if repr(then.get(name)) != repr(now[name])]:
            tell(f"Changed since the run: {', '.join(sorted(changed)[:10])}.")
        for place in plan.skips():
            runtime.skip_batch(*place)
        if self._own:
            unpack = partial(Attributes(runtime).unpack, self._own["attributes"], lambda value: value)
            self._on("resumed", lambda event: unpack(), order=Slot.AFTER_PLACE, once=True)

    def _change_rates(self) -> None:
        while self._changes and self._changes[0].step <= self._runtime.global_step:
            change = self._changes.pop(0)
            rates.change(self._runtime, change.value, change.optimizer)
            tell(f"Setting lr to {change.value:g} at step {change.step}, as was done from outside.")

    # On each batch.

    def _begin_batch(self, event: BatchEvent) -> None:
        self._change_rates()
        self._fingerprints.begin()

    def _trace(self, event: BatchEvent) -> None:
        step, first = self._runtime.global_step, self._plan.watch_from
        if first is not None and step >= first and not self._tracing:
            self._tracer = self._tracer or Tracer(self._runtime.module)
            self._tracer.begin(step, event.batch)
            self._tracer.__enter__()  # type: ignore[no-untyped-call]
            self._tracing = True

    def _end_trace(self, event: Event) -> None:
        if self._tracing and self._tracer is not None:
            self._tracing = False
            self._tracer.__exit__(None, None, None)  # type: ignore[no-untyped-call]
            failed = event.exception is not None
            found = self._tracer.verdict(self._runtime.fields.loss if failed else _loss(event), failed)
            # A loss scaler meets inf in the gradients of sound steps, so the step itself has the last word.
            self._verdict = self._verdict if self._arrived and self._verdict else found

    def _stop(self, event: Any) -> None:
        runtime, plan = self._runtime, self._plan
        if event.stage != "train" or runtime.global_step < plan.step or self._stopped:
            return
        if plan.batch is None or (runtime.current_epoch, event.batch_idx) >= plan.batch:
            self._stopped, self._verdict = True, None
            tell(f"At step {runtime.global_step}: epoch {runtime.current_epoch}, batch {event.batch_idx}.")
            if self._request.pdb:
                tell(self._agreement())
                debugger.stop_in_step(runtime.module)

    def _check_batch(self, event: BatchEvent) -> None:
        self._end_trace(event)
        self._arrived = self._stopped
        if (found := self._fingerprints.end()) is None:
            return
        ours, batches = found[0], self._plan.record.batches
        ours = ours if found[1] is None else ours._replace(loss=found[1].item())
        if self._parted is None and (index := batches.find(ours[:3])) < len(batches):
            theirs, beside = batches[index], batches[index - 1 if index else min(1, len(batches) - 1)]
            if what := what_differs(theirs, ours, (beside, self._previous or ours)):
                self._parted = Difference(*ours[:3], 0, what, (theirs.loss, ours.loss))
            else:
                self._matched += 1
        self._previous = ours

    def _end_batch(self, event: Event) -> None:
        runtime, plan = self._runtime, self._plan
        if runtime.global_step > plan.step:
            again = "" if plan.failure is None else f" The run's error didn't come again: {plan.failure}"
            self._finish(f"Step {plan.step} has run to its end.{again}", 0)
        self._change_rates()

    # Ending.

    def _end_fit(self, event: Event) -> None:
        runtime, error = self._runtime, event.exception
        if isinstance(error, Rewind) or runtime.bus.resume_state.rewind is not None:
            return
        if isinstance(error, bdb.BdbQuit):
            self._exit("The debugger was quit.", 0)
        if isinstance(error, Suspension | KeyboardInterrupt):
            self._exit(f"Stopped at step {runtime.global_step}.", 130)
        if error is None:
            self._finish(f"The fit has ended at step {runtime.global_step}, without step {self._plan.step}.", 1)
        sys.settrace(None)
        traceback.print_exception(error)
        same = runtime.global_step == self._plan.step and type(error).__name__ in (self._plan.failure or "")
        how = "as the run did" if same else "which the run didn't"
        self._finish(f"Step {runtime.global_step} raised {type(error).__name__}, {how}.", int(not same), error)

    def _agreement(self) -> str:
        if self._parted is not None:
            hint = " If the saved state lacks something, try --from-start." if self._from_state else ""
            return f"The replay parts from the record at {self._parted}.{hint}"
        if not self._matched:
            return "No batch has been run that has a fingerprint in the record. --from-start checks all earlier ones."
        return f"The replay matches the record in the samples, generators and loss of {self._matched} batch(es)."

    def _finish(self, outcome: str, status: int, error: BaseException | None = None) -> NoReturn:
        sys.settrace(None)
        for line in filter(None, (self._agreement(), self._verdict, outcome)):
            tell(line)
        if error is not None and self._request.pdb:
            pdb.post_mortem(error.__traceback__)
        self._exit("", status or int(self._parted is not None))

    def _exit(self, message: str, status: int) -> NoReturn:
        """Not by an exception, on which the script's `finally` and its exit handlers would act."""
        if message:
            tell(message)
        with suppress(Exception):
            self._runtime.data.close()
        with suppress(Exception):
            sys.stdout.flush()
            sys.stderr.flush()
        os._exit(status)


def _loss(event: Any) -> Any:
    return event.outputs.get("loss") if isinstance(event.outputs, dict) else event.outputs
