"""One thread that answers on a run's socket, and that no client can hold up."""

from __future__ import annotations

import logging
import os
import selectors
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from stepwell.remote import RemoteError, RunAddress, folder, protocol

log = logging.getLogger("stepwell")

#: Gives the reply as it would be now, and never waits. While its `done` is false, it's asked again.
Answer = Callable[[], dict[str, Any]]

MAX_CLIENTS = 64
#: How long a client may take to send its request, and to read its reply.
IDLE_SECONDS = 5.0
#: When all places are taken, a client that has had one for this long gives it up.
_GRACE = 0.1
_TICK = 0.01
#: Serving holds the GIL, so the thread rests this many times as long as it has worked, beyond a first burst.
_REST, _BURST = 9, 0.05

_servers: set[Server] = set()


@dataclass(eq=False)
class _Client:
    connection: socket.socket
    since: float
    deadline: float
    received: bytearray = field(default_factory=bytearray)
    answer: Answer | None = None
    unsent: bytes = b""
    #: Whether it waits for the run's end, which costs the run nothing until then.
    at_end: bool = False


class Server:
    """Listens at `address` from its making until `close`. `respond` must not wait for anything."""

    def __init__(self, address: RunAddress, respond: Callable[[str, dict[str, Any]], Answer]) -> None:
        self._address = address
        self._respond = respond
        self._clients: list[_Client] = []
        self._sockets: list[socket.socket] = []
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="stepwell-inspector", daemon=True)
        _watch_forks()
        _servers.add(self)
        try:
            # Unlike epoll, poll keeps nothing in the kernel that a forked child would share.
            self._selector = selectors.PollSelector()
            self._sockets.append(socket.socket(socket.AF_UNIX))
            self._sockets += socket.socketpair()
            self._listener, self._alarm, self._bell = self._sockets
            self._listen()
            self._selector.register(self._alarm, selectors.EVENT_READ)
            self._thread.start()
        except BaseException:
            self._release()
            raise

    def close(self) -> None:
        if os.getpid() != self._address.pid:
            return
        self._closing.set()
        folder.remove(self._address)
        with suppress(OSError):
            self._bell.send(b".")
        self._thread.join(1.0)

    def close_sockets(self) -> None:
        for each in (*self._sockets, *(client.connection for client in self._clients)):
            with suppress(OSError):
                each.close()

    def _listen(self) -> None:
        # Under its real name, a socket that doesn't listen yet would be taken for stale.
        draft = self._address.path + "~"
        with folder.short(draft) as address:
            self._listener.bind(address)
        try:
            os.chmod(draft, 0o600)
            self._listener.setblocking(False)
            self._listener.listen(256)
            os.rename(draft, self._address.path)
        except BaseException:
            os.unlink(draft)
            raise

    def _release(self) -> None:
        folder.remove(self._address)
        self.close_sockets()
        _servers.discard(self)

    def _run(self) -> None:
        try:
            rested_at = 0.0
            while not self._closing.is_set():
                began = time.thread_time()
                self._turn()
                now = time.monotonic()
                rested_at = max(rested_at, now - _BURST * _REST) + (time.thread_time() - began) * (_REST + 1)
                if rested_at > now:
                    self._closing.wait(min(rested_at - now, 0.2))
            for client in list(self._clients):
                self._attempt(self._reply, client)
        except Exception as error:
            log.warning("The inspector has stopped, and the run goes on without it: %r", error)
        finally:
            self._release()

    def _turn(self) -> None:
        room = self._has_room()
        if room != (self._listener in self._selector.get_map()):
            if room:
                self._selector.register(self._listener, selectors.EVENT_READ)
            else:
                self._selector.unregister(self._listener)
        hurried = not room or any(client.answer and not client.at_end for client in self._clients)
        ready = [key for key, _ in self._selector.select(_TICK if hurried else 0.5 if self._clients else None)]
        for client in (key.data for key in ready if key.data is not None):
            self._attempt(self._send if client.unsent else self._receive, client)
        for client in list(self._clients):
            if client.answer is not None:
                self._attempt(self._reply, client)
            elif time.monotonic() > client.deadline:
                self._drop(client)
        if any(key.fileobj is self._listener for key in ready) and self._has_room():
            self._accept()

    def _has_room(self) -> bool:
        return len(self._clients) < MAX_CLIENTS or time.monotonic() - self._clients[0].since > _GRACE

    def _accept(self) -> None:
        if len(self._clients) == MAX_CLIENTS:
            oldest = self._clients[0]
            oldest.deadline = 0
            self._attempt(self._reply, oldest)
            self._drop(oldest)
        for _ in range(MAX_CLIENTS - len(self._clients)):
            try:
                connection, _ = self._listener.accept()
            except BlockingIOError:
                return
            except OSError:  # The process is out of descriptors, and asking again at once would spin.
                self._closing.wait(_GRACE)
                return
            now = time.monotonic()
            self._clients.append(client := _Client(connection, now, now + IDLE_SECONDS))
            self._selector.register(connection, selectors.EVENT_READ, client)
            self._attempt(self._admit, client)

    def _admit(self, client: _Client) -> None:
        if not folder.is_own_user(client.connection):
            raise PermissionError
        client.connection.setblocking(False)
        self._receive(client)

    def _attempt(self, step: Callable[[_Client], None], client: _Client) -> None:
        try:
            step(client)
        except BlockingIOError:
            pass
        except OSError:
            self._drop(client)

    def _receive(self, client: _Client) -> None:
        piece = client.connection.recv(2**16)
        if not piece or client.answer is not None:
            raise ConnectionResetError
        client.received += piece
        try:
            if not protocol.is_whole(client.received):
                return
            request = protocol.read_request(client.received)
            if _has_hung_up(client.connection):
                # It was told of a timeout, so a process that wakes an hour later must not obey it.
                self._drop(client)
                return
            client.deadline = time.monotonic() + request.wait
            client.at_end = request.arguments.get("at_end") is True
            client.answer = self._respond(request.command, request.arguments)
        except Exception as error:
            self._begin_sending(client, _refusal(error))
        else:
            self._reply(client)

    def _reply(self, client: _Client) -> None:
        due = time.monotonic() >= client.deadline or self._closing.is_set()
        if client.answer is None or (client.at_end and not due):
            return
        try:
            result = client.answer()
            if not (result.get("done", True) or due):
                return
            message = protocol.encode(result=result)
        except Exception as error:
            message = _refusal(error)
        self._begin_sending(client, message)

    def _begin_sending(self, client: _Client, message: bytes) -> None:
        client.answer, client.unsent, client.deadline = None, message, time.monotonic() + IDLE_SECONDS
        client.received.clear()
        self._selector.modify(client.connection, selectors.EVENT_WRITE, client)
        self._send(client)

    def _send(self, client: _Client) -> None:
        # A host may have restored SIGPIPE's default, which ends the process.
        sent = client.connection.send(client.unsent, getattr(socket, "MSG_NOSIGNAL", 0))
        client.unsent = client.unsent[sent:]
        if not client.unsent:
            self._drop(client)

    def _drop(self, client: _Client) -> None:
        if client in self._clients:
            self._selector.unregister(client.connection)
            client.connection.close()
            self._clients.remove(client)


def _has_hung_up(connection: socket.socket) -> bool:
    try:
        return not connection.recv(1, socket.MSG_PEEK)
    except OSError as error:
        return not isinstance(error, BlockingIOError)


def _refusal(error: Exception) -> bytes:
    text = str(error) if isinstance(error, RemoteError) else f"{type(error).__name__}: {error}"
    return protocol.encode(error=text[:2000])


@cache
def _watch_forks() -> None:
    os.register_at_fork(after_in_child=_close_inherited)


def _close_inherited() -> None:
    """A loader's worker that outlived a killed run would otherwise keep its socket looking alive."""
    while _servers:
        _servers.pop().close_sockets()
