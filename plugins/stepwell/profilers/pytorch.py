"""torch's profiler, with its trace labelled by machine and handler."""

from __future__ import annotations

import os
import shutil
import tempfile
from typing import Any

import torch

from stepwell.profilers.simple import SimpleProfiler
from stepwell.storage import PathLike, write_text
from stepwell_runtime.api import MisconfigurationException, limits


class PyTorchProfiler(SimpleProfiler):
    """Adds to the simple report torch's operators in a few batches, and writes their trace as `<fn>-profile.json`.

    Args:
        skip_batches: how many batches pass first, besides the sanity check's. The first is slower than the rest.
        batches: how many are recorded. A trace takes megabytes for each.
        export_to_chrome: whether to write the trace.
        row_limit: how many operators to list.
        sort_by_key: the column of torch's table to sort by.
        options: passed to `torch.profiler.profile`, such as `record_shapes=True`.
    """

    def __init__(
        self,
        dirpath: PathLike | None = None,
        filename: str | None = None,
        *,
        skip_batches: int = 1,
        batches: int = 5,
        export_to_chrome: bool = True,
        row_limit: int = 20,
        sort_by_key: str = "self_cpu_time_total",
        **options: Any,
    ) -> None:
        super().__init__(dirpath, filename)
        if "schedule" in options:
            raise MisconfigurationException(
                "schedule isn't supported. Choose the window with skip_batches and batches."
            )
        self.skip_batches = limits.whole_number("skip_batches", skip_batches, 0)
        self.batches = limits.whole_number("batches", batches, 1)
        row_limit = limits.int_if_whole(row_limit)
        self.export_to_chrome = export_to_chrome
        self.row_limit = row_limit
        self.sort_by_key = sort_by_key
        self._options = options
        #: The last run's trace, for Perfetto or chrome://tracing.
        self.trace_path: str | None = None
        self._recording: Any = None
        #: The labels of the open spans that began while recording.
        self._labels: list[Any] = []
        self._begin_run()

    def summary(self) -> str:
        return f"{super().summary()}\n\n{self._operators}"

    def _begin_run(self) -> None:
        self._seen, self.trace_path = 0, None
        self._operators = f"No batch was traced, since the run had no more than skip_batches={self.skip_batches}."

    def _entered(self, name: str) -> None:
        if name == "fetch" and not self._trainer.sanity_checking:
            if self._seen == self.skip_batches:
                self._recording = torch.profiler.profile(**{"acc_events": True, **self._options})
                self._recording.start()
            elif self._seen == self.skip_batches + self.batches:
                self._stop()
            self._seen += 1
        if self._recording is not None:
            self._labels.append(torch.profiler.record_function(name).__enter__())

    def _left(self) -> None:
        if self._labels:
            self._labels.pop().__exit__(None, None, None)

    def _stop(self) -> None:
        while self._labels:
            self._left()
        recording, self._recording = self._recording, None
        if recording is None:
            return
        recording.stop()
        self._operators = recording.key_averages().table(sort_by=self.sort_by_key, row_limit=self.row_limit)
        if self.export_to_chrome:
            self.trace_path = self._path(".json")
            with tempfile.TemporaryDirectory() as folder:  # torch writes only to local files.
                recording.export_chrome_trace(local := os.path.join(folder, "trace.json"))
                with open(local, encoding="utf-8") as trace:
                    write_text(self.trace_path, lambda file: shutil.copyfileobj(trace, file))
            self._operators += f"The trace is in {self.trace_path}"

    def _end_run(self) -> None:
        self._stop()
        super()._end_run()

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_recording": None, "_labels": []}
