"""Stopping in the user's step."""

from __future__ import annotations

import inspect
import pdb
import sys
from types import FrameType
from typing import Any

from stepwell.remote.stack import is_users


def stop_in_step(module: Any) -> None:
    """Has pdb stop at the first line of the next `training_step`, or of the function that a built-in one calls."""
    step = getattr(inspect.unwrap(module.training_step), "__code__", None)
    entered = step is None

    def wait(frame: FrameType, event: str, arg: Any) -> Any:
        nonlocal entered
        code, name = frame.f_code, str(frame.f_globals.get("__name__"))
        entered = entered or code is step
        if not (entered and (is_users(code.co_filename, name) or (code is step and not name.startswith("stepwell.")))):
            return None
        debugger = pdb.Pdb(nosigint=True)
        debugger.set_trace(frame)
        return debugger.trace_dispatch

    sys.settrace(wait)
