"""The files in which a stalled job's ranks leave their snapshots: `<root>/stalls/<job>/rank-<n>.json`."""

from __future__ import annotations

import glob
import json
import os
import re
from typing import Any

from stepwell.remote.protocol import RemoteError

FORMAT = 1
_FOLDER = "stalls"
_NAME = re.compile(r"rank-([0-9]+)\.json")
_NEEDED = {"job", "world_size", "host", "pid", "written_at", "machines", "active", "stack", "stacks", "blocked_in"}


def folder_for(root: str, job: str) -> str:
    return os.path.join(root, _FOLDER, re.sub(r"[^\w-]", "_", job))


def file_name(rank: int) -> str:
    return f"rank-{rank}.json"


def read_stall(folder: str) -> list[dict[str, Any]]:
    """The snapshots of the job that stalled last, by rank. `folder` is that job's, or one of the two around it."""
    for below in ((), (_FOLDER, "*"), ("*",)):
        found = glob.glob(os.path.join(glob.escape(folder), *below, "rank-*.json"))
        if paths := {path: match for path in found if (match := _NAME.fullmatch(os.path.basename(path)))}:
            latest = os.path.dirname(max(paths, key=os.path.getmtime))
            ranks = sorted((int(match[1]), path) for path, match in paths.items() if os.path.dirname(path) == latest)
            return [_read(path, rank) for rank, path in ranks]
    raise RemoteError(f"{folder} holds no report of a stall. Give the default_root_dir of a job with several ranks.")


def _read(path: str, rank: int) -> dict[str, Any]:
    try:
        with open(path, encoding="utf-8") as file:
            snapshot = json.load(file)
    except (OSError, ValueError) as error:
        raise RemoteError(f"{path} can't be read: {error}. Remove it to see the other ranks.") from None
    if not isinstance(snapshot, dict) or snapshot.get("format") != FORMAT or not snapshot.keys() >= _NEEDED:
        raise RemoteError(f"{path} isn't a report in format {FORMAT}. Use the stepwell command of the job's version.")
    return {**snapshot, "rank": rank}
