"""How the ranks of a run learn that one of them has failed, and which.

The first to know writes a note to the store, and then aborts its groups. Each rank has a thread that waits for a
message from the rank before it, which comes only when the run is over. If that connection closes instead, the thread
reads the note, or writes one about its neighbour, and aborts too: so the news goes round, and ends every collective.
"""

from __future__ import annotations

import json
import re
import signal
import threading
import time
from collections.abc import Callable
from concurrent.futures import wait
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist

from stepwell.distributed.launching.group import FOREVER, Group
from stepwell.distributed.launching.rendezvous import listed
from stepwell.distributed.launching.store import in_a_thread
from stepwell_runtime.api import DeadlockDetectedException, Runtime

#: How long a rank waits to see whether the others fail by themselves.
ALIKE_SECONDS = 2.0
#: How long it waits for the store, and for a note on what broke its collective.
PATIENCE_SECONDS = 2.0
#: How long a step may go on after another rank has failed, before it is interrupted.
GRACE_SECONDS = 8.0
#: How long the ranks wait for each other after one has broken off.
REJOIN_SECONDS = 120.0
_POLL_SECONDS = 0.01
_LONGEST_NOTE = 2000
#: Ignored by default, so one that comes late does no harm.
_WAKE = getattr(signal, "SIGURG", None)
_OF_A_CONNECTION = ("gloo", "nccl", "pair closure", "connection closed", "connection reset")
_OF_A_TIMEOUT = re.compile(r"(?<!connection )timed out|operation timeout", re.IGNORECASE)


