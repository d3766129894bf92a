"""Finding out which of a dataset's items a `DataLoader` puts in each batch."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from stepwell_runtime.api import workers


class _Recorder:
    """Stands in for a sampler. Samplers run in the main process, so this hears of every batch, workers or not."""

    def __init__(self, sampler: Any, drawn: deque[list[Any]], batched: bool) -> None:
        self._sampler, self._drawn, self._batched = sampler, drawn, batched

    def __iter__(self) -> Iterator[Any]:
        self._drawn.clear()
        return map(self._note, iter(self._sampler))

    def _note(self, indices: Any) -> Any:
        if isinstance(indices, Iterator):
            indices = list(indices)
        plain = indices.tolist() if hasattr(indices, "tolist") else indices
        self._drawn.append(list(plain) if self._batched or isinstance(plain, list | range) else [plain])
        return indices

    def __len__(self) -> int:
        return len(self._sampler)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._sampler, name)


@contextmanager
def recording(loader: Any) -> Iterator[deque[list[Any]]]:
    """A queue that gets each batch's indices before the loader gives that batch. It stays empty if there are none."""
    drawn: deque[list[Any]] = deque()
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
        yield drawn
        return
    # A DataLoader refuses to have its samplers assigned, and its subclasses can't be built anew in general.
    attributes, batched = vars(loader), loader.batch_sampler is not None
    name = "batch_sampler" if batched else "sampler"
    before = {key: attributes[key] for key in (name, "in_order") if key in attributes}
    # Persistent workers hold on to the sampler that they were started with.
    workers.shut_down(loader)
    attributes[name] = _Recorder(attributes[name], drawn, batched)
    if "in_order" in before:
        attributes["in_order"] = True
    try:
        yield drawn
    finally:
        attributes.update(before)
        workers.shut_down(loader)
