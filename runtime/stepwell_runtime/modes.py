"""Putting each layer back into the mode that it was in, where `train()` would put all into the same."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn


@contextmanager
def modes_kept(*roots: nn.Module) -> Iterator[None]:
    modes = [(each, each.training) for root in dict.fromkeys(roots) for each in root.modules()]
    try:
        yield
    finally:
        for each, training in modes:
            each.training = training
