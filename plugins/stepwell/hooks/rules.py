"""How the hooks of a class are heard, where that isn't the usual way."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

from stepwell_runtime.api import Order


class HookRules(NamedTuple):
    """A class that adapts another library's callback or module declares these as its `hook_rules`."""

    #: The class that it adapts, which is the one that `configure_callbacks` replaces.
    adapts: type | None = None
    order: int = Order.USER
    #: Names that look like hooks, and are only methods to that library.
    not_hooks: Collection[str] = ()
    #: How many arguments each hook may be offered at most.
    lengths: Mapping[str, int] = MappingProxyType({})
    #: Whether `on_load_checkpoint` waits for the weights, and whether the state is also loaded outside `fit`.
    loads_after_weights: bool = False
    loads_in_any_run: bool = False


_USUAL = HookRules()


def rules_of(owner: Any) -> HookRules:
    rules = getattr(type(owner), "hook_rules", None)
    return rules if isinstance(rules, HookRules) else _USUAL
