"""The tensors that each rank keeps for itself: those on the module's list for DDP to ignore."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

_LIST = "_ddp_params_and_buffers_to_ignore"


def own_names(module: nn.Module) -> set[str]:
    """Their names in the module. A tensor that is tied to a listed one is there under all its names."""
    listed = {name.removeprefix(".") for name in getattr(module, _LIST, ())}
    if not listed:
        return listed
    named = [*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)]
    tensors = {id(each) for name, each in named if name in listed}
    return {name for name, each in named if id(each) in tensors}


@contextmanager
def listed_for_torch(module: nn.Module) -> Iterator[None]:
    """torch looks for the module's own parameter `gain` as "gain" when it broadcasts, but as ".gain" to average."""
    names, attributes = own_names(module), vars(module)
    before = {_LIST: attributes[_LIST]} if _LIST in attributes else {}
    attributes[_LIST] = [*names, *(f".{name}" for name in names)]
    try:
        yield
    finally:
        del attributes[_LIST]
        attributes.update(before)
