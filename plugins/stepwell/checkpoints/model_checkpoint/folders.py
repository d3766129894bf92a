"""The folders that a `ModelCheckpoint`'s files may be in."""

from __future__ import annotations

import re
from itertools import takewhile

from stepwell import storage

_IN_A_VERSION = re.compile(r"(.*)[/\\]version_\d+[/\\]checkpoints")


def other_versions(folder: str) -> list[str]:
    """If `folder` is that of a log version, the same folder of each other version."""
    match = _IN_A_VERSION.fullmatch(folder)
    found = [storage.join(version, "checkpoints") for version in storage.folders_in(match[1])] if match else []
    return [each for each in found if each != folder and _IN_A_VERSION.fullmatch(each)]


def holds(folder: str, path: str) -> bool:
    return bool(path) and path == storage.join(folder, storage.split(path)[1])


def candidate_paths(path: str, folders: list[str]) -> list[str]:
    """Where the file at `path` may be, if its folder has become one of `folders`. The most alike come first."""
    old, name = storage.split(path)

    def likeness(folder: str) -> int:
        from_the_end = zip(_parts(old)[::-1], _parts(folder)[::-1], strict=False)
        return len(list(takewhile(lambda pair: pair[0] == pair[1], from_the_end)))

    return [storage.join(each, name) for each in sorted(dict.fromkeys(folders), key=likeness, reverse=True)]


def _parts(folder: str) -> list[str]:
    return re.split(r"[/\\]", folder.rstrip("/"))
