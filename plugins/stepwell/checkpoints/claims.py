"""Keeping Slurm jobs that share a folder from saving under the same name, as the tasks of an array would.

They get their signal together, and a checkpoint appears only when it is whole, so each would find the same name free.
A claim is a small file beside that name, which only one job can create.
"""

from __future__ import annotations

import logging
import os
import time
from collections.abc import Iterable
from contextlib import suppress

from stepwell import storage
from stepwell.checkpoints.cluster import slurm_job

log = logging.getLogger("stepwell")

#: A claim of this age was left by a job that was killed while it saved.
_ABANDONED_SECONDS = 3600


class Claims:
    """The names that this job holds, until the end of a `with` block. Outside Slurm every name is granted."""

    def __init__(self) -> None:
        self._job = slurm_job()
        self._held: list[str] = []

    def __enter__(self) -> Claims:
        return self

    def __exit__(self, *_: object) -> None:
        while self._held:
            with suppress(Exception):  # The errors of a store need not be OSErrors.
                storage.remove(self._held.pop())

    def first_free(self, paths: Iterable[str]) -> str:
        """Takes the first of `paths` that no job has saved to, or is saving to."""
        # Looked at again, since a job may have saved and given up its claim in between.
        return next(each for each in paths if not storage.exists(each) and self.take(each) and not storage.exists(each))

    def take(self, path: str) -> bool:
        """Whether this job may save to `path`, which no other job then may."""
        if self._job is None:
            return True
        folder, name = storage.split(path)
        claim = storage.join(folder, f".claim-{name.removesuffix('.ckpt')}")
        try:
            _create(claim, f"{self._job} {time.time():.0f}".encode())
        except FileExistsError:
            if not self._is_ours(claim):
                return False
        except Exception as error:  # A store that can't create exclusively must still get the checkpoint.
            log.warning(
                "%s can't be claimed, so a job that saves there at the same time may replace it: %s", path, error
            )
        self._held.append(claim)
        return True

    def _is_ours(self, claim: str) -> bool:
        """Whether this job left it before a requeue. One that another job has abandoned is removed, for next time."""
        with suppress(OSError, ValueError):
            with storage.reading(claim) as file:
                job, made = file.read().decode().split()
            if job == self._job:
                return True
            if time.time() - float(made) > _ABANDONED_SECONDS:
                storage.remove(claim)
        return False


def _create(path: str, content: bytes) -> None:
    if storage.is_local(path):
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(path, "xb") as file:
            file.write(content)
    else:
        system, inner = storage.locate(path)
        system.pipe_file(inner, content, mode="create")
