"""Turning what is logged into a scalar."""

from __future__ import annotations

import numbers
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from stepwell.checkpoints.format.sharded import is_distributed

#: A float, or a tensor without dimensions that is still on its device, since reading it would wait for the device.
Scalar = Any


def scalar(key: str, value: Any) -> Scalar:
    """`value` without its graph, and safe from later changes in place."""
    if isinstance(value, Tensor):
        if type(value) is not Tensor and is_distributed(value) and value.numel() == 1:
            # Reading it is a collective, and later only the rank with the loggers would.
            value = value.detach().full_tensor()  # type: ignore[attr-defined]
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
        found = "a dict"
        fix = "Use self.log_dict for several values."
    else:
        found = f"{value!r:.80}"
        fix = "Log a number, a tensor of one element or a torchmetrics Metric."
    raise ValueError(f"self.log({key!r}) needs one real number, and got {found}. {fix}")


def extreme(reduction: str, old: Scalar, new: Scalar) -> Scalar:
    """The "max" or "min" of two scalars. As in torch, it's NaN if either is."""
    if isinstance(old, Tensor):
        old, new = new, old
    if isinstance(new, Tensor):
        return new.clamp(min=old) if reduction == "max" else new.clamp(max=old)
    return new if new != new or (new > old if reduction == "max" else new < old) else old
