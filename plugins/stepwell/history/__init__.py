"""A run's record: its settings, attempts, logged values and a fingerprint of each batch. Reading imports no torch."""

from typing import TYPE_CHECKING, Any

from stepwell.history.format import HistoryError
from stepwell.history.reader import RunRecord, read_run
from stepwell.history.summary import RunSummary, find_runs

if TYPE_CHECKING:
    from stepwell.history.plugin import History

__all__ = ["History", "HistoryError", "RunRecord", "RunSummary", "find_runs", "read_run"]


def __getattr__(name: str) -> Any:
    if name != "History":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from stepwell.history.plugin import History

    return History
