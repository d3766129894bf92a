"""What has to be known about a `DataLoader`'s insides: its workers, its generators and its indices."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Iterator
from itertools import chain, islice
from traceback import walk_tb
from types import SimpleNamespace
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset
from torch.utils.data.dataloader import _SingleProcessDataLoaderIter

from stepwell_runtime.data.own_generators import own_generators
from stepwell_runtime.errors import MisconfigurationException
from stepwell_runtime.resume.asynchronous import asynchronous_origin
from stepwell_runtime.resume.generators import Generators, same_state

_PROBED_SAMPLES = 8


def samplers_of(loader: Any) -> list[Any]:
    batch_sampler = getattr(loader, "batch_sampler", None)
    found = [getattr(loader, "sampler", None), batch_sampler, getattr(batch_sampler, "sampler", None)]
    return list({id(each): each for each in found if each is not None}.values())


def generators_of(loader: Any) -> list[torch.Generator]:
    owners = [loader, *samplers_of(loader), getattr(loader, "dataset", None)]
    found = [getattr(owner, "generator", None) for owner in owners]
    return list({id(each): each for each in found if isinstance(each, torch.Generator)}.values())


def is_torchs(value: Any) -> bool:
    """Whether a loader or a sampler is iterated and counted by the code of torch or torchdata."""
    methods = (getattr(type(value), name, None) for name in ("__iter__", "__len__"))
    return all(str(getattr(each, "__module__", "")).startswith(("torch.", "torchdata.")) for each in methods)


def unwrapped(loader: Any) -> Any:
    """The `DataLoader` inside one of Stepwell's own loaders, or else `loader`."""
    return loader.loader if hasattr(loader, "shut_down_workers") and hasattr(loader, "loader") else loader


def is_live(loader: Any) -> bool:
    """Whether `loader` or its dataset has `read_ahead = False`, as data does that is made from the model."""
    inner = unwrapped(loader)
    live = any(getattr(each, "read_ahead", True) is False for each in (loader, inner, getattr(inner, "dataset", None)))
    if live and isinstance(inner, DataLoader) and inner.num_workers:
        raise MisconfigurationException(
            f"The data has read_ahead=False, but its DataLoader has num_workers={inner.num_workers}. Workers read "
            "ahead, and from copies of the model. Give num_workers=0."
        )
    return live


def stream_with_epochs(loader: Any) -> Any:
    """The `IterableDataset` that `loader` is or reads, if that has `set_epoch`."""
    stream = loader if isinstance(loader, IterableDataset) else getattr(loader, "dataset", None)
    return stream if isinstance(stream, IterableDataset) and callable(getattr(stream, "set_epoch", None)) else None


def is_shared(stream: Any) -> bool:
    """Whether `stream` keeps something in shared memory, as those do that tell their workers the epoch."""
    return any(
        each.is_shared() if isinstance(each, torch.Tensor) else type(each).__module__.startswith("multiprocessing.")
        for each in vars(stream).values()
    )


def forget_loaded_state(loader: Any) -> None:
    """A Hugging Face stream would begin every later pass of the same epoch from the state that it was once given."""
    if (
        isinstance(loader, DataLoader)
        and hasattr(loader, "state_dict")
        and hasattr(loader.dataset, "_starting_state_dict")
    ):
        loader.dataset._starting_state_dict = None


def hush_length_warning(iterator: Any) -> None:
    """torch would warn of each batch that a stream gives past its length."""
    if hasattr(iterator, "_IterableDataset_len_called"):
        iterator._IterableDataset_len_called = None


def with_sampler(loader: DataLoader[Any], sampler: Any) -> DataLoader[Any]:
    """A copy of `loader` that takes its samples, or if it has a batch sampler that one's, from `sampler`."""
    # Copied, not built again, since a subclass's constructor may take anything. Its attributes refuse assignment.
    result, batches = copy.copy(loader), copy.copy(loader.batch_sampler)
    if batches is not None and hasattr(batches, "sampler"):
        batches.sampler = sampler
    vars(result).update(sampler=sampler, batch_sampler=batches, _iterator=None)
    return result


