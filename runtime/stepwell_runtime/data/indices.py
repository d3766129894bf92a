"""Finding out which of a dataset's items a `DataLoader` puts in each batch."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from stepwell_runtime.data.structure import is_stateful

#: Makes the list of a batch's indices, which is left until somebody wants it. `None` if there are none.
LazyIndices = Callable[[], Any] | None


class IndexRecorder:
    """Hears what a loader's sampler gives. Samplers run in the main process, whether or not there are workers."""

    def __init__(self, loader: Any) -> None:
        # A SeededLoader iterates another loader, whose sampler gives a seed beside each batch's indices.
        self._loader = getattr(loader, "seeded_batches", loader)
        self._seeded = self._loader is not loader
        self.has_indices = isinstance(self._loader, DataLoader) and not isinstance(loader.dataset, IterableDataset)
        self._batched = self.has_indices and (loader.loader if self._seeded else loader).batch_sampler is not None
        self._drawn: deque[Any] = deque()
        #: What the workers have been sent, by torch's number for the task.
        self._tasks: dict[int, Any] = {}
        self._iterator: Any = None
        self._heard = False

    def open(self, loader: Any) -> Iterator[Any]:
        """`iter(loader)`, with its indices recorded."""
        self.close()
        with self.listening():
            iterator: Iterator[Any] = iter(loader)
        inner = getattr(iterator, "batches", iterator) if self._seeded else iterator
        if self.has_indices and hasattr(inner, "_sampler_iter"):
            self._iterator = inner
            if not self._heard:  # torchdata makes its iterator early if it is asked for its state.
                self._iterator._sampler_iter = self.record(self._iterator._sampler_iter)
        return iterator

    def close(self) -> None:
        self._iterator, self._heard, self._tasks = None, False, {}
        self._drawn.clear()

    @contextmanager
    def listening(self) -> Iterator[None]:
        """The iterator that the loader makes inside gets a stand-in for the sampler. The loader keeps its own."""
        if self._heard or not self.has_indices:
            yield
            return
        # A DataLoader refuses to have its samplers assigned, and its subclasses can't be built anew in general.
        attributes = vars(self._loader)
        name = "sampler" if self._loader.batch_sampler is None else "batch_sampler"
        own = attributes[name]
        attributes[name] = _Sampler(own, self)
        if attributes.get("_iterator") is not None:  # Persistent workers keep theirs.
            attributes["_iterator"]._index_sampler = attributes[name]
        try:
            yield
        finally:
            attributes[name] = own

    def record(self, indices: Iterator[Any]) -> Iterator[Any]:
        self._heard = True
        self._drawn.clear()
        noted = map(self._note, indices)
        return _StatefulIterator(noted, indices) if is_stateful(indices) else noted

    def pop(self) -> LazyIndices:
        """Those of the batch that the loader has just given, or has failed to load."""
        drawn, iterator = self._drawn, self._iterator
        if iterator is None:  # It is a subclass's own, and is taken to keep the order.
            found = drawn.popleft() if drawn else None
        elif iterator._num_workers:
            self._tasks.update(enumerate(drawn, iterator._send_idx - len(drawn)))
            done = [self._tasks.pop(task) for task in list(self._tasks) if task not in iterator._task_info]
            found = done[-1] if done else None
            drawn.clear()
        else:
            found = drawn.pop() if drawn else None
            drawn.clear()
        return None if found is None else partial(self._listed, found)

    def _note(self, indices: Any) -> Any:
        if type(indices) is list:
            self._drawn.append(indices[:])  # A sampler may fill the same list again.
            return indices
        if isinstance(indices, Iterator):
            indices = list(indices)
        self._drawn.append(indices)
        return indices

    def _listed(self, drawn: Any) -> list[Any]:
        indices = _plain(drawn[1] if self._seeded else drawn)
        if type(indices) is list and set(map(type, indices)) == {int}:
            return indices[:]
        return list(map(_plain, indices)) if self._batched or isinstance(indices, list | range) else [indices]


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


class _Sampler:
    def __init__(self, sampler: Any, recorder: IndexRecorder) -> None:
        self._sampler, self._recorder = sampler, recorder
        if is_stateful(sampler):  # torchdata looks for these without `__getattr__`.
            self.state_dict, self.load_state_dict = sampler.state_dict, sampler.load_state_dict

    def __iter__(self) -> Iterator[Any]:
        return self._recorder.record(iter(self._sampler))

    def __len__(self) -> int:
        return len(self._sampler)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._sampler, name)


class _StatefulIterator(Iterator[Any]):
    def __init__(self, noted: Iterator[Any], own: Any) -> None:
        self._noted, self.state_dict, self.load_state_dict = noted, own.state_dict, own.load_state_dict

    def __next__(self) -> Any:
        return next(self._noted)
