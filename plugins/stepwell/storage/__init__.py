"""Paths and files, local or through fsspec: one atomic writer, and reads that are retried. Imports no torch."""

from stepwell.storage.atomic import clear_abandoned, duplicate, write
from stepwell.storage.files import (
    SHARED,
    exists,
    files_in,
    folders_in,
    read,
    reading,
    remove,
    remove_folder,
    shared_files_in,
    stamp,
    stamps_in,
)
from stepwell.storage.paths import PathLike, is_local, is_web, join, locate, normalize, split
from stepwell.storage.text import read_text, write_text

__all__ = [
    "SHARED",
    "PathLike",
    "clear_abandoned",
    "duplicate",
    "exists",
    "files_in",
    "folders_in",
    "is_local",
    "is_web",
    "join",
    "locate",
    "normalize",
    "read",
    "read_text",
    "reading",
    "remove",
    "remove_folder",
    "shared_files_in",
    "split",
    "stamp",
    "stamps_in",
    "write",
    "write_text",
]
