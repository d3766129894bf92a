"""Finding the files of records, and opening one."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import groupby
from typing import BinaryIO

from stepwell import storage
from stepwell.history import format as layout
from stepwell.history.format import HistoryError
from stepwell.storage import blocks, stand_ins

DEEPEST = 8
_NEVER_HAS_RUNS = ("node_modules", "site-packages", "__pycache__")

#: A run's files for each rank, in the order in which they were written.
Files = dict[int, list[str]]


def runs_in(folder: str, names: list[str]) -> dict[str, Files]:
    found: dict[str, Files] = {}
    for (run, rank), parts in groupby(layout.parts_among(names), lambda part: part[:2]):
        found.setdefault(run, {})[rank] = [storage.join(folder, each.name) for each in parts]
    return found


def runs_below(folder: str) -> Iterator[tuple[str, Files]]:
    """Each run's id and files. Hidden folders, links and installed packages aren't searched."""
    if not (os.path.isdir(folder) if storage.is_local(folder) else storage.exists(folder)):
        raise HistoryError(f"There is no folder {folder!r}.")
    waiting = [(folder, 0)]
    while waiting:
        folder, depth = waiting.pop()
        names, inner = _listing(folder)
        yield from runs_in(folder, names).items()
        for name in inner if depth < DEEPEST else ():
            if name == layout.FOLDER or not (name.startswith(".") or name in _NEVER_HAS_RUNS):
                waiting.append((storage.join(folder, name), depth + 1))


def _listing(folder: str) -> tuple[list[str], list[str]]:
    if not storage.is_local(folder):
        return storage.files_in(folder), [storage.split(each)[1] for each in storage.folders_in(folder)]
    try:
        with os.scandir(folder) as listing:
            entries = list(listing)
    except OSError:  # Somebody else's, or just removed.
        return [], []
    names = stand_ins.as_seen(folder, [each.name for each in entries])
    return names, [each.name for each in entries if each.is_dir(follow_symlinks=False)]


def files_of(path: str) -> Files:
    """All files of the run that the file at `path` belongs to."""
    folder, name = storage.split(path)
    for part in layout.parts_among([name]):
        return runs_in(folder, storage.files_in(folder)).get(part.run) or {0: [path]}
    return {0: [path]}


@contextmanager
def opened(path: str) -> Iterator[tuple[BinaryIO, int]]:
    """The file, and the size of its blocks."""
    try:
        if storage.is_local(path) and os.path.exists(path) and not os.path.isfile(path):
            raise HistoryError("it isn't a regular file")
        with storage.reading(path) as file:
            yield file, blocks.block_size(file.read(blocks.HEADER_BYTES), layout.KIND, layout.FORMAT, HistoryError)
    except (OSError, HistoryError) as error:
        reason = getattr(error, "strerror", None) or error
        raise HistoryError(f"Can't read {path!r} as a run's record: {reason}.") from None
