"""The private folder through which a job of `stepwell.jobs` and its hosts find each other. Imports no torch."""

from __future__ import annotations

import fcntl
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from stepwell import storage
from stepwell.storage import blocks

#: Names the folder in each process of a job.
VARIABLE = "STEPWELL_JOB"
FORMAT = 1


class JobFolder:
    """docs/formats.md lists its files."""

    def __init__(self, path: str) -> None:
        self.path = path

    def file(self, name: str) -> str:
        return os.path.join(self.path, name)

    def read(self, name: str) -> dict[str, Any]:
        """Empty if it hasn't been written."""
        try:
            with open(self.file(f"{name}.json"), encoding="utf-8") as file:
                return dict(json.load(file))
        except FileNotFoundError:
            return {}

    def write(self, name: str, /, **values: Any) -> None:
        storage.write_text(self.file(f"{name}.json"), lambda file: json.dump(values, file))

    def append(self, name: str, /, **values: Any) -> None:
        with open(self.file(f"{name}.jsonl"), "ab", buffering=0) as file:
            file.write(f"\n{json.dumps(values)}\n".encode())  # The first newline ends a line that a full disk tore.

    def lines(self, name: str, start: int = 0) -> tuple[list[dict[str, Any]], int]:
        """The whole lines from byte `start` on, and where they end."""
        try:
            with open(self.file(f"{name}.jsonl"), "rb") as file:
                file.seek(start)
                whole, newline, _ = file.read().rpartition(b"\n")
        except FileNotFoundError:
            return [], start
        return [json.loads(line) for line in whole.split(b"\n") if line.endswith(b"}")], start + len(whole + newline)

    def is_live(self) -> bool:
        """By the supervisor's lock. A PID alone can't tell, since it may be reused."""
        try:
            with open(self.file("lock"), "rb") as file:
                return bool(blocks.is_locked(file.fileno()))
        except FileNotFoundError:
            return False

    @contextmanager
    def steering(self) -> Iterator[None]:
        """Held by a run as it begins and by a host as it pauses, so that one of them always sees the other."""
        with open(self.file("steering"), "ab") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            try:
                yield
            finally:
                blocks.unlock(file.fileno())

    @property
    def paused(self) -> bool:
        """Whether each run is to begin paused."""
        return os.path.exists(self.file("paused"))

    @paused.setter
    def paused(self, wanted: bool) -> None:
        if wanted:
            open(self.file("paused"), "ab").close()
        elif self.paused:
            os.unlink(self.file("paused"))
