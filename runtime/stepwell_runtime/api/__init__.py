"""The core's one face: plugins import from here, and from nowhere else in the core.

Here and in `with_torch`, the first group of names is public under `stepwell`. The rest may change, and a new plugin
should do without them. What needs torch is imported on first use, since the commands that look at a run don't load it.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from stepwell_runtime.bus.events import (
    BackwardEvent,
    BatchEvent,
    ClosureEvent,
    Event,
    FetchEvent,
    ForwardEvent,
    InexactEvent,
    LeavingEvent,
    LoaderEvent,
    LoadErrorEvent,
    LogEvent,
    OptimizerEvent,
    OutputErrorEvent,
    RestoreEvent,
    RestorePointEvent,
    RewindEvent,
    RunEvent,
    SchedulerEvent,
    SkipEvent,
)
from stepwell_runtime.bus.subscription import Order, Subscription, fixed_name
from stepwell_runtime.errors import DeadlockDetectedException, MisconfigurationException, Suspension
from stepwell_runtime.state import TrainerFn, TrainerStatus
from stepwell_runtime.version import __version__

# isort: split
# Not public: checks of arguments, wording, and the details of a call.
from stepwell_runtime import limits
from stepwell_runtime.bus.events import Sender
from stepwell_runtime.bus.subscription import check_callable
from stepwell_runtime.errors import Rewind, add_note, nearest
from stepwell_runtime.limits import accumulation_at, int_if_whole, switch, whole_number
from stepwell_runtime.resume.asynchronous import asynchronous_origin
from stepwell_runtime.state import RunningStage, RunOptions
from stepwell_runtime.visibility import handed_out, internal

if TYPE_CHECKING:
    from stepwell_runtime.api.with_torch import *
    from stepwell_runtime.bus.typed import Decorator, Mismatch, Options
else:

    def __getattr__(name):
        if name.startswith("_") or name == "with_torch":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.with_torch"), name)
