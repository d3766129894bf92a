"""Lightning's `Trainer`, with Stepwell's runtime driving the batches.

Lightning still builds the trainer, sets a run up, tears it down, and reads and writes its checkpoint files. Its loop
objects, called *holders* here, keep the counters, loaders and logged values that its callbacks read.

    trainer.py          what the subclass overrides; `unified.py` and `standalone.py` make it for each package name
    installing.py       `install`; `imports.py` lets it wait for the script's own import
    package.py          one package's modules and version, and whether a method is still Lightning's own
    holders.py          Lightning's loops and connectors, as they hand over to the runtime
    runtime.py          the `Runtime` whose flags, counters and optimizers are the trainer's
    run.py              the runtime's phases, laid over Lightning's set-up
    loops/              our loops, going by the holders' rules
    hooks.py            subscribes the hooks that somebody overrides
    fast_log.py         `self.log`, without the checks that the same call has passed before
    data/               Lightning's fetcher, with a position that can be saved and sought
    state/              what an exact resume needs beyond Lightning's own checkpoint
    ranks.py            several processes
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from stepwell.lightning.installing import default_trainer, install

if TYPE_CHECKING:
    from stepwell.lightning.unified import Trainer
else:

    def __getattr__(name: str) -> Any:
        if name != "Trainer":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return default_trainer()


__all__ = ["Trainer", "install"]
