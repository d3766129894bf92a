"""Asking a live run."""

from __future__ import annotations

import os
import socket
import time
from contextlib import suppress
from typing import Any

from stepwell.remote import folder, protocol
from stepwell.remote.folder import RunAddress
from stepwell.remote.protocol import NoAnswer, RemoteError

#: The part of a timeout that is kept for the reply to travel in.
_MARGIN = 0.3


def live_runs() -> list[RunAddress]:
    """This user's runs on this machine, oldest first, whether or not they can answer now."""
    try:
        return [run for run in folder.listed(folder.location()) if not folder.clear_if_stale(run)]
    except FileNotFoundError:
        return []
    except OSError as error:
        raise RemoteError(f"The folder of sockets can't be read: {error}") from None


def ask(
    run: RunAddress, command: str, timeout: float = 0.8, *, wait: float | None = None, **arguments: Any
) -> dict[str, Any]:
    """Sends `command` and returns the reply within `timeout` seconds, or raises `RemoteError`.

    The reply to a command that changes the run has `done`. If that is false, the run will get to it later.
    The run waits for `done` for `wait` seconds, by default nearly all of `timeout`.
    """
    deadline = time.monotonic() + timeout
    wait = max(timeout - _MARGIN, 0) if wait is None else wait
    try:
        request = protocol.encode(command=command, arguments=arguments, wait=wait)
    except (TypeError, ValueError, OverflowError) as error:
        raise RemoteError(f"The arguments of {command!r} can't be sent: {error}. Give numbers or text.") from None
    received = bytearray()
    try:
        folder.check(os.path.dirname(run.path))
        with socket.socket(socket.AF_UNIX) as connection:
            _connect(connection, run, deadline)
            connection.sendall(request)
            while not protocol.is_whole(received):
                connection.settimeout(_left(deadline))
                if not (piece := connection.recv(2**16)):
                    raise ConnectionResetError
                received += piece
    except TimeoutError:
        raise NoAnswer(f"Process {run.pid} timed out: no answer within {timeout:g} s. {_why(run.pid)}") from None
    except (FileNotFoundError, ConnectionRefusedError):
        raise RemoteError(f"Run {run.id} has ended.") from None
    except ConnectionError:
        raise RemoteError(f"Run {run.id} hung up before it answered. It may have ended.") from None
    except OSError as error:
        raise RemoteError(f"Run {run.id} can't be reached: {error}") from None
    return protocol.read_reply(received)


def _connect(connection: socket.socket, run: RunAddress, deadline: float) -> None:
    with folder.short(run.path) as address:
        while True:
            connection.settimeout(_left(deadline))
            with suppress(BlockingIOError):  # Its queue is full.
                connection.connect(address)
                break
            time.sleep(0.01)
    if not folder.is_own_user(connection):
        raise RemoteError(f"Another user's process listens on {run.path}. Nothing was sent to it.")


def _left(deadline: float) -> float:
    if (left := deadline - time.monotonic()) <= 0:
        raise TimeoutError
    return left


def _why(pid: int) -> str:
    state = b""
    with suppress(OSError, IndexError), open(f"/proc/{pid}/stat", "rb") as file:
        state = file.read().rpartition(b")")[2].split()[0]
    if state in (b"T", b"t"):
        return f"It is stopped, by SIGSTOP, Ctrl-Z or a debugger. Continue it with: kill -CONT {pid}"
    return (
        f"It may be {'' if state else 'stopped, '}overloaded, or in native code that holds Python's lock (the GIL). "
        f"Try a longer timeout, or: py-spy dump --native --pid {pid}"
    )