class FailureDetector:
    """Lives for one run."""

    def __init__(self, runtime: Runtime, group: Group) -> None:
        self._runtime, self._group = runtime, group
        self._key = f"{group.runs}/failure"
        #: What went wrong first, and whether a rank has vanished, once that is known.
        self.note: dict[str, Any] | None = None
        self._alike = self._reported = False
        self._leaving = threading.Event()
        self._hosts_handler: Any = None
        if _WAKE and threading.current_thread() is threading.main_thread() and signal.getsignal(_WAKE) is not None:
            self._hosts_handler = signal.signal(_WAKE, self._interrupt)
        self._thread = threading.Thread(target=self._watch, name="stepwell-lifeline", daemon=True)
        self._thread.start()

    def check(self) -> None:
        """Raises if a rank has failed."""
        if self.note is not None:
            raise self._error()

    def report(self, exception: BaseException) -> None:
        """Tells the other ranks of this one's exception, unless it only follows from another's, and lets them go."""
        self._leaving.set()
        if self._reported:
            return
        self._reported, group = True, self._group
        text = f"Rank {group.rank} failed with {_described(exception)}"
        if self.note is None and _is_of_a_connection(exception):
            text = self._who_is_missing(bool(_OF_A_TIMEOUT.search(str(exception)))) or text
        elif self.note is None:
            _briefly(lambda: self._compare(exception))
        self._settle(group.store, text, gone=False)
        _briefly(lambda: group.store.set(f"{self._key}/for good", ""))

    def break_off(self, reason: str) -> None:
        """Ends the collectives of all ranks as a failure does, but for them to connect anew and go back."""
        self._settle(self._group.store, f"Rank {self._group.rank} {reason}", gone=False, going_back=True)

    def is_from_breaking_off(self, exception: BaseException) -> bool:
        if not (isinstance(exception, DeadlockDetectedException) or _is_of_a_connection(exception)):
            return False
        store = self._group.store
        # The note is written first, but a collective may fail before this rank's thread has read it.
        if self.note is None and _briefly(lambda: store.check([self._key])):
            self._settle(store, "", gone=False)
        return self.note is not None and self.note["going_back"]

    def wait_for_all(self) -> None:
        """After a rank has broken off, returns when all have left their loops. Raises if one has failed instead."""
        self._leaving.set()
        store, size, key = self._group.store, self._group.size, f"{self._key}/going back"
        store.add(key, 1)
        _wait_until(lambda: store.add(key, 0) == size or store.check([f"{self._key}/for good"]), REJOIN_SECONDS)
        if store.compare_set(f"{key}/who", "", "all" if store.add(key, 0) == size else "some") != b"all":
            assert self.note is not None
            self.note["text"] += ", and asked to go back, but another rank had failed or ended meanwhile"
            raise self._error()

    def exception_for(self, exception: BaseException) -> BaseException:
        """What the run raises: the rank's own exception if all ranks have one of that kind."""
        return exception if self._alike or self.note is None else self._error()

    def close(self, orderly: bool) -> None:
        group = self._group
        self._leaving.set()
        if orderly:
            group.lifeline.send([torch.zeros(1)], (group.rank + 1) % group.size, 0).wait()
        self._thread.join(group.timeout.total_seconds() if orderly else 2 * PATIENCE_SECONDS)
        if self._hosts_handler is not None and _WAKE:
            signal.signal(_WAKE, self._hosts_handler)

    def sign_off(self) -> None:
        """After a failure, says that this rank needs the store no more. Rank 0 may be serving it, and goes last."""
        group, key = self._group, f"{self._key}/left"
        expected = group.size - bool(self.note and self.note["gone"])

        def leave() -> None:
            group.store.add(key, 1)
            if group.rank == 0:
                _wait_until(lambda: group.store.add(key, 0) >= expected, PATIENCE_SECONDS)

        _briefly(leave)

    def _who_is_missing(self, timed_out: bool) -> str | None:
        """Waits for a note on what broke a collective. If that was a timeout, no rank has one, and this is its text.

        A timeout is raised on the ranks that did come. So they sign in, and it is the others that are named.
        """
        group, waiting, late = self._group, f"{self._key}/waiting", f"{self._key}/timed out"
        store, waited = group.store, f"the strategy's timeout of {group.timeout.total_seconds():g} seconds"

        def sign_in() -> bool:
            store.append(waiting, f"{group.rank} ")
            if timed_out:
                store.set(late, "")
            return _wait_until(lambda: self.note is not None or store.check([self._key]), PATIENCE_SECONDS)

        noted = _briefly(sign_in)
        came = _briefly(lambda: store.check([late]) and store.get(waiting).split()) if noted is False else None
        if not came:
            return f"Rank {group.rank} has waited for the others for {waited}" if timed_out else None
        if missing := sorted(set(range(group.size)) - set(map(int, came))):
            return (
                f"Rank(s) {listed(missing)} kept the others waiting for {waited}, being frozen, stuck or slow. "
                "If they are only slow, give the strategy a longer timeout"
            )
        return f"All ranks have waited for each other for {waited}, so their collectives probably don't match"

    def _compare(self, exception: BaseException) -> None:
        group, key = self._group, f"{self._key}/{type(exception).__name__}"
        group.store.compare_set(self._key, "", _note(f"Rank {group.rank} failed with {_described(exception)}", False))
        group.store.add(key, 1)
        self._alike = _wait_until(lambda: group.store.add(key, 0) == group.size, ALIKE_SECONDS)

    def _settle(self, store: Any, text: str, gone: bool, going_back: bool = False) -> None:
        if self.note is None:
            proposed = _note(text, gone, going_back)
            first = _briefly(lambda: store.compare_set(self._key, "", proposed))
            if first is None:
                # Whatever this rank has seen, it can't tell the others. If rank 0 serves the store, that is why.
                where = "the launcher's store" if self._group.placement.launchers_store else "rank 0"
                first = _note(f"{text}; and {where} is gone, is frozen or can't be reached", True)
                self._group.leave_the_store()
            self.note = self.note or json.loads(first)
        self._group.abort()

    def _watch(self) -> None:
        group = self._group
        before = (group.rank - 1) % group.size
        try:
            group.lifeline.recv([torch.zeros(1)], before, 0).wait(FOREVER)
            return
        except RuntimeError:
            lost = f"Rank {before} is gone: its process was killed, or the link to its machine is down"
            self._settle(group.lifelines_store, lost, gone=True)
        if self.note is not None and self.note["going_back"]:
            return  # An interruption at any instruction could spoil the state that the run goes on from.
        if not self._leaving.wait(GRACE_SECONDS) and self._hosts_handler is not None and _WAKE:
            signal.pthread_kill(threading.main_thread().ident or 0, _WAKE)

    def _interrupt(self, *_: Any) -> None:
        if not self._leaving.is_set():
            self.check()

    def _error(self) -> DeadlockDetectedException:
        assert self.note is not None
        return DeadlockDetectedException(
            f"{self.note['text'].rstrip('.')}. All {self._group.size} ranks end here, since the others would wait "
            "for ever. fit(..., ckpt_path='auto') goes on from the last save that they agreed on."
        )


def _note(text: str, gone: bool, going_back: bool = False) -> str:
    return json.dumps({"text": text[:_LONGEST_NOTE], "gone": gone, "going_back": going_back})


def _described(exception: BaseException) -> str:
    return f"{type(exception).__name__}: {exception}".removesuffix(": ")


def _is_of_a_connection(exception: BaseException) -> bool:
    said = isinstance(exception, RuntimeError) and any(word in str(exception).lower() for word in _OF_A_CONNECTION)
    return said or isinstance(exception, dist.DistError)


def _wait_until(condition: Callable[[], Any], seconds: float) -> bool:
    end = time.monotonic() + seconds
    with suppress(RuntimeError):
        while not condition():
            if time.monotonic() > end:
                return False
            time.sleep(_POLL_SECONDS)
        return True
    return False


def _briefly(call: Callable[[], Any]) -> Any:
    """The result of a call to the store, or `None` if it fails or, across a dead link, doesn't return."""
    outcome = in_a_thread(call)
    with suppress(RuntimeError):
        return outcome.result() if wait([outcome], PATIENCE_SECONDS + 1).done else None
    return None
