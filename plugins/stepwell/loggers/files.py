"""Reading and replacing small files, on any file system that fsspec knows."""

from __future__ import annotations

import codecs
import os
import posixpath
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any

from stepwell.checkpoints import storage

PathLike = str | os.PathLike[str]


def locate(path: PathLike) -> tuple[Any, str]:
    """The file system, and the path within it."""
    import fsspec

    text = os.fspath(path)
    if "://" not in text:  # fsspec would take "::" in a local name for a chain of file systems.
        return fsspec.filesystem("file"), os.path.abspath(os.path.expanduser(text)).replace(os.sep, "/")
    system, inner = fsspec.core.url_to_fs(text)
    return system, inner


def read_text(path: PathLike, most_bytes: int | None = None) -> str:
    """A file's text, however an editor or a spreadsheet has encoded it, with "\\n" ending its lines."""
    data = storage.read(storage.normalize(path), lambda file: file.read(-1 if most_bytes is None else most_bytes + 1))
    if most_bytes is not None and len(data) > most_bytes:
        raise ValueError(f"{os.fspath(path)} is over {most_bytes >> 20} MB, too large for a file of settings.")
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        text = data.decode("utf-16")
    else:
        try:
            text = data.decode("utf-8-sig")
        except UnicodeDecodeError:
            text = data.decode("cp1252", errors="replace")
    if "\0" in text:
        raise ValueError(f"{os.fspath(path)} isn't a text file. Save it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


@contextmanager
def replacing(path: PathLike) -> Iterator[IO[str]]:
    """A text file that takes the place of `path` only once it is whole."""
    system, inner = locate(path)
    folder, name = posixpath.split(inner)
    system.makedirs(folder, exist_ok=True)
    draft = f"{folder}/.{name}.{uuid.uuid4().hex[:8]}.tmp"
    try:
        with system.open(draft, "w", encoding="utf-8", errors="backslashreplace", newline="") as file:
            yield file
        if "file" in system.protocol:
            os.replace(draft, inner)
        else:
            system.mv(draft, inner)
    except BaseException:
        with suppress(OSError):
            system.rm_file(draft)
        raise
