"""Whether a state is one that training could go on from: no nan or inf in its weights, statistics or optimizers."""

from __future__ import annotations

import os
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from stepwell import storage
from stepwell.checkpoints.format import files, mapping, sharded
from stepwell.checkpoints.names import uncompiled
from stepwell_runtime.api import Event, Runtime

_Named = Iterable[tuple[str, Any]]
_SMALL = 4096


def non_finite_weights(module: nn.Module, weights: Mapping[str, Any]) -> str | None:
    """The name of a parameter that holds nan or inf. Buffers don't count: masks and running extremes hold inf."""
    parameters = {uncompiled(name) for name, _ in module.named_parameters()}
    return _first_non_finite((name, each) for name, each in weights.items() if uncompiled(name) in parameters)


def non_finite_statistics(weights: Mapping[str, Any]) -> str | None:
    """The name of a norm layer's running statistic that holds nan or inf.

    One bad batch spoils it for good, even if its update is skipped, and only evaluation shows that.
    """
    return _first_non_finite(_statistics(weights.items()))


def non_finite_in(module: nn.Module, checkpoint: Mapping[str, Any]) -> str | None:
    """Names a weight, a statistic or a part of an optimizer's state that holds nan or inf in `checkpoint`."""
    states = [each.get("state") for each in checkpoint.get("optimizer_states", ()) if isinstance(each, Mapping)]
    weights = checkpoint["state_dict"]
    return non_finite_weights(module, weights) or _first_non_finite([*_statistics(weights.items()), *_named(states)])


def non_finite_now(module: nn.Module, optimizers: Iterable[Any]) -> str | None:
    """The same for the live objects. Of a sharded model it sees this rank's slice."""
    states = [getattr(each, "state", None) for each in optimizers]
    return _first_non_finite([*module.named_parameters(), *_statistics(module.named_buffers()), *_named(states)])


def telltale(parameters: Iterable[Tensor]) -> Tensor | None:
    """The first small parameter. A backward pass ends near it, so it gets nearly any nan, and it's cheap to look at."""
    found = (each for each in parameters if not nn.parameter.is_lazy(each))
    return min(found, key=lambda each: max(each.numel(), _SMALL), default=None)


def declare_due(runtime: Runtime) -> None:
    """Adds the signal that `ModelCheckpoint` sends on all ranks before it judges and saves a state."""
    runtime.bus.declare("checkpoint_due", Event)


def sparing_sound_file(module: nn.Module, checkpoint: Mapping[str, Any], path: str) -> str:
    """Where to write `checkpoint`: at `path`, unless it would replace a sound file with nan or inf."""
    if not storage.exists(path):
        return path
    # The ranks of a sharded model have compared their slices already.
    in_shards = sharded.is_sharded(path)
    problem = checkpoint[files.HEADER].get("torn") if in_shards else None
    if name := non_finite_in(module, checkpoint):
        problem = f"{name} holds nan or inf"
    if not problem:
        return path
    try:
        earlier = files.peek(path) if in_shards else files.read(path)[0]
    except (FileNotFoundError, files.CheckpointError):
        return path
    if earlier.get(files.HEADER, {}).get("torn") or non_finite_in(module, earlier):
        return path
    stem, extension = os.path.splitext(path)
    aside = f"{stem}.unsound{extension}"
    warnings.warn(f"The checkpoint is saved as {aside}, since {problem}. {path} is sound, and stays.", stacklevel=1)
    return aside


def _statistics(named: _Named) -> _Named:
    return [(name, each) for name, each in named if name.rpartition(".")[2] in ("running_mean", "running_var")]


def _named(states: list[Any]) -> Iterator[tuple[str, Any]]:
    for index, state in enumerate(states):
        for entry in state.values() if isinstance(state, Mapping) else ():
            for key, value in entry.items() if isinstance(entry, Mapping) else [("state", entry)]:
                for leaf in [value] if isinstance(value, Tensor) else tree_leaves(value):
                    yield f"{key} in optimizer {index}", leaf


@torch.no_grad()
def _first_non_finite(named: _Named) -> str | None:
    tensors = [(name, values) for name, each in named if (values := values_of(each)) is not None]
    # A sum needs no memory, and is finite only if its terms are. Stacked, the sums cost one wait for each device.
    sums: dict[Any, list[Tensor]] = defaultdict(list)
    for _, values in tensors:
        sums[values.device, values.dtype].extend(each.sum() for each in mapping.pieces(values))
    if all(torch.stack(each).isfinite().all() for each in sums.values()):
        return None
    return next((name for name, values in tensors if not values.isfinite().all()), None)


def values_of(tensor: Any) -> Tensor | None:
    """This rank's values as a dense tensor, or `None` if they can't be nan."""
    if not isinstance(tensor, Tensor) or nn.parameter.is_lazy(tensor) or tensor.is_meta:
        return None
    if not (tensor.is_floating_point() or tensor.is_complex()):
        return None
    values: Tensor = tensor.to_local() if sharded.is_distributed(tensor) else tensor  # type: ignore[attr-defined]
    if values.layout is not torch.strided:
        values = values._values() if values.is_sparse else values.values()
    return values.float() if values.element_size() == 1 else values  # torch can't sum 8-bit floats.
