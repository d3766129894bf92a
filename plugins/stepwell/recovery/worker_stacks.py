"""Asking a loader's workers where they are. faulthandler answers, so a worker that holds the GIL does too."""

from __future__ import annotations

import faulthandler
import os
import re
import signal
import threading
import time
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import Any
from weakref import WeakKeyDictionary

from stepwell.remote.stack import describe_frame
from stepwell_runtime.api import Runtime

#: A run that has waited for a batch for less than this isn't held up by a hang.
_LONG_SECONDS = 0.2
_ANSWER_SECONDS, _QUIET_SECONDS = 0.5, 0.05
#: These keep a snapshot within a message's limit.
_MOST_WORKERS, _MOST_FRAMES = 8, 40
_FRAME = re.compile(r'^  File "(.*)", line ([0-9]{1,9}) in (.*)$', re.MULTILINE)

_lines: WeakKeyDictionary[Any, tuple[int, Connection]] = WeakKeyDictionary()
_asking = threading.Lock()


def answer_on(line: Connection) -> None:
    """In the worker. A process ignores this signal by default, so it does no harm before this call."""
    faulthandler.register(signal.SIGURG, line.fileno(), all_threads=True)


def listen_to(worker: Any, line: Connection) -> None:
    _lines[worker] = os.getpid(), line


def of_workers(runtime: Runtime) -> list[dict[str, Any]]:
    """The `pid` and the `stack` of each worker that is loading, if the run has been waiting for a batch."""
    fetch = runtime.bus.machines["fetch"]
    if not (fetch.is_open and fetch.seconds >= _LONG_SECONDS):
        return []
    with _asking:
        asked = {}
        for worker in filter(None, (each() for each in _lines.keyrefs())):
            parent, line = _lines[worker]
            with suppress(OSError, ValueError, AttributeError):  # It may just have ended.
                if parent == os.getpid() and worker._popen.returncode is None:
                    while line.poll() and os.read(line.fileno(), 1 << 16):
                        pass  # A late answer to an earlier question.
                    os.kill(worker.pid, signal.SIGURG)
                    asked[line] = worker.pid
        stacks = {asked[line]: _loading(text) for line, text in _answers(list(asked)).items()}
    return [{"pid": pid, "stack": stack} for pid, stack in sorted(stacks.items()) if stack][:_MOST_WORKERS]


def _answers(lines: list[Connection]) -> dict[Connection, bytes]:
    answers, end = dict.fromkeys(lines, b""), time.monotonic() + _ANSWER_SECONDS
    while lines and (left := end - time.monotonic()) > 0:
        ready: list[Any] = wait(lines, _QUIET_SECONDS if all(map(answers.get, lines)) else left)
        if not ready:
            break
        for line in ready:
            data = b""
            with suppress(OSError):
                data = os.read(line.fileno(), 1 << 16)
            answers[line] += data
            if not data:
                lines.remove(line)
    return answers


def _loading(answer: bytes) -> list[dict[str, Any]]:
    """The frames below torch's loop, outermost first. None for a worker that only waits for its next task."""
    main = answer.decode(errors="replace").strip().rpartition("\n\n")[2]
    frames = []
    for file, line, function in _FRAME.findall(main):
        if function == "_worker_loop":
            break
        # faulthandler escapes what isn't ASCII.
        frames.append(
            (re.sub(r"\\(x..|u....|U.{8})", lambda code: chr(int(code[1][1:], 16)), file), int(line), function)
        )
    if frames and frames[-1][0].endswith(os.path.join("multiprocessing", "queues.py")):
        return []
    return [describe_frame(*each) for each in reversed(frames[:_MOST_FRAMES])]
