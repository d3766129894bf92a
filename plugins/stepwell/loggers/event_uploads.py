"""TensorBoard's writer, for a bucket.

By itself it opens its file to append each event. gcsfs takes that for overwriting, Mountpoint for S3 refuses it, and
the others upload the whole file again.
"""

from __future__ import annotations

import atexit
import os
import shutil
import tempfile
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from torch.utils.tensorboard import SummaryWriter

from stepwell import storage
from stepwell.loggers import event_files
from stepwell.storage import uploads

#: An event file in the bucket is replaced as it grows, until it has this size. Then another begins.
PIECE_BYTES = 1 << 20


class _Mirror:
    """A temporary folder, whose files are uploaded to `target`."""

    def __init__(self, target: str, allowed: Callable[[], bool], seconds: float) -> None:
        self.folder = tempfile.mkdtemp(prefix="stepwell-events-")
        self._target, self._allowed, self._lock = target, allowed, threading.Lock()
        #: For each event file its present piece's number, and where that begins and has been uploaded to.
        self._pieces: dict[str, tuple[int, int, int]] = {}
        self._stamps: dict[str, Any] = {}
        self._uploader = uploads.Uploader(self.upload, "TensorBoard's events", seconds)

    def upload(self) -> None:
        with self._lock:
            paths = sorted(str(each) for each in Path(self.folder).rglob("*") if each.is_file())
            changed = {path: stamp for path in paths if (stamp := storage.stamp(path)) != self._stamps.get(path)}
            for path, stamp in changed.items() if changed and self._allowed() else ():
                target = storage.join(self._target, Path(path).relative_to(self.folder).as_posix())
                if os.path.basename(path).startswith(event_files.PREFIX):
                    self._upload_events(path, target)
                else:  # Those of `add_embedding`.
                    storage.copy(path, target)
                self._stamps[path] = stamp

    def _upload_events(self, path: str, target: str) -> None:
        while True:
            number, start, end = self._pieces.get(path, (0, 0, 0))
            with open(path, "rb") as file:
                file.seek(start)
                data = event_files.first_records(file, PIECE_BYTES)
            if start + len(data) == end:
                return
            # TensorBoard reads files in the order of their names.
            storage.write_bytes(f"{target}.{number:06d}" if number else target, data)
            end = start + len(data)
            self._pieces[path] = (number + 1, end, end) if len(data) >= PIECE_BYTES else (number, start, end)

    def close(self) -> None:
        """If the last upload fails, the files stay, and it can be closed again."""
        self._uploader.stop()
        self.upload()
        shutil.rmtree(self.folder, ignore_errors=True)


class UploadingWriter(SummaryWriter):
    """Writes to a temporary folder. That is uploaded by a thread, by `flush` and by `close`, while it's `allowed`."""

    def __init__(self, log_dir: str, allowed: Callable[[], bool], **options: Any) -> None:
        self._make_mirror = partial(_Mirror, storage.normalize(log_dir), allowed)
        self._mirror: _Mirror | None = None
        super().__init__(log_dir, **options)

    def _get_file_writer(self) -> Any:
        if self.file_writer is not None:
            return self.file_writer
        self._close_mirror()
        self._mirror = self._make_mirror(min(max(self.flush_secs, 1), uploads.UPLOAD_SECONDS))
        atexit.register(self.close)  # A script may go on writing after the run.
        shown, self.log_dir = self.log_dir, self._mirror.folder
        try:
            return super()._get_file_writer()  # type: ignore[no-untyped-call]
        finally:
            self.log_dir = shown

    def flush(self) -> None:
        super().flush()
        if self._mirror is not None:
            self._mirror.upload()

    def close(self) -> None:
        super().close()
        self._close_mirror()

    def _close_mirror(self) -> None:
        if self._mirror is not None:
            self._mirror.close()
            self._mirror = None
            atexit.unregister(self.close)
