"""Turning what is logged into a scalar, and reading a batch's size."""

from __future__ import annotations

import dataclasses
import numbers
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

#: A float, or a tensor without dimensions that is still on its device, since reading it would wait for the device.
Scalar = Any


def scalar(key: str, value: Any) -> Scalar:
    """`value` without its graph, and safe from later changes in place."""
    if isinstance(value, Tensor):
        if value.is_cpu and not value.ndim and type(number := value.item()) is float:
            return number
        if value.numel() == 1 and not value.is_complex():
            if value.is_cpu:
                return float(value.item())
            dtype = torch.float64 if value.dtype is torch.float64 else torch.float32
            return value.detach().reshape(()).to(dtype, copy=True)
        found = f"a {value.dtype} tensor of shape {tuple(value.shape)}"
        fix = "Reduce it first, as with .mean()."
    elif isinstance(value, numbers.Real):
        return float(value)
    elif getattr(value, "size", None) == 1 and getattr(getattr(value, "dtype", None), "kind", "?") in "biuf":
        return float(value.item())
    elif isinstance(value, Mapping):
        found, fix = "a dict", "Use self.log_dict for several values."
    else:
        found, fix = f"{value!r:.80}", "Log a number, a tensor of one element or a torchmetrics Metric."
    raise ValueError(f"self.log({key!r}) needs one real number, and got {found}. {fix}")


def batch_sizes(batch: Any) -> Iterator[int]:
    """The first dimension of each tensor or array in `batch`, and the length of each list of texts or numbers."""
    if (shape := getattr(batch, "shape", None)) is not None and isinstance(shape, tuple):
        if shape:
            yield shape[0]
    elif isinstance(batch, list | tuple):
        if batch and all(isinstance(each, str | numbers.Number) for each in batch):
            yield len(batch)
        else:
            for each in batch:
                yield from batch_sizes(each)
    elif isinstance(batch, Mapping):
        for each in batch.values():
            yield from batch_sizes(each)
    elif dataclasses.is_dataclass(batch):
        for field in dataclasses.fields(batch):
            yield from batch_sizes(getattr(batch, field.name))


def batch_size(batch: Any) -> int:
    first = batch[0] if type(batch) in (list, tuple) and batch else batch
    if type(first) is Tensor and (shape := first.shape):
        return shape[0]
    return next(batch_sizes(batch), 1)


def extreme(reduction: str, old: Scalar, new: Scalar) -> Scalar:
    """The "max" or "min" of two scalars. As in torch, it's NaN if either is."""
    if isinstance(old, Tensor):
        old, new = new, old
    if isinstance(new, Tensor):
        return new.clamp(min=old) if reduction == "max" else new.clamp(max=old)
    return new if new != new or (new > old if reduction == "max" else new < old) else old
