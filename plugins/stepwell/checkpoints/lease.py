"""One writer for a run: the process that resumed it last.

A lock can't say this. Object stores have none, and a frozen process would keep its lock from the job that replaces it.
So each `fit` is a numbered *attempt* of its run, and writes that number into its checkpoints. Before a process
replaces or removes a file, it looks for a later attempt. A resumed `fit` also announces itself in a small file under
the root folder, since its first checkpoint may be hours away.
"""

from __future__ import annotations

import json
import logging
import os
import secrets
import socket
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from stepwell import storage
from stepwell.checkpoints.format import files, sharded

log = logging.getLogger("stepwell")

#: The key of the attempt in a checkpoint's header, and the folder of the announcements.
KEY = "writer"
FOLDER = ".stepwell_writers"
#: That of an announcement. A reader heeds one of any format that has an attempt's keys, since it may be a rival's.
FORMAT = 1
_IN_THE_ROOT = (".pl_auto_save", "hpc_ckpt_")
#: How many times as long as a look has taken `held_lately` goes without another.
_REST = 300

#: `run`, `number`, `began`, `process`, and the `folders` that it writes to, relative to the root where they are in it.
Attempt = dict[str, Any]


class Lease:
    """The right of this process to write the run's files. With several ranks, only the first one's is ever begun."""

    def __init__(self) -> None:
        self.attempt: Attempt | None = None
        #: The later attempt, once one has been seen.
        self.lost_to: Attempt | None = None
        self._root = ""
        #: For each owner, its folder and how the names of its checkpoints end. A log folder has none.
        self._watched: dict[int, tuple[str, str | None]] = {}
        #: The stamp that each checkpoint had when it was last looked at.
        self._seen: dict[str, Any] | None = None
        self._announcement: str | None = None
        self._saved = False
        self._next_check = 0.0
        #: Ends the run. It's there from `begin` to `end`.
        self._stop: Callable[[], None] | None = None

    def watch(self, owner: object, folder: str, extension: str | None = None) -> None:
        """Says, before the run's state is restored, that `owner` is going to write to `folder`."""
        self._watched = {
            **self._watched,
            id(owner): (storage.split(storage.join(storage.normalize(folder), "_"))[0], extension),
        }

    def begin(self, root: str, source: tuple[str, Mapping[str, Any]] | None, searched: bool, stop: Any) -> None:
        """Starts an attempt. `source` is the path and the header of the checkpoint of this experiment that it resumes.

        Without one, it goes on from `attempt`, or if that is `None` begins a run.
        """
        self._root, self._seen, self._saved, self._next_check = root, None, False, 0.0
        if not self._watched:
            self.attempt = self.lost_to = None
            return
        folders = {self._relative(folder) for folder, _ in self._watched.values()}
        earlier = self.attempt
        if source is not None:
            earlier, (path, header) = None, source
            theirs = header.get(KEY) or {"run": header.get("id"), "number": 0, "folders": []}
            home = self._relative(storage.split(storage.normalize(path))[0])
            # A run that is given a file, and writes somewhere else, is a branch: the first may go on beside it.
            if theirs["run"] and (searched or not folders.isdisjoint([home, *theirs["folders"]])):
                earlier = theirs
            if searched and home in theirs["folders"]:
                folders.add(home)  # An earlier log version, whose files it prunes.
        if source is not None or earlier is None:
            self.lost_to = None
        if self.lost_to is not None:
            self._lose(self.lost_to, stop)
            return
        self.attempt = {
            "run": secrets.token_hex(8) if earlier is None else earlier["run"],
            "number": 1 if earlier is None else earlier["number"] + 1,
            "began": time.time(),
            "process": f"PID {os.getpid()} on {socket.gethostname()}",
            "folders": sorted(folders),
        }
        try:
            self._seen = self._stamps()
            if earlier is not None:
                self._announce(self.attempt, resumed=source is not None)
        except OSError as error:
            # The root may be read-only. The checkpoints of this attempt will announce it.
            log.debug("This run could not announce itself in %s: %s", root, error)
        self._stop = stop

    def end(self, trained: bool) -> None:
        try:
            self.held()
        finally:
            announcement, self._announcement, self._stop, self._watched = self._announcement, None, None, {}
            # Without a checkpoint, nothing else would tell an earlier process that the logs have gone on.
            if announcement is not None and (self._saved or not trained or self.lost_to is not None):
                with suppress(OSError):
                    storage.remove(announcement)
                    storage.remove_folder(storage.split(announcement)[0], with_contents=False)

    def held(self) -> bool:
        """Whether no later attempt has begun. On finding one it warns, and ends the run. Safe in any thread."""
        stop = self._stop
        if self.lost_to is None and stop is not None:
            try:
                later = next(filter(self._is_later, self._attempts()), None)
            except OSError as error:
                later = None  # A store that is away fails the write too, with an error that says so.
                log.debug("Could not look for another writer of this run: %s", error)
            if later is not None and self.lost_to is None:
                self._lose(later, stop)
        return self.lost_to is None

    def held_lately(self) -> bool:
        """`held`, for callers that ask often: looking takes a small part of their time. After a freeze it does look."""
        if (now := time.monotonic()) >= self._next_check:
            self.held()
            self._next_check = now + _REST * (time.monotonic() - now)
        return self.lost_to is None

    def allows(self, path: str) -> bool:
        """Whether a checkpoint may be written to `path`. A new file outside the run's folders harms nobody."""
        if self.held():
            return True
        assert self.attempt is not None
        folder, name = storage.split(path)
        shared = self._relative(folder) in self.attempt["folders"] or name.startswith(_IN_THE_ROOT)
        return not (shared or storage.exists(path))

    def wrote(self, path: str) -> None:
        """Notes a checkpoint of this attempt, which then needn't be opened to see whose it is."""
        if path.endswith(storage.SHARED):
            self._saved = True
        elif self._stop is not None and self._seen is not None and self._is_watched(path):
            self._saved = True
            with suppress(OSError):
                self._seen[path] = storage.stamp(path)

    def _lose(self, later: Attempt, stop: Callable[[], None]) -> None:
        self.lost_to = later
        stop()
        warnings.warn(
            f"Another process ({later['process']}) has resumed this run, so this one stops, and writes no more of its "
            "checkpoints or logs. If the two are meant to be separate runs, give each its own default_root_dir, "
            "dirpath and log folder.",
            stacklevel=1,
        )

    def _is_later(self, other: Any) -> bool:
        own = self.attempt
        assert own is not None
        return bool(other["run"] == own["run"] and (other["number"], other["began"]) > (own["number"], own["began"]))

    def _shares_a_folder(self, other: Attempt) -> bool:
        """A copy of a run's folder, resumed under the same root, is no rival of the original."""
        assert self.attempt is not None
        return not set(other["folders"]).isdisjoint(self.attempt["folders"])

    def _attempts(self) -> Iterator[Attempt]:
        """Those that have announced themselves, or have saved since the last look."""
        yield from self._announced().values()
        stamps = self._stamps()
        if self._seen is None:
            self._seen = stamps
        for path, stamp in stamps.items():
            if self._seen.get(path) != stamp:
                with suppress(FileNotFoundError, files.CheckpointError):
                    other = files.peek(path).get(files.HEADER, {}).get(KEY)
                    in_the_root = path.startswith(tuple(storage.join(self._root, each) for each in _IN_THE_ROOT))
                    if other and (not in_the_root or self._shares_a_folder(other)):
                        yield other
                self._seen[path] = stamp

    def _stamps(self) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for folder in {self._root, *(folder for folder, ending in self._watched.values() if ending is not None)}:
            for path, stamp in storage.stamps_in(folder, self._is_watched).items():
                if stamp is not None:
                    found[path] = stamp
                    continue
                # The folder of a sharded checkpoint, or of the auto-saves of several ranks.
                for inner, each in storage.stamps_in(path, _heads_a_save).items():
                    found[inner if inner.endswith(storage.SHARED) else path] = each
        return found

    def _is_watched(self, path: str) -> bool:
        folder, name = storage.split(path)
        if folder == self._root.rstrip("/") and name.startswith(_IN_THE_ROOT):
            return True
        watched = self._watched.values()
        return any(ending is not None and name.endswith(ending) and folder == own for own, ending in watched)

    def _announce(self, own: Attempt, resumed: bool) -> None:
        earlier = self._announced()
        own["number"] = max([own["number"], *(each["number"] + 1 for each in earlier.values())])
        if resumed or earlier:
            path = storage.join(storage.join(self._root, FOLDER), f"{own['run']}-{secrets.token_hex(4)}.json")
            storage.write(path, lambda file: file.write(json.dumps({"format": FORMAT, **own}).encode()))
            self._announcement = path
            for each in earlier:
                storage.remove(each)

    def _announced(self) -> dict[str, Attempt]:
        """The announcements of this run's other attempts, by path."""
        assert self.attempt is not None
        found = {}
        for path in storage.files_in(storage.join(self._root, FOLDER)):
            if path != self._announcement and storage.split(path)[1].startswith(f"{self.attempt['run']}-"):
                with suppress(FileNotFoundError, ValueError, AttributeError, TypeError), storage.reading(path) as file:
                    other = json.load(file)
                    if other.keys() >= self.attempt.keys() and self._shares_a_folder(other):
                        found[path] = other
        return found

    def _relative(self, folder: str) -> str:
        """The same on every machine, wherever it has mounted the root."""
        return storage.join(folder, "").removeprefix(storage.join(self._root, ""))

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_stop": None, "_announcement": None, "_seen": None, "_watched": {}}


def _heads_a_save(path: str) -> bool:
    return path.endswith(storage.SHARED) or storage.split(path)[1] == sharded.INDEX
