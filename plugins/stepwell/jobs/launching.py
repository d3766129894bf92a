"""Starting a job, and finding it again."""

from __future__ import annotations

import fcntl
import os
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence

from stepwell.jobs.job import Job
from stepwell.launcher import job_folder, store
from stepwell.launcher.job_folder import JobFolder
from stepwell.launcher.restarts import RESTART_COUNT
from stepwell_runtime.api import MisconfigurationException

_ID = re.compile(r"[0-9a-f]{16}")
#: Not `-m`, under which a file in the job's working folder could stand in for a module that this one needs.
_BOOT = """
import sys
sys.path[:] = filter(None, sys.path)
from stepwell.jobs.supervisor import main
main(sys.argv[1], int(sys.argv[2]))
"""


def launch(
    arguments: Sequence[str | os.PathLike[str]],
    *,
    restarts: int = 0,
    paused: bool = False,
    cwd: str | os.PathLike[str] | None = None,
    env: Mapping[str, str] | None = None,
) -> Job:
    """Starts `stepwell run` with `arguments`, such as `["train.py", "--lr", "0.1"]`. No shell reads them.

    With `paused`, the job is held before its first batch. `env` is added to this process's environment.
    """
    if not (isinstance(arguments, list | tuple) and arguments):
        raise MisconfigurationException(
            f"{arguments=!r:.200} isn't a list of arguments, and no shell will split it. "
            "Give one such as ['train.py', '--lr', '0.1']."
        )
    for each in arguments:
        if not isinstance(each, str | os.PathLike) or "\0" in os.fsdecode(each):
            raise MisconfigurationException(f"The argument {each!r:.200} isn't text. Give text without NUL, or a path.")
    if type(restarts) is not int or restarts < 0:
        raise MisconfigurationException(f"{restarts=} is no number of times. Give a whole number from 0.")
    words, cwd = [os.fsdecode(each) for each in arguments], os.path.abspath(cwd or ".")
    if not os.path.isdir(cwd):
        raise MisconfigurationException(f"{cwd=} isn't a folder. Make it first.")
    if not (words[0].startswith("-") or os.path.exists(os.path.join(cwd, words[0]))):
        raise MisconfigurationException(f"There is no file {words[0]!r} in {cwd}. Give a script, or -m and a module.")
    os.makedirs(store.root(), 0o700, exist_ok=True)
    os.makedirs(_home(), 0o700, exist_ok=True)
    store.check_private(_home())
    folder = JobFolder(os.path.join(_home(), store.new_id()))
    os.mkdir(folder.path, 0o700)
    try:
        folder.paused = paused
        _start(folder, [*[f"--restarts={restarts}"] * bool(restarts), *words], cwd, env or {})
    except Exception:
        shutil.rmtree(folder.path, ignore_errors=True)
        raise
    return Job(folder)


def _start(folder: JobFolder, command: list[str], cwd: str, added: Mapping[str, str]) -> None:
    env = {"PYTHONUNBUFFERED": "1", **os.environ, **added, job_folder.VARIABLE: folder.path}
    env.pop(RESTART_COUNT, None)
    reading, ready = os.pipe()
    with open(reading, "rb") as pipe, open(ready, "wb") as other_end, open(folder.file("lock"), "wb") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # The supervisor inherits it, so the job never seems over too early.
        folder.write("job", format=job_folder.FORMAT, command=command, cwd=cwd, began=time.time())
        with open(folder.file("output.log"), "ab") as output:
            subprocess.run(
                [sys.executable, "-c", _BOOT, folder.path, str(ready)],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                cwd=cwd,
                env=env,
                pass_fds=(ready, lock.fileno()),
                check=False,
            )
        other_end.close()
        pipe.read()
    if not folder.read("process"):
        with open(folder.file("output.log"), errors="replace") as file:
            raise MisconfigurationException(f"The job could not start: {file.read()[-2000:].strip()}")


def attach(id: str) -> Job:
    """The job with this `id`, whichever process of this user launched it, and whether or not it has ended."""
    if not (isinstance(id, str) and _ID.fullmatch(id) and os.path.isdir(path := os.path.join(_home(), id))):
        raise MisconfigurationException(f"There is no job {id!r:.80} in {_home()}. `jobs.find_jobs()` lists them.")
    store.check_private(_home())
    folder = JobFolder(path)
    if (found := folder.read("job").get("format")) != job_folder.FORMAT:
        raise MisconfigurationException(
            f"Job {id} has format {found}, and this release reads {job_folder.FORMAT}. Use the one that launched it."
        )
    return Job(folder)


def find_jobs() -> list[Job]:
    """This user's jobs that haven't been removed, oldest first."""
    if not os.path.isdir(_home()):
        return []
    store.check_private(_home())
    folders = [JobFolder(os.path.join(_home(), name)) for name in os.listdir(_home()) if _ID.fullmatch(name)]
    found = [(each.read("job"), each) for each in folders if each.read("process")]
    known = [(facts["began"], each) for facts, each in found if facts.get("format") == job_folder.FORMAT]
    return [Job(each) for _, each in sorted(known, key=lambda pair: pair[0])]


def _home() -> str:
    return os.path.join(store.root(), "jobs")
