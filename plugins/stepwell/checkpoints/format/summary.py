"""What a search needs to know of a checkpoint, repeated in its zip comment so that one short read finds it."""

from __future__ import annotations

import json
import struct
import zlib
from collections.abc import Mapping
from typing import Any, BinaryIO

import torch

MARK = b"\nstepwell-summary "
#: One read of this many bytes from a file's end holds the whole comment.
MOST_BYTES = 4096
_EPOCHS = ("loops", "fit_loop", "epoch_progress", "current", "completed")
#: What no search reads. Any other key of the header may tell experiments apart.
_LEFT_OUT = frozenset({"version", "id", "history", "parts", "inexact"})


def save(encoded: dict[str, Any], file: BinaryIO) -> None:
    """`torch.save`, with the comment. A checkpoint that has no short summary goes without."""
    try:
        text = json.dumps(_summary_of(encoded), separators=(",", ":")).encode()
    except (KeyError, TypeError, ValueError, AttributeError):
        text = b""
    comment = b"%b%08x%b" % (MARK, zlib.crc32(text), text)
    if not text or len(comment) > MOST_BYTES:
        torch.save(encoded, file)
        return
    # An archive ends with the length of its comment. Some mounts can't seek, so torch's zero is never written.
    torch.save(encoded, _AllButTwoBytes(file))  # type: ignore[arg-type]
    file.write(struct.pack("<H", len(comment)) + comment)


def parse(tail: bytes) -> dict[str, Any] | None:
    """The summary at the end of a file, laid out as a checkpoint is. `None` if there is none that is whole."""
    _, found, comment = tail.rpartition(MARK)
    checksum, text = comment[:8], comment[8:]
    if not found or checksum != b"%08x" % zlib.crc32(text):
        return None
    summary: dict[str, Any] = json.loads(text.decode())
    header = summary["stepwell"]
    header["progress"] = tuple(header["progress"])
    if "rewinds" in header:
        header["rewinds"] = [(at, tuple(progress)) for at, progress in header["rewinds"]]
    return summary


def _summary_of(checkpoint: dict[str, Any]) -> dict[str, Any]:
    header = {key: each for key, each in checkpoint["stepwell"].items() if key not in _LEFT_OUT}
    header["progress"] = list(header["progress"])
    header["writer"] = header.get("writer") and {"run": header["writer"]["run"]}
    summary = {"stepwell": header, "global_step": checkpoint.get("global_step", 0)}
    if "optimizer_states" in checkpoint:
        summary["optimizer_states"] = None
    epochs: Any = checkpoint
    for key in _EPOCHS:
        epochs = epochs.get(key, {})
    if epochs:
        summary["loops"] = {"fit_loop": {"epoch_progress": {"current": {"completed": epochs}}}}
    states = (checkpoint.get("callbacks") or {}).values()
    stops = (each.get("stopped_epoch") for each in states if isinstance(each, Mapping))
    summary["callbacks"] = {str(at): {"stopped_epoch": at} for at in stops if isinstance(at, int) and at}
    return summary


class _AllButTwoBytes:
    def __init__(self, file: BinaryIO) -> None:
        self._file, self._held = file, b""
        self.flush = file.flush

    def write(self, data: Any) -> int:
        view = memoryview(data).cast("B")
        last = self._held + view[-2:]
        self._file.write(last[:-2])
        self._file.write(view[:-2])
        self._held = last[-2:]
        return len(view)
