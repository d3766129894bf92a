"""The base of every logger."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any


class Logger(ABC):
    """A destination for metrics. A subclass supplies `log_metrics`, and whatever else it has a use for."""

    @property
    def name(self) -> str | None:
        """The experiment's name."""
        return None

    @property
    def version(self) -> int | str | None:
        """Which run of the experiment this is."""
        return None

    @property
    def save_dir(self) -> str | None:
        """The folder above all experiments, if this logger writes files."""
        return None

    @property
    def root_dir(self) -> str | None:
        """The folder above all versions of this experiment."""
        return None

    @property
    def log_dir(self) -> str | None:
        """This version's folder."""
        return None

    @abstractmethod
    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        """Records one line of values."""

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """Records a dict or a `Namespace` of hyperparameters."""

    def log_graph(self, model: Any, input_array: Any = None) -> None:
        """Records the module's structure."""

    def save(self) -> None:
        """Writes out what is buffered. Called at every checkpoint."""

    def finalize(self, status: str) -> None:
        """Ends a run, with "success", "failed" or, if it was suspended, "finished". Another run may follow."""
        self.save()
