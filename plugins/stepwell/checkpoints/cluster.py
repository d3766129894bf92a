"""Cluster checkpoints: numbered files from which a requeued job goes on."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from itertools import count

from stepwell import storage
from stepwell.checkpoints.format import sharded

_NAME = re.compile(r"hpc_ckpt_(\d+)\.ckpt")


def number_of(path: str) -> int | None:
    found = _NAME.fullmatch(storage.split(path)[1])
    return int(found[1]) if found else None


def paths_in(folder: str) -> list[str]:
    """The cluster checkpoints in `folder`, highest number first."""
    numbered = [(number, path) for path in sharded.checkpoints_in(folder) if (number := number_of(path)) is not None]
    return [path for _, path in sorted(numbered, reverse=True)]


def highest_number(folder: str) -> int | None:
    return next(map(number_of, paths_in(folder)), None)


def next_paths(folder: str) -> Iterator[str]:
    return (storage.join(folder, f"hpc_ckpt_{number}.ckpt") for number in count((highest_number(folder) or 0) + 1))


def slurm_job() -> str | None:
    """The id under which Slurm knows this job, and keeps it across a requeue."""
    array, task = os.environ.get("SLURM_ARRAY_JOB_ID"), os.environ.get("SLURM_ARRAY_TASK_ID")
    return f"{array}_{task}" if array and task else os.environ.get("SLURM_JOB_ID") or None
