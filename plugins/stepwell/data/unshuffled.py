"""`overfit_batches`: the same few batches in every epoch."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Sequence
from typing import Any

from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, SequentialSampler, SubsetRandomSampler

from stepwell.orders import Slot
from stepwell_runtime.api import LoaderEvent, Runtime, with_sampler


class Unshuffled:
    """Replaces each shuffling training or validation loader by a copy that keeps one order."""

    def attach(self, runtime: Runtime) -> None:
        runtime.on("prepare_loader.ready", self._unshuffle, order=Slot.CONVERT, durable=True)

    def _unshuffle(self, event: LoaderEvent) -> None:
        loader = event.loader
        if event.stage not in ("train", "validation") or isinstance(loader, Sequence):
            return
        if isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset):
            holder: Any = loader if loader.batch_sampler is None else loader.batch_sampler
            if hasattr(holder, "sampler"):
                if not isinstance(holder.sampler, SequentialSampler | Sequence):
                    event.loader = with_sampler(loader, _in_order(holder.sampler, loader.dataset))
                return
        warnings.warn(
            f"overfit_batches can't fix the order of this {event.stage} {type(loader).__name__}. If it shuffles, each "
            "epoch gets other batches: turn that off yourself, or give a list of batches.",
            stacklevel=1,
        )


def _in_order(sampler: Any, dataset: Any) -> Any:
    if isinstance(sampler, SubsetRandomSampler):
        return [int(index) for index in sampler.indices]
    if isinstance(sampler, DistributedSampler):
        sampler = copy.copy(sampler)
        sampler.shuffle = False
        return sampler
    return SequentialSampler(dataset)
