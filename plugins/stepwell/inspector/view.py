"""What a snapshot shows beyond the machines. Everything is read without the training thread or a device."""

from __future__ import annotations

import itertools
import math
import sys
from typing import Any

from stepwell.healing import Incidents
from stepwell.inspector import rates
from stepwell.metrics import Metrics
from stepwell.recovery.worker_stacks import of_workers
from stepwell.remote.stack import describe_thread
from stepwell_runtime.api import STAGES, Runtime, TrainerFn

# These keep a reply within a message's limit.
_MAX_METRICS = 2000
_MAX_TEXT = 200


def describe(runtime: Runtime, thread: int) -> dict[str, Any]:
    batches = runtime.num_training_batches
    learning_rates = rates.current(runtime)
    incidents = runtime.find_plugin(Incidents)
    return {
        **runtime.snapshot(),
        "module": type(runtime.module).__name__,
        "command": [str(each)[:1000] for each in sys.argv[:100]],
        "max_epochs": _known(runtime.max_epochs),
        "max_steps": _known(runtime.max_steps),
        "batches_per_epoch": _known(batches),
        "evaluation_batches": _evaluation_batches(runtime),
        "metrics": _metrics(runtime),
        "learning_rates": list(learning_rates.values()),
        "learning_rate_names": list(learning_rates),
        "incidents": [] if incidents is None else [line[:1000] for line in incidents.lines()[-100:]],
        **describe_thread(thread),
        "workers": of_workers(runtime),
    }


def passes_before(runtime: Runtime) -> dict[str, int]:
    """Called as a run begins. An evaluation's machines go on counting from the trainer's earlier calls."""
    if (fn := runtime.state.fn) is None or fn is TrainerFn.FITTING:
        return {}
    return {name: runtime.bus.machines[name].total.completed for name in ("fetch", "forward", STAGES[fn])}


def _evaluation_batches(runtime: Runtime) -> list[int | None]:
    if (fn := runtime.state.fn) is None or fn is TrainerFn.FITTING:
        return []
    return [_known(size) for size in getattr(runtime, f"num_{STAGES[fn].replace('validation', 'val')}_batches")[:1000]]


def _known(limit: float | None) -> int | None:
    return None if limit is None or limit in (-1, math.inf) else int(limit)


def _metrics(runtime: Runtime) -> dict[str, float]:
    values = next((each.glance() for each in runtime.plugins if isinstance(each, Metrics)), {})
    return {key[:_MAX_TEXT]: value for key, value in itertools.islice(values.items(), _MAX_METRICS)}