def has_workers(loader: Any) -> bool:
    return isinstance(loader, DataLoader) and loader.num_workers > 0


def is_persistent(loader: Any) -> bool:
    return has_workers(loader) and bool(loader.persistent_workers)


def end_iterator(loader: Any, iterator: Any) -> None:
    """Ends a pass that may be unfinished. Left to the garbage collector, its workers could live on in a traceback."""
    if not is_persistent(loader) and hasattr(iterator, "_shutdown_workers"):
        iterator._shutdown_workers()


def shut_down(loader: Any) -> None:
    """Ends persistent workers. The loader starts new ones if it's iterated again."""
    if hasattr(loader, "shut_down_workers"):  # for a loader that wraps a DataLoader
        loader.shut_down_workers()
    if has_workers(loader) and loader._iterator is not None:
        if hasattr(loader._iterator, "_shutdown_workers"):
            loader._iterator._shutdown_workers()
        loader._iterator = None


def is_about_the_batch(error: Exception) -> bool:
    """False for a signal handler's error, and for a worker's death or timeout, which leave the batch still to come."""
    waiting = any(
        frame.f_code.co_name == "_get_data" and frame.f_globals["__name__"].startswith(("torch.", "torchdata."))
        for frame, _ in walk_tb(error.__traceback__)
    )
    return not waiting and asynchronous_origin(error) is None


def dies_of_errors(iterator: Any) -> bool:
    """Whether the batches come from a generator, which Python ends once it has raised."""
    if getattr(iterator, "_num_workers", 0):
        return isinstance(stream := iterator._dataset, IterableDataset) and inspect.isgeneratorfunction(stream.__iter__)
    return inspect.isgenerator(getattr(getattr(iterator, "_dataset_fetcher", None), "dataset_iter", iterator))


def indices_of(iterator: Any) -> Iterator[Any] | None:
    """The indices that `iterator` will load, if passing over them is as good as loading them."""
    if type(iterator) is _SingleProcessDataLoaderIter and not isinstance(iterator._dataset, IterableDataset):
        indices: Iterator[Any] = iterator._sampler_iter
        return indices
    return None


def peek_indices(iterator: Any) -> list[Any] | None:
    """The indices of the next batch, if `indices_of` knows them. They are still to come."""
    indices = indices_of(iterator)
    if indices is None:
        return None
    first = list(islice(indices, 1))
    iterator._sampler_iter = chain(first, indices)
    return first


class _Probe(IterableDataset[bool]):
    def __init__(self, loader: DataLoader[Any], own: bool) -> None:
        self.own = own
        self.dataset: Any = loader.dataset
        self.collate = loader.collate_fn if loader.batch_sampler is not None else None
        self.indices = None if isinstance(self.dataset, IterableDataset) else _some_indices(loader)

    def __iter__(self) -> Iterator[bool]:
        generators = Generators()
        owned = own_generators(SimpleNamespace(dataset=self.dataset, collate=self.collate))
        for path, generator in owned.items():
            generators.add(path, generator)
        before = generators.read()
        if self.indices is None:
            samples = list(islice(self.dataset, _PROBED_SAMPLES))
        else:
            samples = [self.dataset[index] for index in self.indices]
        if self.collate is not None and samples:
            self.collate(samples[:1])
        after = generators.read()
        yield not all(same_state(before[name], after[name]) for name in (owned if self.own else before))


def _some_indices(loader: DataLoader[Any]) -> list[Any]:
    size = len(loader.dataset)  # type: ignore[arg-type]
    return list(range(0, size, max(1, size // _PROBED_SAMPLES)))


def draws_in_workers(loader: Any, own: bool = False) -> bool:
    """Whether loading draws random numbers in a worker, found by loading a few samples in one. True if unknown.

    With `own`, the global generators don't count.
    """
    if not has_workers(loader):
        return False
    try:
        probe = DataLoader(
            _Probe(loader, own),
            batch_size=None,
            num_workers=1,
            generator=torch.Generator(),
            multiprocessing_context=loader.multiprocessing_context,
        )
        return any(list(probe))
    except Exception:
        return True
