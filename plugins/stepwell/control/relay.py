"""Carrying events from a spawned rank to the streams in its caller, which hears no signal of the run itself."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from stepwell.control.plugin import Control, control_of
from stepwell.control.stream import EventStream, relayed
from stepwell_runtime.api import Runtime


class Relayed(NamedTuple):
    stream: int
    event: dict[str, Any]


class Receiver:
    """The caller's side."""

    def __init__(self, runtime: Runtime) -> None:
        control = runtime.find_plugin(Control)
        self._streams = [] if control is None else relayed.setdefault(control._session, [])
        self._told = 0
        self._open: set[int] = set()

    def news(self) -> Iterator[tuple[int, tuple[Any, ...] | None, int]]:
        """The arguments of `Sender.follow`, for each stream that was opened or closed since the last call."""
        while (number := self._told) < len(self._streams):
            self._told += 1
            self._open.add(number)
            yield number, *self._streams[number][1:]
        for number in list(self._open):
            if (stream := self._streams[number][0]()) is None or stream._ended:
                self._open.remove(number)
                yield number, None, 0

    def deliver(self, message: Relayed) -> None:
        if (stream := self._streams[message.stream][0]()) is not None:
            stream._add(message.event, message.event["missed"])


class Sender:
    """The rank's side. Threads do the sending, so that a slow caller never holds up training."""

    def __init__(self, send: Callable[[Relayed], None]) -> None:
        self._send = send
        self._streams: dict[int, tuple[EventStream, threading.Thread]] = {}
        self._lock, self._finished = threading.Lock(), False

    def follow(self, runtime: Runtime, number: int, patterns: tuple[Any, ...] | None, size: int) -> None:
        """Without `patterns`, ends the stream."""
        with self._lock:
            if patterns is None and number in self._streams:
                self._streams[number][0].close()
            elif patterns is not None and not self._finished:
                stream = EventStream(control_of(runtime)._session, patterns, size)
                thread = threading.Thread(target=self._carry, args=(number, stream), name="stepwell-relay", daemon=True)
                self._streams[number] = stream, thread
                thread.start()

    def finish(self) -> None:
        """Returns when all events have been sent."""
        with self._lock:
            self._finished = True
        for stream, thread in self._streams.values():
            stream.close()
            thread.join()

    def _carry(self, number: int, stream: EventStream) -> None:
        with stream, suppress(OSError):
            for event in stream:
                self._send(Relayed(number, event))
