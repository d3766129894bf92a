"""The handle of a job. It holds nothing open, so any number of them may be made and dropped."""

from __future__ import annotations

import os
import shutil
import signal
from collections.abc import Generator, Sequence
from contextlib import suppress
from typing import Any, Literal

from stepwell import storage
from stepwell.jobs.events import JobEvents
from stepwell.jobs.sockets import Sockets
from stepwell.jobs.waiting import Steps, afinish, finish
from stepwell.launcher.job_folder import JobFolder
from stepwell.remote import NoAnswer, RemoteError, RunAddress, ask, live_runs
from stepwell.remote.tie import describe_end
from stepwell_runtime.api import MisconfigurationException, handed_out

Outcome = Literal["finished", "stopped", "failed", "killed"]
Status = Literal["running", "paused", "finished", "stopped", "failed"]


class JobFailed(RuntimeError):
    """A job's script raised, exited with an error or was killed. The message has its traceback, if there is one."""


@handed_out
class Job:
    """A script under `stepwell run`, as `launch` and `attach` return it. `await job` is `job.wait()` for asyncio.

    After its `timeout`, a method raises `TimeoutError`. What it has asked of the job by then stands.
    """

    def __init__(self, folder: JobFolder) -> None:
        self._folder, self._sockets = folder, Sockets(folder)

    @property
    def id(self) -> str:
        """What `attach` takes."""
        return os.path.basename(self._folder.path)

    @property
    def pid(self) -> int:
        """The script's process, which is another after each restart."""
        return int(self._folder.read("process")["pid"])

    @property
    def output_path(self) -> str:
        """The file that gets the script's standard output and error."""
        return self._folder.file("output.log")

    @property
    def status(self) -> Status:
        """One of "running", "paused", "finished", "stopped" and "failed", which includes a job that was killed."""
        if (outcome := self.outcome) is not None:
            return "failed" if outcome == "killed" else outcome
        with suppress(RemoteError):
            if (run := self._sockets.present()) is not None and ask(run, "watch")["paused"]:
                return "paused"
        return "running"

    @property
    def outcome(self) -> Outcome | None:
        """`None` until the job has ended, and then "finished", "stopped", "failed" or "killed"."""
        if self._folder.is_live():
            return None
        outcome: Outcome = self._folder.read("ending").get("outcome", "killed")
        if not os.path.isdir(self._folder.path):
            raise MisconfigurationException(f"Job {self.id} was removed, and its outcome with it. Read that first.")
        return outcome

    @property
    def exception(self) -> JobFailed | None:
        """What `wait` raises, if the job has failed or was killed."""
        if self.outcome not in ("failed", "killed"):
            return None
        code, raised = self._folder.read("ending").get("code"), self._folder.read("exception")
        how = "was killed" if code is None else describe_end(code)
        if raised and raised["pid"] == self.pid:
            return JobFailed(f"Job {self.id} failed with {raised['summary']}\n\n{raised['traceback']}")
        return JobFailed(f"Job {self.id} {how}. Its output is in {self.output_path}.")

    def events(self, pattern: str | Sequence[str] | None = None, *, after: int = -1) -> JobEvents:
        """The events that match a glob or several, from the job's first one, or past the "index" `after`."""
        return JobEvents(self._folder, pattern, after)

    def snapshot(self, timeout: float | None = None) -> dict[str, Any] | None:
        """The first rank's snapshot. It waits for a run to begin, and is `None` if the job has ended."""
        return finish(self._snapshot(), timeout)

    def pause(self, timeout: float | None = None) -> bool:
        """Holds the job between two batches, and returns true then; false if it ended or was resumed first.

        Until `resume`, every later run of the job begins held too, also after a restart.
        """
        return finish(self._pause(), timeout)

    def step(self, n: int = 1, timeout: float | None = None) -> bool:
        """Pauses, lets `n` more batches finish, and is then like `pause`. If the run ends, the next is held."""
        return finish(self._step(n), timeout)

    def resume(self, timeout: float | None = None) -> None:
        """Lets the job go on."""
        finish(self._resume(), timeout)

    def save(self, path: str | os.PathLike[str] | None = None, timeout: float | None = None) -> str:
        """Saves a checkpoint between two batches, and returns its path. Raises `RemoteError` if that fails."""
        return finish(self._save(path), timeout)

    def stop(self) -> None:
        """Has the script save and end, as on SIGTERM, so that launching it again goes on. Doesn't wait for that."""
        if self._folder.is_live():
            with suppress(ProcessLookupError):
                os.kill(self._folder.read("process")["supervisor"], signal.SIGTERM)

    def kill(self) -> None:
        """Ends the job's processes at once, with no save and no restart. Doesn't wait for that."""
        if self._folder.is_live():
            with suppress(ProcessLookupError):
                os.killpg(self._folder.read("process")["supervisor"], signal.SIGKILL)

    def wait(self, timeout: float | None = None) -> Outcome:
        """Returns "finished" or "stopped" when the job has ended, or raises `JobFailed`."""
        return finish(self._wait(), timeout)

    def remove(self) -> None:
        """Deletes an ended job's folder and output. Its logs, checkpoints and saved state stay."""
        if self._folder.is_live():
            raise MisconfigurationException(f"Job {self.id} hasn't ended. Stop it and wait for it first.")
        self._sockets.present()
        shutil.rmtree(self._folder.path)

    # For asyncio. Cancelling one of these gives up the wait, and leaves the job alone.

    async def asnapshot(self, timeout: float | None = None) -> dict[str, Any] | None:
        """`snapshot`, without blocking the event loop."""
        return await afinish(self._snapshot(), timeout)

    async def apause(self, timeout: float | None = None) -> bool:
        """`pause`, without blocking the event loop."""
        return await afinish(self._pause(), timeout)

    async def astep(self, n: int = 1, timeout: float | None = None) -> bool:
        """`step`, without blocking the event loop."""
        return await afinish(self._step(n), timeout)

    async def aresume(self, timeout: float | None = None) -> None:
        """`resume`, without blocking the event loop."""
        await afinish(self._resume(), timeout)

    async def asave(self, path: str | os.PathLike[str] | None = None, timeout: float | None = None) -> str:
        """`save`, without blocking the event loop."""
        return await afinish(self._save(path), timeout)

    def __await__(self) -> Generator[Any, None, Outcome]:
        return afinish(self._wait(), None).__await__()

    def __repr__(self) -> str:
        return f"<Job {self.id}>"

    # The commands, for both forms.

    def _wait(self) -> Steps[Outcome]:
        while (outcome := self.outcome) is None or self._sockets.present():
            yield "over"
        if outcome != "finished":
            with suppress(RemoteError):
                live_runs()  # Clears away the sockets of the other ranks.
        if (exception := self.exception) is not None:
            raise exception
        return outcome

    def _run(self) -> Steps[RunAddress | None]:
        while self._folder.is_live():
            if (run := self._sockets.present(needed=True)) is not None:
                return run
            yield "in a run"
        return None

    def _ask(self, run: RunAddress, command: str, **arguments: Any) -> Steps[dict[str, Any] | None]:
        """The reply, or `None` if the run has ended."""
        once = command in ("step", "save")  # The run may have taken one whose reply came too late.
        while True:
            try:
                return ask(run, command, 30 if once else 0.8, wait=0.2 * (command == "save"), **arguments)
            except NoAnswer:
                if once:
                    raise
                yield "answering"
            except RemoteError:
                if command == "watch" or (state := (yield from self._ask(run, "watch"))) is None or state["ending"]:
                    return None
                raise

    def _snapshot(self) -> Steps[dict[str, Any] | None]:
        while (run := (yield from self._run())) is not None:
            if (snapshot := (yield from self._ask(run, "snapshot"))) is not None:
                return snapshot
            yield "in a run"
        return None

    def _want_pause(self, wanted: bool) -> RunAddress | None:
        with self._folder.steering():
            self._folder.paused = wanted
            return self._sockets.present(needed=True)

    def _pause(self) -> Steps[bool]:
        if (run := self._want_pause(True)) is not None:
            yield from self._ask(run, "pause")
        return (yield from self._until_held())

    def _until_held(self) -> Steps[bool]:
        while self._folder.paused and (run := (yield from self._run())) is not None:
            reply = yield from self._ask(run, "watch")
            if reply is not None and not reply["ending"] and (reply["paused"] or not reply["pausing"]):
                return bool(reply["paused"])
            yield "held"
        return False

    def _step(self, n: int) -> Steps[bool]:
        if type(n) is not int or n < 1:
            raise MisconfigurationException(f"{n=} isn't a number of batches. Give a whole number from 1.")
        if not (self._folder.paused and (yield from self._until_held())) and not (yield from self._pause()):
            return False
        if (run := self._sockets.present()) is not None:
            yield from self._ask(run, "step", n=n)
        return (yield from self._until_held())

    def _resume(self) -> Steps[None]:
        if (run := self._want_pause(False)) is not None:
            yield from self._ask(run, "resume")

    def _save(self, path: str | os.PathLike[str] | None) -> Steps[str]:
        path = None if path is None else storage.normalize(path)  # The job has another working folder.
        if (run := (yield from self._run())) and (reply := (yield from self._ask(run, "save", path=path))):
            call = {"error": None} if reply["done"] else None
            while call is None and (snapshot := (yield from self._ask(run, "snapshot"))):
                if (call := snapshot["calls"].get(reply["call"])) is None:
                    yield "saved"
            if call is not None:
                if call["error"]:
                    raise RemoteError(call["error"])
                return str(reply["path"])
        raise RemoteError(f"The run of job {self.id} ended before it reported the save. Use its last checkpoint.")
