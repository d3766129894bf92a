"""Recognizing an exception that a signal handler has raised, between any two instructions of other code."""

from __future__ import annotations

import dis
from types import FrameType, TracebackType
from typing import NamedTuple


class Origin(NamedTuple):
    """Where an asynchronous exception came from."""

    #: The module of the signal handler.
    raised_by: str
    #: Whether it interrupted a handler or a user's own loop, as opposed to the core's own record of its progress.
    left_the_core: bool


def asynchronous_origin(exception: BaseException) -> Origin | None:
    """`None` if the code that was running has raised `exception` itself."""
    last, entry, left_the_core = None, exception.__traceback__, False
    while entry is not None:
        module = str(entry.tb_frame.f_globals.get("__name__"))
        # Only a signal handler or a trace function is given the frame that calls it.
        if last is not None and _was_given(entry.tb_frame, last.tb_frame):
            return Origin(module, left_the_core)
        outside = not module.startswith("stepwell_runtime.")
        left_the_core = left_the_core or (outside and last is not None and _calls_out(last.tb_frame))
        last, entry = entry, entry.tb_next
    # Python's own handler of Ctrl-C has no frame.
    if last is not None and isinstance(exception, KeyboardInterrupt | MemoryError) and not _at_a_raise(last):
        return Origin("builtins", left_the_core)
    return None


def _calls_out(frame: FrameType) -> bool:
    """Whether `frame` is one of those in which the core calls handlers, or the methods of a loop."""
    return frame.f_code.co_name in ("_send", "__call__", "_work") and "stepwell_runtime" in frame.f_globals["__name__"]


def _was_given(frame: FrameType, value: object) -> bool:
    given = [each for local in frame.f_locals.values() for each in (local[:3] if type(local) is tuple else [local])]
    return any(each is value for each in given)  # `in` would compare it with tensors.


def _at_a_raise(entry: TracebackType) -> bool:
    return dis.opname[entry.tb_frame.f_code.co_code[entry.tb_lasti]] == "RAISE_VARARGS"
