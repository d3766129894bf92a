"""Which live runs are the ranks of one job.

A rank says so in a small file beside its socket, so that it is counted with its job even when it can't answer.
"""

from __future__ import annotations

import json
from collections.abc import Iterable
from typing import NamedTuple

from stepwell.remote.folder import RunAddress, card_path
from stepwell.storage import write_text


class Member(NamedTuple):
    """A process's part in a job. One that has started the ranks and only waits for them has no `rank`."""

    job: str = ""
    rank: int | None = None
    world_size: int = 1
    #: The process that started this one.
    parent: int = 0


class Job(NamedTuple):
    """The ranks of a job that are on this machine, in order. A run of one process is a job with no `id`."""

    id: str | None
    world_size: int
    ranks: dict[int, RunAddress]
    caller: RunAddress | None = None

    @property
    def first(self) -> RunAddress:
        return next(iter(self.ranks.values()))


def announce(run: RunAddress, member: Member) -> None:
    write_text(card_path(run), lambda file: json.dump(member._asdict(), file))


def jobs_of(runs: Iterable[RunAddress]) -> list[Job]:
    members = {run: _member(run) for run in runs}
    callers = {run.pid: run for run, member in members.items() if member is not None and member.rank is None}
    jobs: dict[str, Job] = {}
    for run, member in members.items():
        if member is None or member.rank is None:
            jobs[run.id] = Job(None, 1, {0: run})
        else:
            job = jobs.setdefault(member.job, Job(member.job, member.world_size, {}, callers.get(member.parent)))
            job.ranks[member.rank] = run
    represented = {job.caller.id for job in jobs.values() if job.caller is not None}
    return [job._replace(ranks=dict(sorted(job.ranks.items()))) for key, job in jobs.items() if key not in represented]


def _member(run: RunAddress) -> Member | None:
    try:
        with open(card_path(run), encoding="utf-8") as file:
            return Member(**json.load(file))
    except (OSError, ValueError, TypeError):
        return None
