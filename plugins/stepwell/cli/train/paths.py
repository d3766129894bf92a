"""Checking the paths in a config before the work begins, so that a wrong one costs neither that nor a file."""

from __future__ import annotations

import os
import zipfile

import fsspec

from stepwell import storage
from stepwell_runtime.api import MisconfigurationException


def check_store(path: str) -> None:
    """Refuses a URL of a kind that fsspec doesn't know, or lacks the package for."""
    path = storage.normalize(path)
    if not storage.is_local(path) and not storage.is_web(path):
        try:
            fsspec.get_filesystem_class(path.partition("://")[0].rpartition("::")[2])
        except (ValueError, ImportError) as error:
            raise MisconfigurationException(f"{path} can't be reached: {error}.") from None


def check_folder(path: str, writing: bool) -> None:
    """Refuses a path at which there is no folder, and none can be made."""
    check_store(path)
    if not storage.is_local(existing := storage.normalize(path)):
        return
    while not os.path.lexists(existing) and existing != os.path.dirname(existing):
        existing = os.path.dirname(existing)
    if not os.path.isdir(existing):
        raise MisconfigurationException(f"Nothing can be saved in {path}: {existing} isn't a folder. Name another.")
    if writing and not os.access(existing, os.W_OK):
        raise MisconfigurationException(f"Nothing can be saved in {path}: {existing} isn't writable. Name another.")


def check_file(path: str) -> None:
    """Refuses a path at which no file can be written."""
    full = storage.normalize(path)
    if path.endswith("/") or (storage.is_local(full) and os.path.isdir(full)):
        raise MisconfigurationException(f"{path} is a folder. Name a file in it.")
    check_store(full)
    if storage.is_local(full):
        check_folder(os.path.dirname(full), writing=True)


def check_predictions(path: str, checkpoint: str | None) -> None:
    """Earlier predictions may be replaced, but not what is plainly something else."""
    check_file(path)
    full = storage.normalize(path)
    if checkpoint and full == storage.normalize(checkpoint):
        raise MisconfigurationException(f"--predictions {path} is the checkpoint itself. Name another file.")
    holds_data = storage.is_local(full) and os.path.isfile(full) and os.path.getsize(full)
    if holds_data and (full.endswith(".ckpt") or not zipfile.is_zipfile(full)):
        raise MisconfigurationException(f"--predictions {path} would replace a file of another kind. Name a new file.")
