"""Running a host's function on the training thread, so that training doesn't notice."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import nullcontext
from typing import Any

import torch

from stepwell.control.turns import Turns
from stepwell_runtime.api import Runtime, modes_kept


def serve(runtime: Runtime, turns: Turns | None, fn: Callable[[Any], Any], future: Future[Any]) -> None:
    """Gives `future` the outcome of `fn(runtime)`, unless it was cancelled."""
    if not future.set_running_or_notify_cancel():
        return
    try:
        gradients = torch.set_grad_enabled(torch.is_grad_enabled())
        lent = nullcontext() if turns is None else turns.for_call()
        with gradients, lent, modes_kept(runtime.model, runtime.module), runtime.generators.untouched():
            result = fn(runtime)
    except BaseException as error:
        future.set_exception(error)
        if isinstance(error, KeyboardInterrupt) and threading.current_thread() is threading.main_thread():
            raise  # A Ctrl-C is meant for the run, whatever it happened to be doing.
    else:
        future.set_result(result)
