"""Showing sparse and complex gradients to those functions of torch that take only dense and real ones."""

from __future__ import annotations

import torch
from torch import Tensor


def stored_values(tensor: Tensor) -> Tensor:
    """`tensor`, or if it's sparse, the elements that it holds. Of a `DTensor`, those on this rank."""
    if hasattr(tensor, "to_local"):
        tensor = tensor.to_local()
    if tensor.layout is torch.strided:
        return tensor
    return (tensor.coalesce() if tensor.is_sparse else tensor).values()


def with_dense_gradient(parameter: Tensor) -> Tensor:
    """`parameter`, or if its gradient is sparse, a stand-in whose gradient is a view of the stored elements."""
    gradient = parameter.grad
    if gradient is None:
        return parameter
    if gradient.layout is torch.strided:
        if gradient.is_conj():  # torch can't change a lazy conjugate in place.
            parameter.grad = gradient.resolve_conj()
        return parameter
    if gradient.is_sparse:
        # A row that was looked up twice is stored twice, and its gradient is the sum.
        parameter.grad = gradient = gradient.coalesce()
    return _stand_in(gradient.detach().values())


def with_real_gradient(parameter: Tensor) -> Tensor:
    """`parameter`, or if its gradient is complex, a stand-in whose gradient is a view of the two parts."""
    if parameter.grad is None or not parameter.grad.is_complex():
        return parameter
    gradient = with_dense_gradient(parameter).grad
    assert gradient is not None
    return _stand_in(torch.view_as_real(gradient.detach()))


def _stand_in(gradient: Tensor) -> Tensor:
    holder = gradient.detach()
    holder.grad = gradient
    return holder
