"""What differs between two checkpoints, part by part."""

from __future__ import annotations

import math
from argparse import Namespace
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stepwell.checkpoints.comparison import ABSENT, dense, differing, unequal
from stepwell.checkpoints.names import uncompiled
from stepwell.cli.checkpoint.summary import brief

#: What training goes on from. Times, paths and the counts of repeated attempts differ between equal runs.
_PARTS = {
    "counters": ("epoch", "global_step"),
    "hyperparameters": ("hyper_parameters", "datamodule_hyper_parameters"),
    "weights": ("state_dict",),
    "optimizers": ("optimizer_states",),
    "schedulers": ("lr_schedulers",),
}
_MOST_LISTED = 10


class _Difference(NamedTuple):
    size: float
    text: str


def lines(first: dict[str, Any], second: dict[str, Any], only_weights: bool, list_all: bool) -> Iterator[str]:
    for part in ("weights",) if only_weights else _PARTS:
        found = sorted(_compare(_part(first, part), _part(second, part)), key=lambda each: -each.size)
        if found:
            yield f"{part}: {len(found)} {'differs' if len(found) == 1 else 'differ'}"
            listed = found if list_all else found[:_MOST_LISTED]
            yield from (f"  {each.text}" for each in listed)
            if len(found) > len(listed):
                yield f"  and {len(found) - len(listed)} more, which --all lists"


def _part(checkpoint: dict[str, Any], part: str) -> Any:
    if part == "weights":
        return {uncompiled(str(key)): value for key, value in checkpoint["state_dict"].items()}
    return {key: checkpoint[key] for key in _PARTS[part] if key in checkpoint}


def _compare(one: Any, other: Any) -> Iterator[_Difference]:
    for keys, first, second in differing(one, other, _opened):
        name = ".".join(map(str, keys))
        tensors = isinstance(first, Tensor) + isinstance(second, Tensor)
        if first is ABSENT or second is ABSENT:
            yield _Difference(math.inf, f"{name}: only in {'B' if first is ABSENT else 'A'}")
        elif tensors == 2:
            yield from _compare_tensors(first, second, name)
        elif repr(first) != repr(second) and (tensors or first != second):
            yield _Difference(math.inf, f"{name}: {brief(first)} in A, {brief(second)} in B")


def _opened(value: Any) -> Any:
    if isinstance(value, Namespace):
        return vars(value)
    if isinstance(value, torch.Generator):
        return value.get_state()
    if not isinstance(value, Tensor) and hasattr(value, "tolist"):  # NumPy's
        value = value.tolist()
    return dict(enumerate(value)) if isinstance(value, list | tuple) and value else value


def _compare_tensors(first: Tensor, second: Tensor, name: str) -> Iterator[_Difference]:
    if first.shape != second.shape:
        yield _Difference(math.inf, f"{name}: the shape {tuple(first.shape)} in A, {tuple(second.shape)} in B")
        return
    types = "" if first.dtype == second.dtype else f"{first.dtype} in A, {second.dtype} in B"
    first, second = dense(first), dense(second)
    wide = torch.complex128 if first.is_complex() or second.is_complex() else torch.float64
    if types:
        first, second = first.to(wide), second.to(wide)
    differs = unequal(first, second)
    if not (count := int(differs.sum())):
        if types:
            yield _Difference(0.0, f"{name}: {types}, with equal values")
        return
    size = float((first.to(wide) - second.to(wide))[differs].abs().max())
    text = f"{name}: by up to {size:.3g}, in {count:,} of {differs.numel():,} values{types and f' ({types})'}"
    yield _Difference(math.inf if math.isnan(size) else size, text)
