"""Telling a store that is away from a file that is damaged or missing: the first is tried again, and then raised."""

from __future__ import annotations

import errno
import io
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO, TypeVar, cast

from stepwell_runtime.api import MisconfigurationException

log = logging.getLogger("stepwell")

_Result = TypeVar("_Result")

#: The pauses between tries. Clients of object stores add their own, and a SIGTERM leaves only so much time.
WAIT_SECONDS = (0.2, 1.0, 3.0)

#: What a store that is there has answered, and mistakes in the call.
_ANSWERS = (FileNotFoundError, NotADirectoryError, IsADirectoryError, MisconfigurationException, ValueError)
_NOT_THE_STORE = (ImportError, MemoryError, OverflowError, Warning)


def retried(path: str, read: Callable[[], _Result]) -> _Result:
    """The result of `read`, which looks at `path`. If the store fails it every time, an `OSError` is raised."""
    waits = iter(WAIT_SECONDS)
    while True:
        try:
            return read()
        except (*_ANSWERS, *_NOT_THE_STORE):
            raise
        except Exception as error:
            if getattr(error, "was_retried", False):
                raise
            reason = getattr(error, "strerror", None) or f"{type(error).__name__}: {error}"
            # A store's credentials may be about to be renewed, but a disk's refusal is final.
            refused = isinstance(error, PermissionError) and "://" not in path.removeprefix("file://")
            if refused or (seconds := next(waits, None)) is None:
                raise _failure(path, reason, error) from error
            log.warning("%s could not be read (%s). Trying again in %g s.", path, reason, seconds)
            time.sleep(seconds)


def _failure(path: str, reason: str, error: Exception) -> OSError:
    message = (
        f"{path} could not be read: {reason.rstrip('.')}. That is no sign of damage: "
        "run again once it can be reached, and may be read."
    )
    kind = PermissionError if isinstance(error, PermissionError) else OSError
    number = getattr(error, "errno", None)
    failure = kind(number, message) if isinstance(number, int) else kind(message)
    vars(failure)["was_retried"] = True
    return failure


@contextmanager
def watched(file: Any) -> Iterator[BinaryIO]:
    """`file`, for readers such as zipfile and torch, which hide a failed read behind a complaint about the contents."""
    watcher = _Watcher(file)
    try:
        yield cast(BinaryIO, watcher)
    except Exception:
        if watcher.failure is None:
            raise
    if isinstance(watcher.failure, OSError):
        raise watcher.failure
    if watcher.failure is not None:
        raise OSError(f"{type(watcher.failure).__name__}: {watcher.failure}") from watcher.failure


class _Watcher(io.BufferedIOBase):
    def __init__(self, file: Any) -> None:
        self._file = file
        self.failure: Exception | None = None
        start = file.tell()
        file.seek(0, io.SEEK_END)
        self._size = file.tell()
        file.seek(start)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return int(self._file.tell())

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        target = offset + (self._size if whence == io.SEEK_END else self.tell() if whence == io.SEEK_CUR else 0)
        if target < 0:  # A damaged file sends its reader anywhere.
            raise OSError(errno.EINVAL, "a place before the file's beginning was asked for")
        self._noting(self._file.seek, min(target, self._size))
        return self.tell()

    def read(self, size: int | None = -1) -> bytes:
        wanted = self._left() if size is None or size < 0 else min(size, self._left())
        data: bytes = self._noting(self._file.read, wanted)
        while len(data) < wanted:
            data += self._noting(self._more, wanted - len(data))
        return data

    def readinto(self, buffer: Any) -> int:
        if not hasattr(self._file, "readinto"):
            return super().readinto(buffer)
        view = memoryview(buffer).cast("B")[: self._left()]
        done: int = self._noting(self._file.readinto, view)
        rest = self.read(len(view) - done) if done < len(view) else b""
        view[done:] = rest
        return len(view)

    def _left(self) -> int:
        return max(int(self._size) - self.tell(), 0)

    def _more(self, size: int) -> bytes:
        if not (data := self._file.read(size)):
            raise OSError(errno.EIO, f"the transfer ended at byte {self.tell()} of {self._size}")
        return bytes(data)

    def _noting(self, call: Callable[[Any], Any], argument: Any) -> Any:
        try:
            return call(argument)
        except Exception as error:
            self.failure = self.failure or error
            raise
