"""Plain text for a terminal or a log file."""

from __future__ import annotations

import sys
import unicodedata
from collections.abc import Sequence
from contextlib import suppress

from stepwell.remote.text import printable as printable


def write(text: str) -> None:
    """Prints to the standard output. One that is closed, or lacks a character, is no reason to end a run."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    with suppress(OSError, ValueError):
        print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)


def table(rows: Sequence[Sequence[object]], left: int = 1) -> str:
    """The rows in columns, the first as the header. The first `left` columns are aligned left, the others right."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(_width, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    lines = []
    for row in cells:
        gaps = [" " * (width - _width(cell)) for cell, width in zip(row, widths, strict=True)]
        lines.append("  ".join(cell + gaps[at] if at < left else gaps[at] + cell for at, cell in enumerate(row)))
    return "\n".join(line.rstrip() for line in lines)


def _width(text: str) -> int:
    return sum(1 + (unicodedata.east_asian_width(each) in "WF") - bool(unicodedata.combining(each)) for each in text)
