"""What the watchdog reports."""

from __future__ import annotations

import sys
import threading
import traceback
from dataclasses import dataclass
from typing import Any

from stepwell.remote.text import printable
from stepwell_runtime.api import handed_out

_FRAME = '  File "{file}", line {line}, in {function}\n    {code}\n'


@handed_out
@dataclass(frozen=True)
class Stall:
    """One state that has lasted too long. `str(stall)` is the report."""

    #: The innermost machine, and the state that it is stuck in.
    machine: str
    state: str
    #: All open passes, outermost first, with the epoch and the batch.
    path: str
    #: How long nothing has moved, and how long that was allowed.
    seconds: float
    allowed: float
    #: The subscriber that is running, if one is.
    handler: str | None
    #: Each thread's Python stack under the thread's name, the training thread first, then any worker that is loading.
    stacks: dict[str, str]

    def __str__(self) -> str:
        lines = [f"The run has not moved for {self.seconds:.1f} s (allowed: {self.allowed:.1f} s). It is at:"]
        lines.append(f"  {self.path}")
        if self.handler is not None:
            lines.append(f"  in the handler {self.handler}")
        lines.append("If this is normal, allow more time: Trainer(watchdog=3600), or stepwell run --watchdog 3600.")
        for thread, stack in self.stacks.items():
            lines += ["", f"{thread}:", *stack.rstrip().split("\n")]
        return "\n".join(map(printable, lines))


def all_stacks(training_thread: int, workers: list[dict[str, Any]]) -> dict[str, str]:
    """The stacks of all threads but the calling one, and after the training thread's those of `workers`."""
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    frames = sys._current_frames()
    del frames[threading.get_ident()]
    stacks = {}
    for ident in sorted(frames, key=lambda ident: ident != training_thread):
        role = "Training thread" if ident == training_thread else "Thread"
        stacks[f"{role} {names.get(ident, 'without a name')} ({ident})"] = "".join(
            traceback.format_stack(frames[ident])
        )
    loading = {f"Loader worker (pid {each['pid']})": "".join(map(_FRAME.format_map, each["stack"])) for each in workers}
    return {**dict(list(stacks.items())[:1]), **loading, **stacks}
