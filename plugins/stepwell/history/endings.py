"""Describing how an attempt ends, as the fields of an `Ending`."""

from __future__ import annotations

import reprlib
import time
import traceback
from typing import Any

from stepwell.checkpoints import soundness
from stepwell.history.secrets import Secrets
from stepwell.remote.stack import describe_traceback, telling_line
from stepwell_runtime.api import Event, Runtime, Suspension, TrainerFn

_LONGEST_MESSAGE = 6000
_short = reprlib.Repr()
_short.maxlist = _short.maxtuple = 256
_short.maxstring = 200


def _plainly(runtime: Runtime, outcome: str, reason: str) -> dict[str, Any]:
    place = {"rank": runtime.global_rank, "step": runtime.global_step, "epoch": runtime.current_epoch}
    return {"outcome": outcome, "reason": reason, "time": time.time(), **place}


def of_a_finished_run(runtime: Runtime) -> dict[str, Any]:
    if runtime.state.fn is TrainerFn.FITTING and (name := soundness.non_finite_now(runtime.module, ())):
        return _plainly(runtime, "failed", f"it ran to its end, but with non-finite weights: {name} holds NaN or inf")
    return _plainly(runtime, "finished", "it was asked to stop early" if runtime.should_stop else "")


def of_an_interruption(runtime: Runtime, event: Event, where: str, secrets: Secrets) -> dict[str, Any]:
    """`event` is that of the innermost machine that was failed or suspended."""
    exception = event.exception.exception if isinstance(event.exception, Suspension) else event.exception
    ending = _plainly(runtime, "stopped", "it was asked to stop")
    batch = next((each for each in reversed(runtime.active_machines()) if each.kind == "batch"), None)
    for source in (event, batch and batch.fields):
        if type(index := getattr(source, "batch_idx", None)) is int:
            ending["batch_idx"] = index
            break
    if (indices := getattr(event, "sample_indices", None)) is not None:
        ending["sample_indices"] = _short.repr(indices)
    ending["where"] = where
    if isinstance(exception, KeyboardInterrupt):
        ending["reason"] = "Ctrl-C"
    elif isinstance(exception, SystemExit) and (event.state == "suspended" or exception.code in (None, 0, 143)):
        ending["reason"] = "SIGTERM" if exception.code == 143 else f"it exited with {exception.code or 0}"
    elif exception is not None:
        text = "".join(traceback.format_exception_only(exception))
        for note in getattr(exception, "__notes__", ()):  # They say where it was raised, as `where` does.
            text = text.removesuffix(f"{note}\n").replace(f"\n{note}\n", "\n")
        message = secrets.in_text(text.strip()[:_LONGEST_MESSAGE])
        stack = [{**each, "code": secrets.in_text(each["code"], code=True)} for each in describe_traceback(exception)]
        # An error from a loader's worker has its traceback in its message, and what matters last.
        lines = message.splitlines() or [type(exception).__name__]
        name = type(exception).__name__
        reason = lines[-1] if "Original Traceback" in message else name + lines[0].partition(name)[2]
        ending.update(outcome="failed", reason=reason[:300], exception=message, stack=stack, line=telling_line(stack))
    return ending
