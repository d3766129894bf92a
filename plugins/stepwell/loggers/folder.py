"""What the loggers that write to `<save_dir>/<name>/version_<n>` have in common."""

from __future__ import annotations

import os
import posixpath
import re
from abc import abstractmethod
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from stepwell import storage
from stepwell.checkpoints.lease import Lease
from stepwell.loggers.hparams import as_dict
from stepwell.loggers.hparams_yaml import save_hparams_to_yaml
from stepwell.loggers.logger import Logger
from stepwell.storage import PathLike, locate
from stepwell.storage.retries import retried
from stepwell.strategies.process import rank_zero_only
from stepwell_runtime.api import MisconfigurationException, internal

_NO_HPARAMS = b"{}\n"


class FolderLogger(Logger):
    """A logger with a folder of its own, which is made when a run begins or something is written."""

    NAME_HPARAMS_FILE = "hparams.yaml"

    def __init__(self, save_dir: PathLike, name: str | None, version: int | str | None, prefix: str) -> None:
        if not isinstance(save_dir, str | os.PathLike):
            raise MisconfigurationException(f"save_dir={save_dir!r} isn't a path. Give a folder, such as 'logs'.")
        if not isinstance(name, str | os.PathLike | None):
            raise MisconfigurationException(f"name={name!r} can't name a folder. Give some text, or None.")
        if isinstance(version, bool) or not isinstance(version, int | str | None):
            raise MisconfigurationException(f"version={version!r} can't name a folder. Give a number, text or None.")
        self._save_dir, self._name, self._prefix = os.fspath(save_dir), os.fspath(name or ""), prefix
        if self._save_dir.startswith("~"):
            self._save_dir = os.path.expanduser(self._save_dir)
        self._version, self._numbered, self._claimed = version, version is None, False
        self.hparams: dict[str, Any] = {}
        self._hparams_changed = False
        self._first = ""
        #: The folder that was claimed before the run turned out to continue an earlier version.
        self._spare: str | None = None
        #: Whether this process writes, once a run has said so.
        self._writing: bool | None = None
        #: That of the last run, which knows whether another process has resumed it and now writes here.
        self._lease: Lease | None = None

    @property
    def name(self) -> str:
        return self._name

    @property
    def save_dir(self) -> str:
        return self._save_dir

    @property
    def root_dir(self) -> str:
        return self._join(self._save_dir, self._name)

    @property
    def version(self) -> int | str:
        """As given, or the next free number. If another run takes that number first, this one moves on."""
        if self._version is None:
            self._version = self._next_version()
        return self._version

    @property
    def log_dir(self) -> str:
        return self._folder_of(self.version)

    @property
    @internal
    def writes(self) -> bool:
        """Whether this process is the one that writes. In the others, every call is taken and does nothing."""
        return rank_zero_only(lambda: True, default=False)() if self._writing is None else self._writing

    @internal
    def lead(self) -> None:
        """Makes this process the one that writes, and claims the folder."""
        self._writing = True
        self.claim()

    @internal
    def write_under(self, lease: Lease | None) -> None:
        self._lease = lease

    def _may_write(self) -> bool:
        return self._lease is None or self._lease.held()

    @internal
    def hand_over(self) -> None:
        """Lets go of open files, since a copy of this logger in another process is about to write to them."""
        self._close()

    @internal
    def follow(self, version: int | str) -> None:
        """Takes the version that another process has claimed."""
        self._close()
        self._version, self._claimed, self._writing = version, True, False

    @internal
    def claim(self) -> None:
        """Makes the folder, and settles the version for good."""
        while not self._claimed and self.writes:
            system, folder = locate(self.log_dir)
            system.makedirs(folder, exist_ok=True)
            # A file decides, not the folder, since a script may have made `log_dir` to put things of its own there.
            taken = storage.exists(storage.normalize(self._join(self.log_dir, self.NAME_HPARAMS_FILE)))
            created = not taken and _create(system, f"{folder}/{self.NAME_HPARAMS_FILE}")
            self._claimed = created or not self._numbered
            if not self._claimed:
                self._version = max(int(self.version) + 1, self._next_version())

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """Adds to the hyperparameters that `save` writes."""
        self.hparams.update(as_dict(params))
        self._hparams_changed = bool(self.hparams)

    def save(self) -> None:
        self.claim()
        if self._hparams_changed and self.writes and self._may_write():
            save_hparams_to_yaml(self._join(self.log_dir, self.NAME_HPARAMS_FILE), self.hparams)
            self._hparams_changed = False

    @internal
    def identity(self) -> dict[str, Any] | None:
        """What `return_to` knows this version by, since a folder that was deleted leaves its number to another run."""
        try:
            self._first = self._first or self._first_entry(self.log_dir)
        except OSError:
            return None
        return {"name": self._name, "version": self.version, "first": self._first}

    @internal
    def return_to(self, identity: Mapping[str, Any], checkpoint: str) -> None:
        """Goes on in an earlier version, if that is still there and this logger was given none."""
        version = identity["version"]
        if not (self._numbered and isinstance(version, int)) or version == self.version:
            return
        folder = self._folder_of(version)
        if identity["name"] != self._name or not storage.exists(storage.normalize(folder)):
            return
        # A checkpoint from before the first entry can't name it, but shows whose folder it is by lying there.
        inside = not identity["first"] and storage.normalize(checkpoint).startswith(_as_prefix(folder))
        if inside or retried(folder, partial(self._first_entry, folder)) == identity["first"]:
            self._close()
            self._spare, self._version, self._first = self.log_dir, version, ""
            self._hparams_changed = bool(self.hparams)
            self._tidy_spares(self._spare)

    @internal
    def drop_spare(self, never_began: bool = False) -> None:
        """Removes the folder that `return_to` left, or that of a run which `never_began`, if nothing is in it."""
        spare, self._spare = self._spare, None
        if spare is not None:
            self._remove_if_only(spare, self._spare_note, _NO_HPARAMS)
        elif never_began and self._numbered and self._remove_if_only(self.log_dir, _NO_HPARAMS):
            self._close()
            self._claimed = False

    @property
    def _spare_note(self) -> bytes:
        return _NO_HPARAMS + f"# The run went on in version_{self.version}.\n".encode()

    def _tidy_spares(self, spare: str) -> None:
        """A spare stays until the run ends, since a `setup` may have noted its path. So a killed run leaves one."""
        with suppress(Exception):  # It is only tidying, and the errors of a store need not be OSErrors.
            for version in self._versions():
                if version > int(self.version):
                    self._remove_if_only(self._folder_of(version), self._spare_note)
            system, claim = locate(self._join(spare, self.NAME_HPARAMS_FILE))
            if system.cat_file(claim) == _NO_HPARAMS:
                storage.write_bytes(storage.normalize(self._join(spare, self.NAME_HPARAMS_FILE)), self._spare_note)

    def _remove_if_only(self, folder: str, *contents: bytes) -> bool:
        """Removes a version that has nothing but the file that claims it, with one of these contents."""
        system, inner = locate(folder)
        claim = f"{inner}/{self.NAME_HPARAMS_FILE}"
        removed = False
        with suppress(Exception):
            system.invalidate_cache(inner)
            if len(system.ls(inner, False)) == 1 and system.cat_file(claim) in contents:
                system.rm_file(claim)
                removed = True
                while len(inner) > len(locate(self.root_dir)[1]):  # With a `sub_dir`, there are several.
                    system.rmdir(inner)
                    inner = posixpath.dirname(inner)
        return removed

    def _folder_of(self, version: int | str) -> str:
        return self._join(self.root_dir, version if isinstance(version, str) else f"version_{version}")

    @abstractmethod
    def _first_entry(self, folder: str) -> str:
        """Names the first thing that was logged in `folder`. Empty if nothing was."""

    @abstractmethod
    def _close(self) -> None:
        """Writes out what waits for the present folder, and lets go of its files."""

    @abstractmethod
    @internal
    def mark(self) -> Any:
        """How much has been logged, as plain data that doesn't change. Called before every batch."""

    @abstractmethod
    @internal
    def rewind(self, mark: Any, folder: str, identity: Mapping[str, Any] | None) -> None:
        """Takes back what was logged after `mark`, which a resumed run logs again.

        The mark was taken in `folder`, which had this `identity` when the checkpoint was written.
        """

    def _is_version(self, identity: Mapping[str, Any]) -> bool:
        return bool(identity["name"] == self._name and identity["version"] == self.version)

    def _prefixed(self, metrics: Mapping[str, Any]) -> Mapping[str, Any]:
        return {f"{self._prefix}-{key}": value for key, value in metrics.items()} if self._prefix else metrics

    def _next_version(self) -> int:
        return 1 + max(self._versions(), default=-1)

    def _versions(self) -> list[int]:
        root = storage.normalize(self.root_dir)
        names = [storage.split(path)[1] for path in (*storage.folders_in(root), *storage.files_in(root))]
        return [int(name[8:]) for name in names if re.fullmatch("version_[0-9]+", name)]

    @staticmethod
    def _join(folder: str, name: str) -> str:
        return (posixpath if "://" in folder else os.path).join(folder, name) if name else folder


def _as_prefix(folder: str) -> str:
    return storage.join(storage.normalize(folder), "")


def _create(system: Any, path: str) -> bool:
    """Whether this call is the one that made the file."""
    try:
        with system.open(path, "xb") as file:
            file.write(_NO_HPARAMS)
    except FileExistsError:
        return False
    except (ValueError, NotImplementedError):  # This file system can't create a file exclusively.
        system.pipe_file(path, _NO_HPARAMS)
    return True
