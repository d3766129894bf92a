"""Every order at which a built-in subscriber is heard, beside the five of `Order`. The docs list this table."""

from __future__ import annotations

from enum import IntEnum

from stepwell_runtime.api import Order


class Slot(IntEnum):
    """Users place their own subscribers by these numbers, so they stay as they are."""

    purpose: str

    def __new__(cls, order: int, purpose: str = "") -> Slot:
        slot = int.__new__(cls, order)
        slot._value_, slot.purpose = order, purpose
        return slot

    LAUNCH = -10_000_000, "Starting workers, before anybody has a file or a thread that a copy couldn't use"
    FIRST = -1_000_000, "Control opens its session, and a profiler starts its clock"
    INSPECTOR_OPEN = -999_999, "The inspector opens, since any later subscriber may be the one that hangs"
    JOURNAL = -900, "The journal records the move, so that it names the state in which a handler hangs"
    PREPARE = 0, "Making ready what the others read, such as the point of a rewind"
    FINISH_GRADIENTS = 5, "FSDP finishes a batch's gradients, before the ranks meet"
    SYNC = 10, "The ranks fall into step, and the place of a failure is noted"
    WATCHDOG_START = 20, "The watchdog starts"
    BEFORE_RECOVER = 49, "A callback's loaded state is tied to the live objects that it names"
    RECOVER = 50, "Restore points are taken, and a resume undoes what the start hooks did"
    AFTER_RECOVER = 51, "That callback's state is loaded again"
    UNFREEZE = 60, "A resume brings back which layers were frozen"
    SIGNALS = 80, "The handlers of SIGTERM and Ctrl-C are installed"
    CONVERT = 90, "Casting to the precision, the wrappers of DDP and FSDP, and the auto-save"
    BEFORE_PLACE = Order.PLACE - 1, "Metrics open a pass or a batch, before any hook can log"
    AFTER_PLACE = Order.PLACE + 1, "The ranks join, and share their log version"
    BEFORE_USER = Order.USER - 1, "Outputs and weights are noted, before a hook can change them"
    AFTER_USER = (
        Order.USER + 1,
        "Frozen layers are noted, and `check_resume` notes where the run is",
    )
    BEFORE_DECIDE = Order.DECIDE - 1, "Metrics close a pass or a batch, so that decisions can read them"
    AFTER_REPORT = Order.REPORT + 1, "Callbacks are released, and averaged weights go into a checkpoint"
    SCORED_WEIGHTS = Order.REPORT + 2, "The weights that a validation scored go into a checkpoint"
    RELEASE_DEVICE = 550, "The module leaves the device"
    DISARM = 600, "What guarded a run or a save is taken away"
    AGREE = 700, "The ranks agree on what the subscribers have asked for"
    CONSOLE_CLOSE = 1000, "The console stops showing messages"
    SIGNALS_END = 1500, "The handlers of SIGTERM and Ctrl-C are removed; the innermost wrapper of a loader"
    WATCHDOG_END = 2500, "The watchdog ends"
    JOURNAL_CLOSE = 3500, "The journal closes"
    STREAM = 999_999, "Events go to a handle's stream"
    GATE = 1_000_000, "A pause holds the run, when everybody has heard of the batch; a profiler stops its clock"
    BREAKPOINT = 1_000_001, "A breakpoint holds the run"
    CONTROL_END = 1_000_002, "Control ends its session"
    LAST = 2_000_000, "The inspector closes"
