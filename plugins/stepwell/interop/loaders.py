"""Lightning's `CombinedLoader`, as loaders of the kinds that the loops know."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from stepwell.interop.kinds import is_a
from stepwell_runtime.api import MisconfigurationException, workers

if TYPE_CHECKING:
    from stepwell.trainer import Trainer


class Uncombined:
    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer

    def __call__(self, stage: str, loaders: Any) -> Any:
        if not is_a(loaders, "CombinedLoader"):
            return loaders
        mode = loaders._mode
        if mode == "sequential":
            if stage == "train":
                raise MisconfigurationException(
                    "A CombinedLoader with mode='sequential' can't be trained on. Give another mode, or one loader "
                    "of a ConcatDataset."
                )
            return list(loaders.flattened)
        if mode == "max_size_cycle" and stage == "train":
            return loaders.iterables
        if self._trainer.world_size > 1 and self._trainer.use_distributed_sampler:
            raise MisconfigurationException(
                f"A CombinedLoader with mode={mode!r} can't be shared out among processes in the {stage} stage. "
                "Give each of its loaders a DistributedSampler, and the trainer use_distributed_sampler=False."
            )
        return _Batches(loaders)


class _Batches:
    """A `CombinedLoader` is its own iterator, has no length until it's read, and yields indices beside each batch."""

    def __init__(self, combined: Any) -> None:
        self._combined = combined

    def __iter__(self) -> Iterator[Any]:
        return (batch for batch, _, _ in self._combined)

    def __len__(self) -> int:
        return (min if self._combined._mode == "min_size" else max)(map(len, self._combined.flattened))

    def set_epoch(self, epoch: int) -> None:
        for loader in self._combined.flattened:
            for sampler in workers.samplers_of(loader):
                if callable(getattr(sampler, "set_epoch", None)):
                    sampler.set_epoch(epoch)
