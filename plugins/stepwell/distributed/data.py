"""Giving each rank its share of a loader, and ending an epoch on all ranks together."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset, Sampler, SequentialSampler

from stepwell.data import SeededLoader
from stepwell.data.seeded import mix
from stepwell.distributed.divided import (
    compare_first_batches,
    compare_loaders,
    divides_itself,
    is_unsplit_stream,
    outline_of,
)
from stepwell.strategies import Strategy
from stepwell_runtime.api import (
    Event,
    FetchEvent,
    LoaderEvent,
    Order,
    Runtime,
    digest,
    fixed_name,
    lengths,
    sampling,
    workers,
)


class Share(Sampler[Any]):
    """Every `world_size`th item of any sampler, which all ranks run through with the same random numbers.

    `count` says how many of so many items are used. If that is more than there are, the first ones come again.
    """

    def __init__(
        self, whole: Any, count: Callable[[int], int], rank: int, world_size: int, seed: Callable[[], int]
    ) -> None:
        self.whole, self.epoch = whole, 0
        self._count, self.share, self._seed = count, (rank, world_size), seed
        self.length_is_sure = workers.is_torchs(whole) or lengths.is_length_sure(whole)
        self._inner = [whole, *workers.samplers_of(whole)]
        self._own_seeds = [each.initial_seed() for each in workers.generators_of(whole)]

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch
        for each in self._inner:
            if callable(getattr(each, "set_epoch", None)):
                each.set_epoch(epoch)

    @property
    def order_seed(self) -> int:
        return mix(self._seed(), self.epoch, *self._own_seeds)

    def __len__(self) -> int:
        return len(self._indices(len(self.whole)))

    def _indices(self, size: int) -> range:
        return range(self.share[0], self._count(size), self.share[1])

    def __iter__(self) -> Iterator[Any]:
        if type(self.whole) is SequentialSampler:
            size = len(self.whole)
            return (place % size for place in self._indices(size))
        items = sampling.listed_with(self.order_seed, self.whole)
        return iter([items[place % len(items)] for place in self._indices(len(items))])


def shard(loader: Any, rank: int, world_size: int, training: bool, seed: Callable[[], int]) -> Any:
    """This rank's share of a loader with indices. In training, shares are padded to one length."""
    if (whole := _to_divide(loader)) is None:
        return loader
    if isinstance(loader, SeededLoader):
        return loader.shard(rank, world_size, pad=training)
    batches: Any = loader.batch_sampler
    by_sample = batches is not None and whole is not batches
    # In evaluation, the samples that one process would drop are left out, and no others.
    multiple = world_size if training else batches.batch_size if by_sample and batches.drop_last else 1
    count = partial(_rounded, multiple, training)
    share = Share(whole, count, rank, world_size, seed)
    own: Any = workers.with_sampler(loader, share)
    if by_sample:
        own.batch_sampler.drop_last = batches.drop_last and training
    elif batches is not None:
        vars(own).update(sampler=loader.sampler, batch_sampler=share)
    if rank:
        own.worker_init_fn = partial(_begin_worker, loader.worker_init_fn, rank)
    return own


def _to_divide(loader: Any) -> Any:
    """The sampler of the samples, or else of the batches. `None` if there is none, or it is known to be a share."""
    loader = workers.unwrapped(loader)
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset) or _is_sharded(loader):
        return None
    batches: Any = loader.batch_sampler
    by_sample = loader.batch_size is not None or type(batches) is BatchSampler
    return batches.sampler if by_sample else loader.sampler if batches is None else batches


def _rounded(multiple: int, up: bool, count: int) -> int:
    return count + -count % multiple if up else count - count % multiple


def _begin_worker(users: Callable[[int], None] | None, rank: int, worker: int) -> None:
    """Ranks that were seeded alike would otherwise augment their samples with the same random numbers."""
    sampling.seed_all(mix(torch.initial_seed(), rank))
    if users is not None:
        users(worker)


