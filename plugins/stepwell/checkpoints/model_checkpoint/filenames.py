"""Turning a template such as "{epoch}-{val/loss:.2f}" into the name of one file."""

from __future__ import annotations

import re
import zlib
from collections.abc import Mapping
from typing import Any

from stepwell_runtime.api import MisconfigurationException

# str.format can't be used: it reads the dots, brackets and colons in a metric's name as its own syntax.
_PIECE = re.compile(r"\{\{|\}\}|\{([^{}]*)\}")
#: What some file system forbids, or fsspec reads as a glob or a chain of protocols.
_UNSAFE = re.compile(r'[/\\:*?"<>|\[\]\x00-\x1f\x7f-\x9f\ud800-\udfff]')
#: Of the usual 255 bytes, this leaves room for a version, the extension and a temporary file's affixes.
_LONGEST = 180


def check_template(template: Any) -> None:
    if not (isinstance(template, str) and template.strip()):
        raise MisconfigurationException(f"filename={template!r} isn't a template. Give one such as '{{epoch}}'.")
    literal = _PIECE.sub("", template)
    if "/" in literal or "\\" in literal:
        raise MisconfigurationException(
            f"filename={template!r} holds a folder, but a checkpoint is one file inside dirpath. "
            "Put the folder in dirpath. A metric's name may hold a slash, as in '{val/loss:.2f}'."
        )
    fields = [match[1] for match in _PIECE.finditer(template) if match[1] is not None]
    if "{" in literal or "}" in literal or any(not field or field.startswith(":") for field in fields):
        raise MisconfigurationException(
            f"filename={template!r} has a brace without a partner or without a name. Write '{{name}}' or "
            "'{name:.2f}' for a metric, and double a brace that is meant as text."
        )


def fill(template: str, metrics: Mapping[str, Any], equals: str | None) -> str:
    """The name, without an extension. With `equals`, each value follows its metric's name and that sign."""

    def piece(match: re.Match[str]) -> str:
        if match[1] is None:
            return match[0][0]
        name, spec = (match[1], "") if match[1] in metrics or ":" not in match[1] else match[1].rsplit(":", 1)
        text = _formatted(metrics.get(name, 0), spec)
        if text is None:
            if name in metrics:
                raise MisconfigurationException(
                    f"filename={template!r} formats {name!r} with {spec!r}, which is no format for a number. "
                    "Give one such as '.2f' or '03d'."
                )
            name = match[1]
            text = "0"
        return text if equals is None else f"{name}{equals}{text}"

    name = _UNSAFE.sub("_", _PIECE.sub(piece, template))
    # A leading dot would hide the file, and pass for one of the trainer's own.
    name = re.sub(r"^\.", "_", name)
    encoded = name.encode()
    if len(encoded) <= _LONGEST:
        return name
    return f"{encoded[: _LONGEST - 9].decode(errors='ignore')}-{zlib.crc32(encoded):08x}"


def _formatted(value: Any, spec: str) -> str | None:
    value = value.item() if hasattr(value, "item") else value
    try:
        return format(value, spec)
    except ValueError:
        pass
    try:
        # Logged values are floats, even those that count something.
        format(0, spec)
    except ValueError:
        return None
    try:
        return format(int(value), spec)
    except (ValueError, OverflowError):
        return str(value)
