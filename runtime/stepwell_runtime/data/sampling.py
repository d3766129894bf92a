"""How a loader with indices makes its batches: from one order of all samples, cut by batch size and by rank."""

from __future__ import annotations

import copy
import random
import sys
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset, SequentialSampler

from stepwell_runtime.data import lengths, workers
from stepwell_runtime.data.structure import length_of
from stepwell_runtime.resume.generators import Generators


def seed_all(seed: int) -> None:
    """Seeds the generators that loading draws from."""
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    if "numpy" in sys.modules:
        sys.modules["numpy"].random.seed(seed % 2**32)


def listed_with(seed: int, sampler: Any) -> list[Any]:
    """What `sampler` gives if torch's generators in it, and the global ones, have `seed`. They stay as they were."""
    generators, own = Generators(), workers.generators_of(sampler)
    for number, generator in enumerate(own):
        generators.add(str(number), generator)
    with generators.untouched():
        seed_all(seed)
        for generator in own:
            generator.manual_seed(seed)
        return lengths.listed(sampler)


def sampling_of(loader: Any) -> Sampling | None:
    inner = workers.unwrapped(loader)
    indexed = isinstance(inner, DataLoader) and not isinstance(inner.dataset, IterableDataset)
    in_order = not workers.has_workers(inner) or getattr(inner, "in_order", True)
    return Sampling(loader) if indexed and in_order else None


class Sampling:
    """Takes a loader's samplers apart.

    A sampler that gives one rank's part of a `whole` one has `share`, which begins with the rank and the number of
    ranks, and `order_seed`. A loader around a `DataLoader` has `share`, `order()` and `around(loader, *numbers)`.
    """

    def __init__(self, loader: Any) -> None:
        self._loader, self._inner = loader, workers.unwrapped(loader)
        self.samples = length_of(self._inner.dataset)
        share: tuple[int, int] = (0, 1) if loader is self._inner else loader.share[:2]
        self.rank, self.ranks = share
        #: `None` if the items of the order go to the loader as they are, as the batches of a user's own sampler do.
        self.batch_size: int | None = None
        self.drop_last = False
        #: Whether a rank has every nth sample, and not every nth batch.
        self.by_sample = False
        self._share: Any = None
        self._batches: Any = None
        batches: Any = self._inner.batch_sampler
        whole = self._without_share(self._inner.sampler if batches is None else batches)
        if isinstance(whole, BatchSampler) and workers.is_torchs(whole):
            self.batch_size, self.drop_last, self.by_sample = whole.batch_size, whole.drop_last, self.ranks == 1
            self._batches, whole = whole, self._without_share(whole.sampler)
        self._is_distributed = isinstance(whole, DistributedSampler) and workers.is_torchs(whole)
        if self._is_distributed:
            self.rank, self.ranks = whole.rank, whole.num_replicas
        self._whole: Any = whole

    def recipe(self) -> dict[str, Any]:
        """Plain data from which this epoch's order can be drawn again, with any batch size and on any rank."""
        whole = self._whole
        if type(whole) is SequentialSampler or (self._is_distributed and not whole.shuffle):
            return {"kind": "in order", "count": len(whole.dataset if self._is_distributed else whole)}
        if self._is_distributed:
            return {"kind": "distributed", "count": len(whole.dataset), "seed": whole.seed}
        if self._loader is not self._inner:
            return {"kind": "loader"}
        if self._share is not None:
            return {"kind": "shared", "seed": self._share.order_seed, "by_batch": self._share.whole is self._batches}
        return {"kind": "sampler", "workers": self._inner.num_workers, "persistent": self._inner.persistent_workers}

    def order(self, recipe: dict[str, Any], epoch: int) -> Any:
        """The order of all ranks together, or `None`. Call it with the generators that the pass was opened with."""
        kind = recipe["kind"]
        if kind == "in order":
            return range(recipe["count"])
        if kind == "distributed":
            return list(DistributedSampler(range(recipe["count"]), 1, 0, seed=recipe["seed"] + epoch))  # type: ignore[arg-type]
        if kind == "loader":
            return None if self._loader is self._inner else self._loader.order(by_sample=self._batches is not None)
        if length_of(self._whole) is None:
            return None
        if kind == "shared" and not recipe["by_batch"]:
            return listed_with(recipe["seed"], self._whole)
        # Batch samplers differ in when they ask theirs, and so in which random numbers that gets.
        sampler = self._whole if self._batches is None else copy.copy(self._batches)
        if self._batches is not None:
            sampler.sampler, sampler.drop_last = self._whole, False
        items = listed_with(recipe["seed"], sampler) if kind == "shared" else self._as_loaded(sampler, recipe)
        return items if self._batches is None else [index for batch in items for index in batch]

    def with_rest(self, rest: Any, start: int) -> Any:
        """A copy of the loader that takes its batches from `rest`, for one pass."""
        result = copy.copy(self._inner)
        name = "sampler" if result.batch_sampler is None else "batch_sampler"
        vars(result).update({name: rest}, _iterator=None, persistent_workers=False)
        if hasattr(result, "next_iter_state"):  # torchdata's, for the other sampler
            vars(result).update(next_iter_state=None, _initial_iter_for_state_dict=False)
        return result if self._loader is self._inner else self._loader.around(result, start, self.rank)

    def _as_loaded(self, sampler: Any, recipe: dict[str, Any]) -> list[Any]:
        """A new iterator of a `DataLoader` asks the sampler, draws a seed, and if it has workers asks again."""
        items = iter(sampler)
        if not recipe.get("reused"):
            torch.empty((), dtype=torch.int64).random_(generator=self._inner.generator)
            items = iter(sampler) if recipe["workers"] else items
        return lengths.listed(sampler, items)

    def _without_share(self, sampler: Any) -> Any:
        if not (hasattr(sampler, "whole") and hasattr(sampler, "order_seed")):
            return sampler
        self._share, (self.rank, self.ranks) = sampler, sampler.share
        return sampler.whole