def _is_sharded(loader: Any) -> bool:
    samplers = workers.samplers_of(loader)
    return any(isinstance(each, DistributedSampler | Share) or hasattr(each, "num_replicas") for each in samplers)


class Sharding:
    """Lives for one run."""

    def __init__(self, runtime: Runtime, strategy: Strategy, seed: Callable[[], int]) -> None:
        self._runtime, self._strategy, self._seed = runtime, strategy, seed
        self._streams: Any = None
        self._outlines: dict[str, Any] = {}
        self._compares_next_batch = False
        self._on = on = partial(runtime.on, durable=True, this_run=True, order=Order.REPORT)
        if getattr(runtime, "use_distributed_sampler", True):
            on("prepare_loader.ready", self._shard)
            on("load_data.processed", self._compare_loaders)
        on("load_data.processed", self._even_out)
        on("train_epoch.ready", self._even_out)
        for signal in ("load_data.processed", "train_epoch.ready"):
            on(signal, self._take_part)

    def _shard(self, event: LoaderEvent) -> None:
        strategy, loader, stage = self._strategy, event.loader, event.stage
        self._compares_next_batch |= stage == "train" and is_unsplit_stream(loader)
        if (whole := _to_divide(loader)) is not None and not divides_itself(whole, loader.dataset, stage, strategy):
            self._outlines[f"{stage} loader {event.dataloader_idx}"] = outline_of(whole, loader.dataset)
            event.loader = shard(loader, strategy.global_rank, strategy.world_size, stage == "train", self._seed)

    def _compare_loaders(self, event: Event) -> None:
        compare_loaders(self._outlines, self._strategy)

    @fixed_name("Sharding._even_out")
    def _even_out(self, event: Event) -> None:
        runtime = self._runtime
        if runtime.state.fn != "fit":
            return
        feed = next(iter(runtime.data.feeds["train"]), None)
        if feed is not None:
            feed.agreed = None
            feed.measure()
        own = (0, 0, True) if feed is None else (feed.size, feed.limit, feed.length_is_sure)
        sizes, limits, sure = zip(*self._strategy.exchange(own, "counting the training batches"), strict=True)
        if feed is not None:
            feed.agreed = min(sizes), min(sizes if all(sure) else limits)
            feed.measure()
        if not all(sure) and self._streams is None:
            self._streams = self._on("fetch.processed", self._end_together)

    @fixed_name("Sharding._take_part")
    def _take_part(self, event: Event) -> None:
        """A rank with no batch to evaluate would skip the pass, and with it the hooks and meetings of the others."""
        feeds = {stage: each for stage, each in self._runtime.data.feeds.items() if stage != "train" and each}
        for each in feeds.values():
            for feed in each:
                feed.takes_part = False
                feed.measure()
        own = [stage for stage, each in feeds.items() if any(feed.size for feed in each)]
        ranks = self._strategy.exchange(own, "counting the evaluation batches")
        for stage in feeds.keys() & {stage for each in ranks for stage in each}:
            feeds[stage][0].takes_part = stage not in own
            feeds[stage][0].measure()

    @fixed_name("Sharding._end_together")
    def _end_together(self, event: FetchEvent) -> None:
        # A batch that is fetched again for the hooks that missed it may be so on this rank only.
        if event.stage == "train" and not self._runtime.bus.machines["train_batch"].work_was_done:
            no_batch = event.batch is None and not self._runtime.data.feeds["train"][0].passed_over_error
            first = digest(event.batch) if self._compares_next_batch and event.batch is not None else None
            self._compares_next_batch = False
            own = event.is_last_batch, event.is_last_batch and no_batch, first
            last, empty, firsts = zip(*self._strategy.exchange(own, "fetching from a stream"), strict=True)
            compare_first_batches(firsts)
            event.is_last_batch = any(last)
            if any(empty):
                event.batch = None
