"""One start of a command, from before its first line until the process ends."""

from __future__ import annotations

import atexit
import functools
import math
import os
import sys
import time
import traceback
from contextlib import suppress
from types import ModuleType
from typing import Any

from stepwell.launcher import job_folder, script, sources
from stepwell.launcher.restarts import RESTART_COUNT
from stepwell.launcher.script import Command
from stepwell.launcher.store import Store, new_id
from stepwell.lightning import install
from stepwell.lightning.imports import AfterImport
from stepwell_runtime.api import MisconfigurationException

#: Whatever starts a job again repeats its `--fresh`, which was meant only for the first time.
_RESTART_COUNTS = ("TORCHELASTIC_RESTART_COUNT", "SLURM_RESTART_COUNT", RESTART_COUNT)
_SAVE_EVERY = "STEPWELL_SAVE_EVERY"

#: The start that this process is a part of.
_present: Start | None = None


class Start:
    """Goes to each worker that the script spawns, and sets that up in the same way when it is unpickled."""

    def __init__(
        self,
        command: Command,
        *,
        fresh: bool = False,
        accept_changes: bool = False,
        heal: bool = False,
        restarts: int = 0,
        watchdog: float | None = None,
    ) -> None:
        command.check()
        self.command, self.id, self.began, self.store = command, new_id(), time.time(), Store(command)
        self.fresh = fresh and all(os.environ.get(name, "0") == "0" for name in _RESTART_COUNTS)
        self.accept_changes = accept_changes
        self.heal, self.restarts, self.watchdog = heal, restarts, watchdog
        #: Seconds between saves, if the user has chosen.
        self.save_every = _seconds(_SAVE_EVERY)
        self.described = {
            "arguments": list(command.arguments),
            "working folder": os.getcwd(),
            "array task": os.environ.get("SLURM_ARRAY_TASK_ID"),
        }
        values = (each.rpartition("=")[2].lstrip("@") for each in command.arguments)
        #: The files that the arguments name, such as a config.
        self.inputs = sources.digests_of([*command.arguments, *values])
        #: Whether the last run in this process was cut short from outside. The exit code may be 0 all the same.
        self.stopped = False
        #: If `stepwell.jobs` has launched the command.
        self.job = job_folder.JobFolder(path) if (path := os.environ.get(job_folder.VARIABLE)) else None
        self._pid, self._returned = os.getpid(), False

    def prepare(self) -> None:
        """All that may be refused, before the script begins."""
        self.store.enter(self.id)
        # First, so that it comes after the script's threads and its own exit handlers.
        atexit.register(self._end)
        live = self.store.live_starts(self.id)
        for fit in self.store.fits() if self.fresh else ():
            if fit.start not in live and fit.command == self.described:
                self.store.remove(fit)
        sources.first_digest_of(os.path.join(os.getcwd(), self.command.target))
        self._activate()

    def run(self) -> None:
        """Raises what the script raises."""
        try:
            script.run(self.command)
        except SystemExit as ending:
            self._returned = ending.code in (None, 0)
            raise
        except BaseException as error:
            self._tell_hosts(error)
            raise
        self._returned = True

    def _tell_hosts(self, error: BaseException) -> None:
        """The job's other ranks write to its output only."""
        with suppress(OSError):
            if self.job is not None and self.job.read("process").get("pid") == os.getpid():
                summary = f"{type(error).__name__}: {error}".partition("\n")[0][:300]
                text = "".join(traceback.format_exception(error))[-50_000:]
                self.job.write("exception", pid=os.getpid(), summary=summary, traceback=text)

    def _end(self) -> None:
        if os.getpid() != self._pid:
            return
        fits, live = self.store.fits(), self.store.live_starts(self.id)
        own = [each for each in fits if each.start == self.id]
        if self._returned and not (self.stopped or any(each.outcome == "stopped" for each in own) or _a_rank_failed()):
            earlier, steps = {start for each in own for start in each.formerly}, sum(each.step or 0 for each in own)
            for fit in fits:
                # A short trial of an edited script must not cost the long run that was interrupted before it.
                overtaken = sum(each.step or 0 for each in fits if each.start == fit.start) <= steps
                outdated = overtaken and fit.command == self.described and sources.edited(fit.code)
                if fit.start == self.id or (fit.start not in live and (fit.start in earlier or outdated)):
                    self.store.remove(fit)
        self.store.leave(self.id)

    def _activate(self) -> None:
        global _present
        _present = self
        install()
        actions = {
            "lightning.pytorch.strategies.launchers.subprocess_script": _follow_into_ranks,
            "pytorch_lightning.strategies.launchers.subprocess_script": _follow_into_ranks,
            "stepwell.trainer.extensions": lambda module: module.registered.append(self._extend),
            "multiprocessing.spawn": self._follow_into_workers,
            "joblib.externals.loky.backend.spawn": self._follow_into_workers,
        }
        AfterImport(actions).watch()

    def _extend(self, runtime: Any) -> None:
        from stepwell.history.plugin import History
        from stepwell.launcher.plugin import Launcher

        runtime.add_plugin(Launcher(self))
        if self.job is not None:
            from stepwell.launcher.job_link import JobLink

            runtime.add_plugin(JobLink(self.job))
        if (history := runtime.find_plugin(History)) is not None:
            history.launched = history.without_logger = True
        if self.heal:
            from stepwell.healing import add_healing

            add_healing(runtime)
        if self.restarts:
            from stepwell.launcher.hangs import EndOnHang

            runtime.add_plugin(EndOnHang(self.watchdog))

    def options(self) -> list[str]:
        """Those that each rank of the job needs."""
        given = {"--restarts": self.restarts, "--watchdog": self.watchdog}
        return [*["--heal"] * self.heal, *(f"{name}={value}" for name, value in given.items() if value)]

    def _follow_into_workers(self, spawning: ModuleType) -> None:
        """A worker unpickles this data before it imports the script, and passes over a key that it doesn't know."""
        describe = spawning.get_preparation_data

        @functools.wraps(describe)
        def with_start(*args: Any, **kwargs: Any) -> dict[str, Any]:
            return {**describe(*args, **kwargs), "stepwell_start": self}

        vars(spawning)["get_preparation_data"] = with_start

    def __reduce__(self) -> tuple[Any, ...]:
        return _join, (vars(self),)


def _join(state: dict[str, Any]) -> Start:
    if _present is not None:
        return _present
    start = Start.__new__(Start)
    vars(start).update(state)
    start._activate()
    return start


def _follow_into_ranks(launching: ModuleType) -> None:
    """Lightning starts the other ranks with `python` and `sys.argv`. Stepwell's strategies repeat the whole command."""
    basic, hydra = launching._basic_subprocess_cmd, launching._hydra_subprocess_cmd

    def under_launcher(command: list[str]) -> list[str]:
        return [command[0], "-m", "stepwell", "run", *(_present.options() if _present else ()), *command[1:]]

    def for_hydra(*args: Any, **kwargs: Any) -> Any:
        command, folder = hydra(*args, **kwargs)
        return under_launcher(command), folder

    vars(launching).update(_basic_subprocess_cmd=lambda: under_launcher(basic()), _hydra_subprocess_cmd=for_hydra)


def _a_rank_failed() -> bool:
    """Of the ranks that this process has started. It has waited for them by now."""
    launch = sys.modules.get("stepwell.distributed.launching.launch")
    return launch is not None and launch.a_child_failed()


def _seconds(name: str) -> float | None:
    if not (text := os.environ.get(name)):
        return None
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not seconds >= 0:
        raise MisconfigurationException(f"{name}={text} is not a time. Give seconds, from 0.")
    return seconds
