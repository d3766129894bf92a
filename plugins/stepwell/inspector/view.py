"""What a snapshot shows beyond the machines. Everything is read without the training thread or a device."""

from __future__ import annotations

import itertools
import linecache
import math
import sys
import traceback
from typing import Any

from stepwell.inspector import rates
from stepwell.metrics import Metrics
from stepwell_runtime.runtime import Runtime

# These keep a reply within a message's limit.
_MAX_FRAMES, _MAX_METRICS, _MAX_TEXT = 200, 2000, 200


def describe(runtime: Runtime, thread: int) -> dict[str, Any]:
    batches, learning_rates = runtime.num_training_batches, rates.current(runtime)
    return {
        **runtime.snapshot(),
        "module": type(runtime.module).__name__,
        "command": [str(each)[:1000] for each in sys.argv[:100]],
        "max_epochs": _known(runtime.max_epochs),
        "max_steps": _known(runtime.max_steps),
        "batches_per_epoch": _known(batches),
        "metrics": _metrics(runtime),
        "learning_rates": list(learning_rates.values()),
        "learning_rate_names": list(learning_rates),
        "stack": _stack(thread),
    }


def _known(limit: float | None) -> int | None:
    return None if limit is None or limit in (-1, math.inf) else int(limit)


def _metrics(runtime: Runtime) -> dict[str, float]:
    values = next((each.glance() for each in runtime.plugins if isinstance(each, Metrics)), {})
    return {key[:_MAX_TEXT]: value for key, value in itertools.islice(values.items(), _MAX_METRICS)}


def _stack(thread: int) -> list[dict[str, Any]]:
    """The thread's frames, outermost first. `internal` marks Stepwell's own."""
    innermost = sys._current_frames().get(thread)
    frames = [] if innermost is None else itertools.islice(traceback.walk_stack(innermost), _MAX_FRAMES)
    # Frames hold the step's tensors, so they are let go of before any file is read.
    places = [(frame.f_code, line or 0, str(frame.f_globals.get("__name__"))) for frame, line in frames]
    del innermost, frames
    return [
        {
            "file": code.co_filename[-1000:],
            "line": line,
            "function": code.co_name[:_MAX_TEXT],
            "code": linecache.getline(code.co_filename, line).strip()[:_MAX_TEXT],
            "internal": module.partition(".")[0] in ("stepwell", "stepwell_runtime"),
        }
        for code, line, module in reversed(places)
    ]
