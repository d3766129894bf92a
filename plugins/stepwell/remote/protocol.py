"""What goes over a run's socket: one request and one reply, each a length of four bytes and a msgpack map.

request     {"version": 1, "command": "step", "wait": 0.6, "arguments": {"n": 2}}
reply       {"version": 1, "result": {...}} or {"version": 1, "error": "text"}

`wait` is how long the run may hold back the reply to a command that isn't carried out yet. A request whose client
has hung up is dropped.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import msgpack

VERSION = 1
MAX_BYTES = 2**20
_HEADER = 4
_MAX_ENTRIES = 16


class RemoteError(Exception):
    """A run refused a command, or couldn't be reached."""


class NoAnswer(RemoteError):
    """The process is there, and didn't answer in time."""


class Request(NamedTuple):
    command: str
    arguments: dict[str, Any]
    wait: float


def encode(**message: Any) -> bytes:
    # File names and arguments may hold lone surrogates, which UTF-8 lacks.
    body: bytes = msgpack.packb({"version": VERSION, **message}, unicode_errors="backslashreplace")
    _check_size(len(body))
    return len(body).to_bytes(_HEADER, "big") + body


def is_whole(received: bytearray) -> bool:
    """Whether all of a message has arrived. One that is too large is refused by its header."""
    if len(received) < _HEADER:
        return False
    size = int.from_bytes(received[:_HEADER], "big")
    _check_size(size)
    return len(received) >= _HEADER + size


def read_request(received: bytearray) -> Request:
    message = _decode(received, max_array_len=0, max_map_len=_MAX_ENTRIES, max_ext_len=0, object_hook=_MapCounter())
    command, arguments, wait = message.get("command"), message.get("arguments", {}), message.get("wait", 0)
    if not (isinstance(command, str) and isinstance(arguments, dict) and type(wait) in (int, float) and wait >= 0):
        raise RemoteError("A request needs a command (text), arguments (a map) and a wait (seconds).")
    return Request(command, arguments, wait)


def read_reply(received: bytearray) -> dict[str, Any]:
    message = _decode(received)
    if not isinstance(result := message.get("result"), dict):
        raise RemoteError(str(message.get("error", "The reply holds no result.")))
    return result


class _MapCounter:
    """Ends the parsing of a request at its third map, which bounds both its depth and the work."""

    def __init__(self) -> None:
        self._seen = 0

    def __call__(self, parsed: dict[str, Any]) -> dict[str, Any]:
        self._seen += 1
        if self._seen > 2:
            raise ValueError("it is nested too deeply")
        return parsed


def _decode(received: bytearray, **limits: Any) -> dict[str, Any]:
    try:
        message = msgpack.unpackb(received[_HEADER:], **limits)
    except (ValueError, TypeError, OverflowError, RecursionError, msgpack.UnpackException) as error:
        raise RemoteError(f"The message can't be read: {str(error) or type(error).__name__:.200}.") from None
    if not isinstance(message, dict):
        raise RemoteError(f"The message is a {type(message).__name__}, and must be a map.")
    if message.get("version") != VERSION:
        raise RemoteError(
            f"The message has version {message.get('version')!r:.20}, and its reader knows {VERSION}. "
            "Use the stepwell command of the run's own environment."
        )
    return message


def _check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise RemoteError(f"A message of {size} bytes is over the limit of 1 MiB.")
