"""Choosing the units: the layers whose weights are gathered together, each just for its own `forward`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from stepwell_runtime.api import MisconfigurationException, int_if_whole

Rule = int | type[nn.Module] | tuple[type[nn.Module], ...] | Callable[[nn.Module], bool] | None

#: Below this many parameters, a collective of its own costs a block more than its memory is worth.
DEFAULT_SIZE = 100_000
_LISTS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


def checked(rule: Any) -> Rule:
    """`rule`, with any collection of classes as a tuple."""
    rule = int_if_whole(rule)
    if isinstance(rule, type | list | set | frozenset | tuple):
        classes = (rule,) if isinstance(rule, type) else tuple(rule)
        if all(isinstance(each, type) and issubclass(each, nn.Module) for each in classes):
            return classes
    elif rule is None or (type(rule) is int and rule >= 0) or (callable(rule) and not isinstance(rule, nn.Module)):
        return rule
    raise MisconfigurationException(
        f"shard={rule!r} doesn't say which layers to shard. Give layer classes, a function that takes a layer and "
        "returns a bool, or the least number of parameters of a block."
    )


def choose(module: nn.Module, rule: Rule, is_sharded: Callable[[nn.Module], bool]) -> list[nn.Module]:
    """The layers to shard, inner ones first. One that shares a weight with a layer outside it is left to its parent."""
    occurrences = Counter(layer for _, layer in module.named_modules(remove_duplicate=False))
    if rule is None and any(map(is_sharded, occurrences)):
        return []
    uses = _uses(module)

    def may_be_unit(layer: nn.Module) -> bool:
        own = _uses(layer)
        has_forward = type(layer).forward is not nn.Module.forward
        return has_forward and bool(own) and all(uses[key] == count * occurrences[layer] for key, count in own.items())

    def within(parent: nn.Module) -> Iterator[nn.Module]:
        for layer in () if is_sharded(parent) else parent.children():
            if rule is None or isinstance(rule, int):
                size = sum(each.numel() for each in layer.parameters())
                wanted = isinstance(parent, _LISTS) and size >= (DEFAULT_SIZE if rule is None else rule)
                # A block may read its own layers' weights without calling them, as attention does.
                descend = not (wanted and may_be_unit(layer)) or any(_holds_blocks(each) for each in layer.modules())
            else:
                wanted = isinstance(layer, rule) if isinstance(rule, tuple) else bool(rule(layer))
                descend = True
            if descend:
                yield from within(layer)
            if wanted and may_be_unit(layer) and not is_sharded(layer):
                yield layer

    return list(dict.fromkeys(within(module)))


def _holds_blocks(layer: nn.Module) -> bool:
    return isinstance(layer, nn.ModuleList)


def _uses(layer: nn.Module) -> Counter[int]:
    return Counter(id(each) for _, each in layer.named_parameters(remove_duplicate=False))


def check_shardable(module: nn.Module) -> None:
    for name, parameter in module.named_parameters():
        if parameter.is_meta:
            problem = "is on the meta device. In configure_model, call fully_shard and to_empty, then initialize it"
        elif parameter.dim() == 0:
            problem = "has no dimension to shard along. Give it the shape (1,)"
        else:
            continue
        raise MisconfigurationException(f"FSDP can't shard the parameter {name}: it {problem}.")
