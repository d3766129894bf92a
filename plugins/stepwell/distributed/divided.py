"""Noticing data that would be divided among the ranks twice, by the user and by the trainer, or not at all."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

from torch.utils.data import IterableDataset, RandomSampler, SequentialSampler, WeightedRandomSampler

from stepwell.checkpoints.training_data import samples_of
from stepwell.recovery.settings import split_of
from stepwell.strategies import Strategy
from stepwell_runtime.api import digest, hidden_state, length_of, workers

_COMPARED = 64
#: Shares that were padded have a few samples in common.
_MOST_IN_COMMON = 0.25
_WAY_OUT = "If you have divided it yourself, give use_distributed_sampler=False."


def divides_itself(sampler: Any, dataset: Any, stage: str, strategy: Strategy) -> bool:
    """Whether the ranks' samplers give different samples from the same random numbers. All ranks must call it."""
    if type(sampler) in (SequentialSampler, RandomSampler, WeightedRandomSampler):
        return False
    indices = hidden_state.tried_indices(sampler, dataset)
    some = None if indices is None else [digest(each) for each in indices[:: max(1, len(indices) // _COMPARED)]]
    ranks = strategy.exchange(some, f"comparing the {stage} samplers")
    if indices is None or None in ranks or all(each == some for each in ranks):
        return False
    # Ranks that hold parts of one model may share their samples, so one rank with others is enough.
    own = set(map(digest, indices))
    apart = any(sum(index in own for index in each) <= _MOST_IN_COMMON * len(each) for each in ranks if each)
    if any(strategy.exchange(apart, f"comparing the {stage} samples")):
        return True
    warnings.warn(
        f"The {stage} loader's {type(sampler).__name__} has another order on each rank. Each rank takes its share of "
        f"its own order, so some samples come twice and others not at all. Seed it alike on all ranks. {_WAY_OUT}",
        stacklevel=1,
    )
    return False


def outline_of(sampler: Any, dataset: Any) -> dict[str, Any]:
    """What must be the same on all ranks for their shares to add up, by the words for it."""
    return {
        "the dataset's length": length_of(dataset),
        "the indices of a Subset": split_of(dataset),
        "the seed of the sampler's generator": [each.initial_seed() for each in workers.generators_of(sampler)],
        "the samples that the dataset holds": _held_by(dataset),
    }


def _held_by(dataset: Any) -> Any:
    if isinstance(dataset, list | tuple | range):
        return [digest(each) for each in dataset[:: max(1, len(dataset) // _COMPARED)]]
    return samples_of([dataset])


def compare_loaders(outlines: dict[str, dict[str, Any]], strategy: Strategy) -> None:
    """Warns of those that differ among the ranks. `outlines` has one for each loader that has been divided."""
    ranks = strategy.exchange(outlines, "comparing the loaders")
    for name, own in outlines.items():
        if different := [what for what in own if any(each.get(name, own)[what] != own[what] for each in ranks)]:
            warnings.warn(
                f"The {name} differs among the ranks in {' and '.join(different)}. Each rank takes only its share of "
                f"its own, so samples are left out. Build it alike on all ranks. {_WAY_OUT}",
                stacklevel=1,
            )


def is_unsplit_stream(loader: Any) -> bool:
    """Whether it reads a Hugging Face stream that `split_dataset_by_node` hasn't divided. Something else may have."""
    dataset = getattr(workers.unwrapped(loader), "dataset", None)
    return isinstance(dataset, IterableDataset) and getattr(dataset, "_distributed", True) is None


def compare_first_batches(digests: Sequence[int | None]) -> None:
    """Warns if all ranks have the same. `digests` has `None` for a rank that has no unsplit stream."""
    if len(digests) > 1 and len(set(digests)) == 1 and None not in digests:
        warnings.warn(
            "The training stream gives every rank the same batch, so the ranks repeat each other's work. Divide it "
            "with datasets.distributed.split_dataset_by_node(stream, trainer.global_rank, trainer.world_size). If "
            "they are meant to share it, give use_distributed_sampler=False.",
            stacklevel=1,
        )
