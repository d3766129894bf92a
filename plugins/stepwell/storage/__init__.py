"""Paths and files, local or through fsspec: one atomic writer, and reads that are retried. Imports no torch."""

from stepwell.storage.atomic import clear_abandoned, copy, creating, duplicate, move, write, write_bytes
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
    size,
    stamp,
    stamps_in,
    tail,
)
from stepwell.storage.mounts import is_bucket, may_be_bucket, renames
from stepwell.storage.paths import PathLike, is_local, is_web, join, locate, normalize, split
from stepwell.storage.text import read_text, write_text

__all__ = [
    "SHARED",
    "PathLike",
    "clear_abandoned",
    "copy",
    "creating",
    "duplicate",
    "exists",
    "files_in",
    "folders_in",
    "is_bucket",
    "is_local",
    "is_web",
    "join",
    "locate",
    "may_be_bucket",
    "move",
    "normalize",
    "read",
    "read_text",
    "reading",
    "remove",
    "remove_folder",
    "renames",
    "shared_files_in",
    "size",
    "split",
    "stamp",
    "stamps_in",
    "tail",
    "write",
    "write_bytes",
    "write_text",
]
