"""The batches of one stage, from Lightning's own fetcher."""

from __future__ import annotations

from operator import attrgetter
from typing import Any

from stepwell_runtime.api import END


class Feed:
    """Gives a loop its batches, as the core's stream does. `path` leads from the trainer to the holder."""

    #: The dataset's indices of the batch in hand, as a function. They are known only in training.
    indices: Any = None
    #: Lightning's fetcher doesn't tell an error in reading ahead from that of the present batch.
    failed_ahead = False

    #: Whether the batch in hand is one that raised, and is to be skipped.
    passed_over_error = False

    def __init__(self, runtime: Any, path: str) -> None:
        self._runtime, self._find_holder = runtime, attrgetter(path)
        self.fetcher: Any = None
        #: Whether the step takes `dataloader_iter`, and fetches for itself.
        self.hands_out_iterator = False
        self._taken: tuple[Any, int, int] = (None, 0, 0)

    @property
    def holder(self) -> Any:
        return self._find_holder(self._runtime.trainer)

    @property
    def loaders(self) -> list[Any]:
        combined = self.holder._combined_loader
        return [] if combined is None else list(combined.flattened)

    @property
    def loader(self) -> Any:
        return getattr(self.holder._combined_loader, "iterables", None)

    @property
    def mode(self) -> str:
        return str(self.holder._combined_loader._mode)

    def prepare(self) -> None:
        """Takes up the fetcher that Lightning has made for this pass."""
        self.fetcher = self.holder._data_fetcher
        self.hands_out_iterator = not hasattr(self.fetcher, "batches")
        self._indexed = self._runtime.trainer._package.version >= (2, 1) or self.mode == "sequential"

    def next(self, skipping_next: bool = False, ask: Any = None) -> tuple[Any, bool]:
        """The next batch, or `END`, and whether the loaders have run out with it."""
        fetcher = self.fetcher
        try:
            taken = next(fetcher)
        except StopIteration:
            return END, True
        if self.hands_out_iterator and hasattr(fetcher, "_batch"):
            return fetcher._batch, fetcher.done
        self._taken = taken if self._indexed else (taken, fetcher.fetched, 0)
        return self._taken[0], fetcher.done

    def last_taken(self) -> tuple[Any, int, int]:
        """The batch, its index and its loader's."""
        fetcher = self.fetcher
        if self.hands_out_iterator and hasattr(fetcher, "_batch"):
            return fetcher._batch, fetcher._batch_idx, fetcher._dataloader_idx
        return self._taken

    def release(self) -> None:
        self._taken = (None, 0, 0)

    def end_epoch(self) -> None:
        pass
