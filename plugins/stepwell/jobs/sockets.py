"""Finding the run that a job is in."""

from __future__ import annotations

import os

from stepwell.launcher.job_folder import JobFolder
from stepwell.remote import RemoteError, RunAddress, folder


class Sockets:
    def __init__(self, job: JobFolder) -> None:
        self._job = job
        #: The runs that may be live, and how far their list has been read. One value, since threads share it.
        self._known: tuple[list[RunAddress | None], int] = [], 0

    def present(self, needed: bool = False) -> RunAddress | None:
        """The first rank of the latest live run. Also clears away the sockets of killed ones."""
        runs, at = self._known
        lines, at = self._job.lines("sockets", at)
        runs = [*runs, *(line["address"] and RunAddress(*line["address"]) for line in lines)]
        live = [run for run in runs if run and os.path.exists(run.path) and not folder.clear_if_stale(run)]
        deaf = bool(runs) and runs[-1] is None
        self._known = [*live, *[None] * deaf], at
        if deaf and needed and self._job.is_live():
            raise RemoteError(f"The job's run could not open its socket. See {self._job.file('output.log')}.")
        return live[-1] if live else None
