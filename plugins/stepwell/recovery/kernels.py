"""Layers whose kernels keep a state that no checkpoint can hold."""

from __future__ import annotations

from torch import nn
from torch.backends import cudnn


def unsaved_kernel_states(module: nn.Module) -> list[str]:
    """A reason for an inexact resume if cuDNN runs an RNN with dropout.

    cuDNN has a generator of its own for that, which torch can seed but not read. A single layer counts too: it drops
    nothing, but the seed is still drawn from the device's generator after each restart.
    """
    for name, layer in module.named_modules():
        drops = isinstance(layer, nn.RNNBase) and layer.dropout > 0 and layer.training
        if drops and any(each.is_cuda for each in layer.parameters()) and cudnn.enabled and cudnn.is_available():
            return [
                f"cuDNN keeps the random numbers for the dropout of the {type(layer).__name__} {name!r} where they "
                "can't be saved (put nn.Dropout between RNNs of one layer, or set torch.backends.cudnn.enabled = False)"
            ]
    return []
