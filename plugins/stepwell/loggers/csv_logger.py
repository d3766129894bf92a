"""Metrics in one CSV file."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

from stepwell.loggers.folder import FolderLogger
from stepwell.loggers.silent import Silent
from stepwell.loggers.table import START, Mark, Table, first_row
from stepwell.storage import PathLike
from stepwell.storage.retries import retried
from stepwell_runtime.api import limits


class CSVLogger(FolderLogger):
    """Writes `metrics.csv` and `hparams.yaml` to `<save_dir>/<name>/version_<n>`.

    Args:
        version: a number, or a folder's name. By default, the next free number.
        prefix: put before each metric's name, with a hyphen.
        flush_logs_every_n_steps: the most rows that wait in memory. In a bucket, up to a tenth of the file's may.
    """

    NAME_METRICS_FILE = "metrics.csv"
    #: Whether the run is past its set-up. Rows that a rewind takes back then are not worth a backup.
    _under_way = False

    def __init__(
        self,
        save_dir: PathLike,
        name: str | None = "lightning_logs",
        version: int | str | None = None,
        prefix: str = "",
        flush_logs_every_n_steps: int = 100,
    ) -> None:
        super().__init__(save_dir, name, version, prefix)
        self._most_waiting = limits.whole_number("flush_logs_every_n_steps", flush_logs_every_n_steps, 1)
        self._table: Table | None = None

    @property
    def experiment(self) -> Any:
        """The table, whose `path` is the file's. On the ranks that don't write, a stand-in."""
        if not self.writes:
            return Silent()
        if self._table is None:
            super().claim()
            path = self._join(self.log_dir, self.NAME_METRICS_FILE)
            self._table = retried(path, partial(Table, path, self._may_write))
        return self._table

    def claim(self) -> None:
        self.experiment.flush()

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        if not self.writes:
            return
        table = self.experiment
        table.log_metrics(self._prefixed(metrics), step)
        if table.is_due(self._most_waiting):
            table.flush()

    def _first_entry(self, folder: str) -> str:
        if self._table is not None:
            self._table.flush()
        return first_row(self._join(folder, self.NAME_METRICS_FILE))

    def _close(self) -> None:
        if self._table is not None:
            self._table.flush()
        self._table = None

    def mark(self) -> Mark:
        return START if self._table is None else self._table.mark

    def rewind(self, mark: Any, folder: str, identity: Mapping[str, Any] | None) -> None:
        earlier = self._join(self._join(self.root_dir, folder), self.NAME_METRICS_FILE)
        table = self.experiment
        mark = (mark[0], mark[1])
        # A mark from before the first row has no checksum by which to tell this run's rows from another's.
        if mark == START and table.is_written:
            if not (identity and self._is_version(identity) and identity["first"] in ("", first_row(table.path))):
                return
            self._first = ""
        table.rewind(mark, earlier, self._under_way)
