"""Paths: a local one, or a URL of fsspec or of the web."""

from __future__ import annotations

import os
from typing import Any

PathLike = str | os.PathLike[str]


def is_local(path: str) -> bool:
    return "://" not in path


def is_web(path: str) -> bool:
    return path.startswith(("http://", "https://"))


def normalize(path: PathLike) -> str:
    """An absolute local path, or a URL."""
    text = os.fspath(path).removeprefix("file://")
    return os.path.abspath(os.path.expanduser(text)) if is_local(text) else text


def join(folder: str, name: str) -> str:
    return os.path.join(folder, name) if is_local(folder) else f"{folder.rstrip('/')}/{name}"


def split(path: str) -> tuple[str, str]:
    """The folder and the name."""
    if is_local(path):
        return os.path.split(path)
    folder, _, name = path.rpartition("/")
    return folder, name


def locate(path: PathLike) -> tuple[Any, str]:
    """The file system, and the path within it."""
    import fsspec

    text = os.fspath(path)
    if "://" not in text:  # fsspec would take "::" in a local name for a chain of file systems.
        return fsspec.filesystem("file"), os.path.abspath(os.path.expanduser(text)).replace(os.sep, "/")
    system, inner = fsspec.core.url_to_fs(text)
    system.invalidate_cache()  # Other processes write there too.
    return system, inner
