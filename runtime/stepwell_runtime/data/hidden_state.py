"""Whether a loader's next order rests on something that no checkpoint holds.

Within a pass a replay shows that. Between passes there is nothing to replay, so copies of the sampler or the stream
are tried instead.
"""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset

from stepwell_runtime.data import workers
from stepwell_runtime.data.digests import digest, flattened
from stepwell_runtime.data.own_generators import is_foreign, own_generators
from stepwell_runtime.data.sampling import listed_with
from stepwell_runtime.data.structure import is_stateful, length_of
from stepwell_runtime.resume.generators import Generators

_TRIED_SAMPLES = 64


def attributes_of(loader: Any) -> list[int]:
    """A checksum of the attributes of each of the user's objects that decide the order."""
    return [
        digest({name: value for name, value in getattr(each, "__dict__", {}).items() if name.lstrip("_") != "epoch"})
        if hasattr(each, "set_epoch")
        else digest(getattr(each, "__dict__", {}))
        for each, _ in _deciders(loader)
    ]


def unrepeatable(loader: Any, saved: list[int] | None, generators: Generators) -> Any:
    """The sampler or stream that won't go on as it would have with the `saved` attributes, if there is one."""
    now = attributes_of(loader)
    saved = saved if saved is not None and len(saved) == len(now) else now
    for (each, is_sampler), before, after in zip(_deciders(loader), saved, now, strict=True):
        # Reading a stream may be slow, or use it up, so that takes a suspicion.
        if is_sampler or before != after:
            try:
                one, other = _copy_of(each), _copy_of(each)
                first, again, others = (_order_of(tried, is_sampler, generators) for tried in (one, one, other))
            except Exception:  # It can't be copied, or works only inside its loader.
                continue
            if first != others or (first != again and before != after):
                return each
    return None


def tried_indices(sampler: Any, dataset: Any) -> list[Any] | None:
    """Those that a copy of `sampler` gives in a first epoch, with a fixed seed. `None` if that can't be tried."""
    generators = Generators()
    for path, generator in own_generators(sampler).items():
        generators.add(path, generator)
    try:
        with generators.untouched():
            tried: Any = sampler if isinstance(sampler, Sequence) else _copy_of(sampler, dataset)
            for each in (tried, *workers.samplers_of(tried)):
                if callable(getattr(each, "set_epoch", None)):
                    each.set_epoch(0)
            return list(flattened(listed_with(0, tried)))
    except Exception:  # It can't be copied, or works only inside its loader.
        return None


def _deciders(loader: Any) -> list[tuple[Any, bool]]:
    """Each with whether it is a sampler. What the loader's own state covers is left out."""
    inner, stateful = workers.unwrapped(loader), is_stateful(loader)
    if not isinstance(inner, DataLoader):
        return [] if stateful or isinstance(loader, Iterator | Sequence) else [(loader, False)]
    if isinstance(inner.dataset, IterableDataset):
        found = [(inner.dataset, False)]
    else:
        samplers = (getattr(each, "whole", each) for each in workers.samplers_of(inner))  # `whole`: of a rank's share
        found = [(each, True) for each in samplers if not (workers.is_torchs(each) or isinstance(each, Sequence))]
    saves_parts = stateful and inner is loader
    return [(each, is_sampler) for each, is_sampler in found if not (saves_parts and is_stateful(each))]


def _copy_of(decider: Any, *data: Any) -> Any:
    """A copy that shares the data, and the generators, which the caller puts back."""
    shared = [*data, *(each.generator for each in own_generators(decider).values())]
    for value in vars(decider).values():
        indexed = isinstance(value, Dataset) and not isinstance(value, IterableDataset)
        if indexed or isinstance(value, nn.Module) or is_foreign(value):
            shared.append(value)
    return copy.deepcopy(decider, {id(each): each for each in shared})


def _order_of(decider: Any, is_sampler: bool, generators: Generators) -> list[int]:
    with generators.untouched():
        if callable(getattr(decider, "set_epoch", None)):
            decider.set_epoch(0)
        items = iter(decider)
        order = [digest(each) for each in islice(items, _TRIED_SAMPLES)]
        if is_sampler:
            for _ in islice(items, length_of(decider) or 0):  # A sampler may count its passes at their end.
                pass
        return order
