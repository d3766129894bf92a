"""Text files."""

from __future__ import annotations

import io
import os
from collections.abc import Callable
from typing import IO, BinaryIO

from stepwell.storage.atomic import write
from stepwell.storage.files import read
from stepwell.storage.paths import PathLike, normalize


def read_text(path: PathLike, most_bytes: int | None = None) -> str:
    """A file's text, however an editor or a spreadsheet has encoded it, with "\\n" ending its lines."""
    from bs4 import UnicodeDammit

    data = read(normalize(path), lambda file: file.read(-1 if most_bytes is None else most_bytes + 1))
    if most_bytes is not None and len(data) > most_bytes:
        raise ValueError(f"{os.fspath(path)} is over {most_bytes >> 20} MB, too large for a file of settings.")
    text = UnicodeDammit(data, user_encodings=["utf-8", "cp1252"]).unicode_markup or ""
    if "\0" in text:
        raise ValueError(f"{os.fspath(path)} isn't a text file. Save it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def write_text(path: PathLike, fill: Callable[[IO[str]], object]) -> None:
    """Makes `path` hold, as UTF-8, what `fill` writes. If anything fails, what was there stays."""

    def encode(file: BinaryIO) -> None:
        text = io.TextIOWrapper(file, encoding="utf-8", errors="backslashreplace", newline="")
        fill(text)
        text.detach()  # Flushes, and leaves `file` open.

    write(normalize(path), encode)
