"""Names within a module that are the same whether or not `torch.compile` has wrapped parts of it."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn

_WRAPPED = "_orig_mod"


def uncompiled(name: str) -> str:
    return ".".join(part for part in name.split(".") if part != _WRAPPED) if _WRAPPED in name else name


def named_for(module: nn.Module, weights: Any) -> Any:
    """`weights` under the names that `module` has for them, whichever parts of either were compiled."""
    layers = [name for name, _ in module.named_modules(remove_duplicate=False)]
    if not any(_WRAPPED in name for name in (*layers, *weights)):
        return weights
    renamed = copy.copy(weights)
    renamed.clear()
    renamed.update(_renamed(weights, module.state_dict()))
    if hasattr(weights, "_metadata"):
        renamed._metadata = _renamed(weights._metadata, layers)
    return renamed


def _renamed(saved: Mapping[str, Any], names: Iterable[str]) -> dict[str, Any]:
    # A wrapper comes before the layer within it, so it's the layer that keeps their common name.
    own = {uncompiled(name): name for name in names}
    return {own.get(uncompiled(key), key): value for key, value in saved.items()}
