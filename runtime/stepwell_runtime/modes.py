"""Putting each layer back into the mode that it was in, where `train()` would put all into the same."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from torch import nn


@contextmanager
def modes_kept(*roots: nn.Module) -> Iterator[None]:
    modes = {each: each.training for root in dict.fromkeys(roots) for each in root.modules()}
    try:
        yield
    finally:
        set_modes(modes)


def set_modes(modes: Mapping[nn.Module, bool]) -> None:
    """Gives each layer its mode, through its own `train` if it has one. `modes` lists parents before their children."""
    for layer, mode in modes.items():
        if layer.training != mode:
            _switch(layer, modes, None)


def _switch(layer: nn.Module, modes: Mapping[nn.Module, bool], passed_down: bool | None) -> None:
    """`passed_down` is the mode that the parent's `train` would have called this layer's with."""
    mode = modes.get(layer, layer.training)
    switching = mode in (not layer.training, passed_down)
    # torch's own `train` is not called, since it would switch frozen children on for a moment, and one that merges
    # weights for evaluation would round them each time.
    own_train = getattr(layer.train, "__func__", None) is not nn.Module.train
    if switching and own_train:
        layer.train(mode)
    for child in layer.children():
        _switch(child, modes, mode if switching and not own_train else None)
    if layer.training != mode:
        layer.training = mode
