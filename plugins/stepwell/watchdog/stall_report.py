"""One rank's part in reporting a job's stall to the run's folder. It uses files only, and no collective."""

from __future__ import annotations

import json
import logging
import os
import socket
import time
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from stepwell import storage
from stepwell.checkpoints import Checkpoints
from stepwell.recovery.worker_stacks import of_workers
from stepwell.remote import stalls
from stepwell.remote.stack import describe_thread
from stepwell.watchdog.stall import all_stacks

if TYPE_CHECKING:
    from stepwell_runtime.api import Runtime

log = logging.getLogger("stepwell")

#: Rewritten by each rank that stalls. It asks for the state of those that still move, or are allowed longer.
_CALL = "latest"


class StallReporter:
    def __init__(self, runtime: Runtime, strategy: Any, training_thread: int) -> None:
        self._runtime = runtime
        self._strategy = strategy
        self._training_thread = training_thread
        root = next((each.root_dir for each in runtime.plugins if isinstance(each, Checkpoints)), os.getcwd())
        self.folder = stalls.folder_for(root, strategy.job_id)
        self._answered = self._read_call()

    def report(self) -> bool:
        """Writes this rank's state, and calls for the others'. Says whether it could."""
        self._answered = f"{self._strategy.global_rank} {time.time()}".encode()
        return self._write_state(paused=False) and self._write(_CALL, self._answered)

    def answer_others(self, paused: bool) -> None:
        if (call := self._read_call()) != self._answered and call is not None:
            self._answered = call
            self._write_state(paused)

    def _read_call(self) -> bytes | None:
        # Asking an object store from every rank, all through a healthy run, would cost too much.
        if storage.is_local(self.folder):
            with suppress(OSError), open(os.path.join(self.folder, _CALL), "rb") as file:
                return file.read()
        return None

    def _write_state(self, paused: bool) -> bool:
        strategy, workers = self._strategy, of_workers(self._runtime)
        state = {
            "format": stalls.FORMAT,
            **self._runtime.snapshot(),
            **describe_thread(self._training_thread),
            "workers": workers,
            "stacks": all_stacks(self._training_thread, []),
            "paused": paused,
            "job": strategy.job_id,
            "rank": strategy.global_rank,
            "world_size": strategy.world_size,
            "host": socket.gethostname(),
            "pid": os.getpid(),
            "written_at": time.time(),
        }
        return self._write(stalls.file_name(strategy.global_rank), json.dumps(state, indent=1).encode())

    def _write(self, name: str, data: bytes) -> bool:
        try:
            storage.write(storage.join(self.folder, name), lambda file: file.write(data))
        except Exception as error:
            log.warning(
                "The state of rank %d can't be written to %s: %s", self._strategy.global_rank, self.folder, error
            )
            return False
        return True
