"""Keeping a bucket up to date with a log that grows, which can't be appended to there."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable

log = logging.getLogger("stepwell")

#: How far a bucket is behind at most. A writer on another machine counts as dead after four times as long.
UPLOAD_SECONDS = 30.0


class Uploader:
    """Calls `upload` in a thread: after a second, and then every so many `seconds`. Warnings call it `what`."""

    def __init__(self, upload: Callable[[], None], what: str, seconds: float = UPLOAD_SECONDS) -> None:
        self._upload, self._what, self._seconds = upload, what, seconds
        self._due, self._stopping, self._warned = threading.Event(), False, False
        self._thread = threading.Thread(target=self._keep_uploading, name="stepwell-uploads", daemon=True)
        self._thread.start()

    def hurry(self) -> None:
        """Starts the next upload now, without waiting for it."""
        self._due.set()

    def stop(self) -> None:
        """Waits for an upload that is under way. The last one is the caller's to make."""
        self._stopping = True
        self._due.set()
        self._thread.join()

    def _keep_uploading(self) -> None:
        wait = min(1.0, self._seconds)
        while True:
            self._due.wait(wait)
            self._due.clear()
            if self._stopping:
                return
            wait = self._seconds
            try:
                self._upload()
            except Exception as error:  # The errors of a store need not be OSErrors.
                if not self._warned:
                    self._warned = True
                    log.warning("%s could not be uploaded, and will be tried again: %s", self._what, error)
