"""Text in a CSV cell, kept from being taken for a formula by a spreadsheet."""

import re

_FORMULA = re.compile(r"'*(?:\s*[=+\-@]|[\t\r])")


def as_text(text: str) -> str:
    return f"'{text}" if _FORMULA.match(text) else text


def from_text(cell: str) -> str:
    """The inverse of `as_text`."""
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell
