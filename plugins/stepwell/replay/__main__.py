"""The process that runs the script. Its argument is a private folder, which has the request and takes all writes."""

from __future__ import annotations

import os
import pickle
import sys
from functools import partial
from types import ModuleType
from typing import Any

from stepwell.history import RunRecord
from stepwell.launcher import script
from stepwell.lightning import install
from stepwell.lightning.imports import AfterImport
from stepwell.replay.plan import Plan
from stepwell.replay.request import Request, tell
from stepwell.replay.scratch import Scratch

_NO_LIMIT = 1e9


class _Process:
    def __init__(self, folder: str) -> None:
        with open(os.path.join(folder, "request"), "rb") as file:
            self._request: Request = pickle.load(file)
        self._plan = Plan(RunRecord(self._request.record), self._request.step)
        self._scratch, self._fits = Scratch(folder), 0

    def run(self) -> int:
        if self._request.store is not None:
            install()
        # torch isn't imported here, since the script may set variables that it reads.
        actions = {
            "torch": self._seed,
            "stepwell.trainer.extensions": lambda module: module.registered.append(self._extend),
        }
        AfterImport({**actions, **self._scratch.after_imports()}).watch()
        try:
            script.run(self._request.command)
        except SystemExit as ending:
            if isinstance(ending.code, str):
                print(ending.code, file=sys.stderr)
        tell("The script has ended without calling the fit that was recorded. Does it skip work that it finds done?")
        return 1

    def _seed(self, torch: ModuleType) -> None:
        """A script that sets no seed has one all the same."""
        if type(seed := self._plan.origin.settings.get("seed")) is int:
            torch.manual_seed(seed)

    def _extend(self, runtime: Any) -> None:
        from stepwell.healing import add_healing
        from stepwell.history.plugin import History
        from stepwell.orders import Slot
        from stepwell.watchdog import Watchdog

        self._scratch.take_in(runtime)
        if self._request.heal:
            add_healing(runtime)
        if self._request.pdb and (watchdog := runtime.find_plugin(Watchdog)) is not None:
            watchdog.limit = _NO_LIMIT
        if (history := runtime.find_plugin(History)) is not None:
            history.without_logger |= self._request.store is not None
            runtime.on("run.ready", partial(self._count, runtime, history), order=Slot.LAUNCH - 1, durable=True)

    def _count(self, runtime: Any, history: Any, event: Any) -> None:
        from stepwell.replay.plugin import Replay

        for callback in runtime.callbacks:
            if any("ProgressBar" in kind.__name__ for kind in type(callback).__mro__):
                getattr(callback, "disable", bool)()
        if event.options.fn == "fit" and history.is_kept():
            self._fits += 1
            if self._fits == self._plan.attempt.call + 1:
                Replay(runtime, self._plan, self._request, event)


if __name__ == "__main__":
    sys.exit(_Process(sys.argv[1]).run())
