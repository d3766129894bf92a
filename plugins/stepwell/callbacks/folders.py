"""The folders that a `ModelCheckpoint`'s files may be in."""

from __future__ import annotations

import re

from stepwell.checkpoints import storage

_IN_A_VERSION = re.compile(r"(.*)[/\\]version_\d+[/\\]checkpoints")


def other_versions(folder: str) -> list[str]:
    """If `folder` is that of a log version, the same folder of each other version."""
    match = _IN_A_VERSION.fullmatch(folder)
    found = [storage.join(version, "checkpoints") for version in storage.folders_in(match[1])] if match else []
    return [each for each in found if each != folder and _IN_A_VERSION.fullmatch(each)]


def holds(folder: str, path: str) -> bool:
    return bool(path) and path == storage.join(folder, storage.split(path)[1])
