"""The launcher's state on disk: a private folder for each script, and in it a folder for each fit.

A fit's folder is named after the start that owns it, and each start holds a lock on a file of its own name for as long
as it lives. A later start takes over a dead one's fit by renaming the folder, which only one of them can do.
"""

from __future__ import annotations

import dataclasses
import errno
import fcntl
import hashlib
import json
import os
import re
import shutil
import stat
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from stepwell import storage
from stepwell.launcher import sources
from stepwell.launcher.script import Command
from stepwell_runtime.api import MisconfigurationException

VARIABLE = "STEPWELL_STATE_DIR"
FORMAT = 1
_RECORD = "fit.json"
_FIT = re.compile(r"([0-9a-f]{16})-[0-9a-f]{16}")
_ELSEWHERE = f"set {VARIABLE} to another folder"


def new_id() -> str:
    return os.urandom(8).hex()  # Not `random`, whose numbers are the script's.


@dataclass
class Fit:
    """What is known of one call of `fit` without opening its checkpoints."""

    id: str
    start: str
    #: The thread that made the trainer, the fit that it had run before this one, and when this one began.
    thread: str
    after: str | None
    began: float
    #: The arguments and the working folder.
    command: dict[str, Any]
    #: Digests of the script and its modules, and of the files that the arguments and the data name.
    code: dict[str, str]
    inputs: dict[str, str]
    #: What `identity` says of it. `loaders` is known only once they have been asked for.
    settings: dict[str, str]
    seed: int
    loaders: str | None = None
    #: The saved fit that it didn't go on from, since something had changed.
    passed_over: str | None = None
    #: The starts that owned it before.
    formerly: list[str] = field(default_factory=list)
    #: That of its latest checkpoint.
    step: int | None = None
    #: "running", which a killed fit stays, "stopped", "continued" by a later call, "failed" or "finished".
    outcome: str = "running"
    format: int = FORMAT


class Store:
    """The saved fits of one script."""

    def __init__(self, command: Command) -> None:
        target = os.path.join(os.getcwd(), command.target)
        key = os.fsencode(f"{os.geteuid()} {target if command.is_module else os.path.realpath(target)}")
        name = re.sub(r"[^\w.-]", "_", os.path.basename(os.path.normpath(target)))[:60]
        self.folder = os.path.join(root(), f"{name}-{hashlib.sha256(key).hexdigest()[:12]}")

    def enter(self, start: str) -> None:
        """Marks `start` as live until this process ends. A forked child doesn't inherit a lock of this kind."""
        unlocked = os.path.join(self.folder, f"{start}.new")
        try:
            while True:
                os.makedirs(self.folder, 0o700, exist_ok=True)
                with suppress(FileNotFoundError):  # Another start has just left, and removed the empty folder.
                    check_private(self.folder)
                    descriptor = os.open(unlocked, os.O_CREAT | os.O_RDWR, 0o600)
                    break
            with suppress(OSError):  # Some cluster file systems have no locks.
                fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            os.rename(unlocked, self._lock_of(start))
        except OSError as error:
            raise MisconfigurationException(
                f"The state can't be kept in {self.folder}: {error.strerror}. Please {_ELSEWHERE}."
            ) from error

    def leave(self, start: str) -> None:
        """Also clears away what killed starts have left that is of no use."""
        live = self.live_starts(start) - {start}
        for fit in self.fits():
            if fit.step is None and fit.start not in live:
                self.remove(fit)
        with suppress(OSError):
            for name in os.listdir(self.folder):
                if name.endswith(".lock") and not self._is_live(name.removesuffix(".lock"), start):
                    storage.remove(os.path.join(self.folder, name))
            storage.remove(self._lock_of(start))
            os.rmdir(self.folder)

    def live_starts(self, own: str) -> set[str]:
        names = map(os.path.basename, storage.files_in(self.folder))
        starts = {name.removesuffix(".lock") for name in names if name.endswith(".lock")}
        return {own, *(each for each in starts if self._is_live(each, own))}

    def _is_live(self, start: str, own: str) -> bool:
        if start == own:  # Opening and closing that file would release this process's lock.
            return True
        try:
            with open(self._lock_of(start), "rb") as file:
                fcntl.lockf(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            return error.errno in (errno.EACCES, errno.EAGAIN)
        return False

    def _lock_of(self, start: str) -> str:
        return os.path.join(self.folder, f"{start}.lock")

    def fits(self) -> list[Fit]:
        """In the order in which they began. One whose record can't be read, as a later release's, is left alone."""
        found = []
        for path in storage.folders_in(self.folder):
            if named := _FIT.fullmatch(os.path.basename(path)):
                with suppress(OSError, ValueError, TypeError), open(os.path.join(path, _RECORD), "rb") as file:
                    found.append(Fit(**{**json.load(file), "start": named[1]}))
        return sorted((each for each in found if each.format == FORMAT), key=lambda each: each.began)

    def path_of(self, fit: Fit) -> str:
        return os.path.join(self.folder, f"{fit.start}-{fit.id}")

    def write(self, fit: Fit) -> None:
        for folder in (self.folder, self.path_of(fit)):
            os.makedirs(folder, 0o700, exist_ok=True)
        text = json.dumps(dataclasses.asdict(fit)).encode()
        storage.write(os.path.join(self.path_of(fit), _RECORD), lambda file: file.write(text))

    def forget_written(self, start: str) -> None:
        """A file that has changed while `start` was running is one that it writes, and no input of its fits."""
        for fit in self.fits():
            if fit.start == start and (written := sources.changed(fit.inputs)):
                fit.inputs = {path: digest for path, digest in fit.inputs.items() if path not in written}
                self.write(fit)

    def take_over(self, fit: Fit, start: str) -> Fit | None:
        """`None` if another start was quicker."""
        own = dataclasses.replace(fit, start=start, formerly=[*fit.formerly, fit.start])
        try:
            os.rename(self.path_of(fit), self.path_of(own))
        except FileNotFoundError:
            return None
        return own

    def remove(self, fit: Fit) -> None:
        # Renamed first, so that a fit which another start is taking over stays whole.
        with suppress(OSError):
            os.rename(self.path_of(fit), doomed := f"{self.path_of(fit)}.removed")
            shutil.rmtree(doomed)


def root() -> str:
    if chosen := os.environ.get(VARIABLE):
        if not storage.is_local(chosen):
            raise MisconfigurationException(f"{VARIABLE}={chosen} is a URL. Give a folder on a local or shared disk.")
        return os.path.realpath(os.path.expanduser(chosen))
    shared = os.environ.get("XDG_STATE_HOME", "")
    return os.path.realpath(f"{shared if os.path.isabs(shared) else os.path.expanduser('~/.local/state')}/stepwell")


def check_private(path: str) -> None:
    """Raises unless only this user can have written `path`: a folder that is closed to others, or a file in one."""
    found = os.lstat(path)
    if stat.S_ISLNK(found.st_mode):
        problem = f"is a symbolic link. Remove it, or {_ELSEWHERE}"
    elif found.st_uid != os.geteuid():
        problem = f"belongs to user {found.st_uid}. Please {_ELSEWHERE}"
    elif stat.S_ISDIR(found.st_mode) and found.st_mode & 0o077:
        problem = f"has mode {stat.S_IMODE(found.st_mode):o}. If you trust it, run chmod 700 on it, or else remove it"
    else:
        return
    raise MisconfigurationException(f"Saved state can run code, so it must be yours alone, and {path} {problem}.")
