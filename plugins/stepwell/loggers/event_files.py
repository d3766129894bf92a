"""Taking scalars back out of TensorBoard's event files.

TensorBoard's own way, a mark that hides all from one step on, doesn't do: steps of validation are counted apart from
those of training, one step may be logged in part, and not every reader heeds the mark.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator
from io import BytesIO
from itertools import count, islice
from typing import Any, BinaryIO

from stepwell import storage

PREFIX = "events.out.tfevents."

#: A record is its length, a checksum of that, an event, and a checksum of the event.
_HEAD, _TAIL = struct.Struct("<QI"), 4


def files_in(folder: str) -> list[str]:
    return [path for path in storage.files_in(storage.normalize(folder)) if storage.split(path)[1].startswith(PREFIX)]


def sorts_too_early(name: str, folder: str) -> bool:
    """Whether TensorBoard reads a new file before an older one of the same second, such as ".10" before ".9"."""
    second = ".".join(name.split(".")[:4])
    others = (storage.split(path)[1] for path in files_in(folder))
    return any(name < other and other.startswith(second) for other in others)


def began_by(paths: list[str], time: float) -> bool:
    """Whether any of the files had been begun at `time`."""
    return any(event.wall_time <= time for path in paths for _, event in islice(_records(path), 1))


def scalars_after(path: str, time: float) -> list[tuple[bytes, float]]:
    """The records of the scalars that were logged after `time`, each with its own time."""
    return [(record, event.wall_time) for record, event in _records(path) if _is_late_scalar(event, time)]


def drop_scalars_after(path: str, time: float) -> None:
    kept = (record for record, event in _records(path) if not _is_late_scalar(event, time))
    storage.write(path, lambda file: file.writelines(kept))


def set_aside(folder: str, records: list[bytes]) -> None:
    """Writes an event file under a name that TensorBoard doesn't read, unless the latest has the same scalars."""

    def path(number: int) -> str:
        return storage.join(storage.normalize(folder), f"events.{number}.bak")

    free = next(number for number in count(1) if not storage.exists(path(number)))
    if free == 1 or _scalars(_records(path(free - 1))) != _scalars(_whole_records(BytesIO(b"".join(records)))):
        storage.write(path(free), lambda file: file.writelines(records))


def first_records(file: BinaryIO, enough_bytes: int) -> bytes:
    """The whole records from here on, until there are enough. The last one may be on its way still."""
    data = bytearray()
    while len(data) < enough_bytes and len(head := file.read(_HEAD.size)) == _HEAD.size:
        length = _HEAD.unpack(head)[0] + _TAIL
        if len(rest := file.read(length)) < length:
            break
        data += head + rest
    return bytes(data)


def _scalars(records: Iterator[tuple[bytes, Any]]) -> list[tuple[int, bytes]]:
    return [(event.step, event.summary.SerializeToString()) for _, event in records]


def _is_late_scalar(event: Any, time: float) -> bool:
    return event.wall_time > time and any(
        each.HasField("simple_value") or each.metadata.plugin_data.plugin_name == "scalars"
        for each in event.summary.value
    )


def _records(path: str) -> Iterator[tuple[bytes, Any]]:
    with storage.reading(path) as file:
        yield from _whole_records(file)


def _whole_records(file: BinaryIO) -> Iterator[tuple[bytes, Any]]:
    """Up to the first that a kill has cut off, which is where TensorBoard stops too."""
    from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.record_writer import masked_crc32c

    while len(head := file.read(_HEAD.size)) == _HEAD.size:
        length, checksum = _HEAD.unpack(head)
        # The checksum is slow to compute, and matters only where a wrong length would exhaust the memory.
        if length > 1 << 20 and checksum != masked_crc32c(head[:8]):
            return
        if len(rest := file.read(length + _TAIL)) < length + _TAIL:
            return
        try:
            yield head + rest, Event.FromString(rest[:length])
        except DecodeError:
            return
