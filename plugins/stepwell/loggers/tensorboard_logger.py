"""Metrics in TensorBoard's event files."""

from __future__ import annotations

import math
import os
import time
import warnings
from collections.abc import Iterator, Mapping
from importlib.util import find_spec
from typing import Any

from stepwell import storage
from stepwell.loggers import event_files
from stepwell.loggers.folder import FolderLogger
from stepwell.loggers.hparams import as_dict
from stepwell.loggers.silent import Silent
from stepwell.storage import PathLike
from stepwell_runtime.api import internal, modes_kept


class TensorBoardLogger(FolderLogger):
    """Writes event files and `hparams.yaml` to `<save_dir>/<name>/version_<n>`.

    Args:
        version: a number, or a folder's name. By default, the next free number.
        log_graph: record the module's graph, traced on its `example_input_array`.
        default_hp_metric: give hyperparameters the placeholder metric "hp_metric", without which they aren't listed.
        prefix: put before each metric's name, with a hyphen.
        sub_dir: a folder within the version's.
        options: passed to `SummaryWriter`.
    """

    def __init__(
        self,
        save_dir: PathLike,
        name: str | None = "lightning_logs",
        version: int | str | None = None,
        log_graph: bool = False,
        default_hp_metric: bool = True,
        prefix: str = "",
        sub_dir: PathLike | None = None,
        **options: Any,
    ) -> None:
        if find_spec("tensorboard") is None:
            raise ModuleNotFoundError("TensorBoardLogger needs TensorBoard. Run: pip install 'stepwell[tensorboard]'")
        super().__init__(save_dir, name, version, prefix)
        self.sub_dir = None if sub_dir is None else os.fspath(sub_dir)
        self._log_graph, self._default_hp_metric, self._options = log_graph, default_hp_metric, options
        self._writer: Any = None
        #: When the present run began, and how far it has cut each file back since.
        self._led_at = 0.0
        self._checked: dict[str, float] = {}

    def _folder_of(self, version: int | str) -> str:
        return self._join(super()._folder_of(version), self.sub_dir or "")

    @property
    def experiment(self) -> Any:
        """The `SummaryWriter`, for images, histograms and text. It's closed when a run ends, and opened when needed."""
        if not self.writes:
            return Silent()
        if self._writer is not None and self._writer.file_writer is not None:
            return self._writer
        if self._writer is None:
            from torch.utils.tensorboard import SummaryWriter

            from stepwell.loggers.event_uploads import UploadingWriter

            self.claim()
            if storage.is_bucket(storage.normalize(self.log_dir)):
                self._writer = UploadingWriter(self.log_dir, self._may_write, **self._options)
            else:
                self._writer = SummaryWriter(self.log_dir, **self._options)
        path = self._writer._get_file_writer().event_writer._file_name  # Opens it again, if `rewind` has closed it.
        if event_files.sorts_too_early(os.path.basename(path), self.log_dir):
            self._writer.close()
            time.sleep(1 - time.time() % 1)
            self._writer._get_file_writer()
        return self._writer

    @internal
    def lead(self) -> None:
        self._led_at, self._checked = time.time(), {}
        super().lead()

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        writer = self.experiment
        for key, value in self._prefixed(metrics).items():
            if isinstance(value, Mapping):
                writer.add_scalars(key, value, step)
            elif isinstance(value, str):
                writer.add_text(key, value, step)
            else:
                try:
                    number = float(value.item() if hasattr(value, "item") else value)
                except (TypeError, ValueError, RuntimeError):
                    raise ValueError(
                        f"{key!r} is {value!r:.80}, not one number. Reduce it, or use logger.experiment."
                    ) from None
                writer.add_scalar(key, number, step)

    def log_hyperparams(self, params: Any, metrics: Any = None, step: int | None = None) -> None:
        """Adds hyperparameters. `metrics` names, with first values, those to show beside them."""
        from torch.utils.tensorboard.summary import hparams

        if metrics is None and as_dict(params).items() <= self.hparams.items():
            return  # Each run logs them, and a second placeholder would show as a second point.
        super().log_hyperparams(params)
        if metrics is None:
            metrics = {"hp_metric": -1} if self._default_hp_metric else {}
        elif not isinstance(metrics, Mapping):
            metrics = {"hp_metric": metrics}
        if metrics and self.writes:
            self.log_metrics(metrics, step or 0)
            for summary in hparams(dict(_flat(self.hparams)), dict(self._prefixed(metrics))):
                self.experiment.file_writer.add_summary(summary, step)

    def log_graph(self, model: Any, input_array: Any = None) -> None:
        if not (self._log_graph and self.writes):
            return
        example = getattr(model, "example_input_array", None) if input_array is None else input_array
        if example is None:
            warnings.warn("log_graph=True has no input to trace. Set the module's example_input_array.", stacklevel=1)
            return
        with modes_kept(model):  # Tracing gives all submodules the mode of the whole.
            self.experiment.add_graph(model, example)

    def save(self) -> None:
        super().save()
        if self._writer is not None:
            self._writer.flush()

    def finalize(self, status: str) -> None:
        try:
            self.save()
        finally:
            self._close()

    def _close(self) -> None:
        writer, self._writer = self._writer, None
        if writer is not None:
            writer.close()

    def _first_entry(self, folder: str) -> str:
        return min((storage.split(path)[1] for path in event_files.files_in(folder)), default="")

    def mark(self) -> float:
        """The time, which each event has too, even one that the user has written through `experiment`."""
        return time.time()

    def rewind(self, mark: Any, folder: str, identity: Mapping[str, Any] | None) -> None:
        if isinstance(mark, int):
            self._hide_from(mark)
            return
        if identity is None or not self._is_version(identity):
            return
        if self._writer is not None:
            self._writer.close()  # So that no file grows. A hook may have kept it, so it stays the one in use.
        paths = event_files.files_in(self.log_dir)
        if identity["first"] not in ("", self._first_entry(self.log_dir)) and not event_files.began_by(paths, mark):
            return  # Another run has taken the number since.
        late = {
            path: event_files.scalars_after(path, mark) for path in paths if mark < self._checked.get(path, math.inf)
        }
        if earlier := [record for found in late.values() for record, at in found if at < self._led_at]:
            event_files.set_aside(self.log_dir, earlier)
        for path in filter(late.get, late):
            event_files.drop_scalars_after(path, mark)
        self._checked.update(dict.fromkeys(late, mark))

    def _hide_from(self, step: int) -> None:
        """Older checkpoints have a step for a mark, from which on readers can be told to forget what they have seen."""
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog

        if step:
            self.experiment.file_writer.add_event(Event(session_log=SessionLog(status=SessionLog.START)), step)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_writer": None}


def _flat(values: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, Mapping) and value:
            yield from _flat(value, f"{prefix}{key}/")
        else:
            yield f"{prefix}{key}", value if isinstance(value, int | float | str) else str(value)
