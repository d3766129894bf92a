"""Loading an optimizer's state as it was saved.

torch gives every tensor in it the type of its parameter, and builds every other iterable anew from a generator. That
rounds counts and master weights, and garbles text.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from stepwell.checkpoints.format import sharded


@dataclass
class _Shielded:
    value: Any


def load_state(optimizer: Any, saved: dict[str, Any], dtypes: Mapping[int, torch.dtype]) -> None:
    """`dtypes` has the types that the parameters had, by their `id`. If one has changed, its state follows it."""
    states = saved.get("state", {})
    pairs = []
    for group, saved_group in zip(optimizer.param_groups, saved.get("param_groups", ()), strict=False):
        for parameter, key in zip(group["params"], saved_group["params"], strict=False):
            if isinstance(state := states.get(key), dict):
                pairs.append((parameter, key, {name: sharded.like(each, parameter) for name, each in state.items()}))
    shielded = {key: _shielded(state) for _, key, state in pairs}
    optimizer.load_state_dict({**saved, "state": {**states, **shielded}} if pairs else saved)
    for parameter, _, state in pairs:
        if isinstance(loaded := getattr(optimizer, "state", {}).get(parameter), dict):
            _mend(loaded, state, parameter, converted=dtypes.get(id(parameter), parameter.dtype) != parameter.dtype)


def _shielded(value: Any) -> Any:
    if type(value) is dict:
        return {key: _shielded(each) for key, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_shielded, value))
    holds_tensors = isinstance(value, dict | Tensor) or hasattr(value, "maxlen")
    return _Shielded(value) if isinstance(value, Iterable) and not holds_tensors else value


def _mend(loaded: Any, saved: Any, parameter: Tensor, converted: bool) -> Any:
    if isinstance(loaded, _Shielded):
        return loaded.value
    if isinstance(loaded, Tensor) and isinstance(saved, Tensor):
        follows = converted and saved.is_floating_point()
        return saved.to(loaded.device) if not follows and _was_cast(loaded, saved, parameter) else loaded
    if isinstance(loaded, dict) and isinstance(saved, dict):
        for key in loaded.keys() & saved.keys():
            loaded[key] = _mend(loaded[key], saved[key], parameter, converted)
        if type(saved) is not dict:  # Such as a defaultdict.
            saved = saved.copy()
            dict.update(saved, loaded)
            return saved
    elif type(loaded) is type(saved) and (type(saved) in (list, tuple) or hasattr(saved, "maxlen")):
        items = [_mend(*pair, parameter, converted) for pair in zip(loaded, saved, strict=False)]
        if len(loaded) == len(saved):
            return type(saved)(items, saved.maxlen) if hasattr(saved, "maxlen") else type(saved)(items)
    return loaded


def _was_cast(loaded: Tensor, saved: Tensor, parameter: Tensor) -> bool:
    """Whether it's torch's cast that has changed it, and no loading hook of the user's."""
    if loaded.dtype == saved.dtype or loaded.dtype != parameter.dtype or loaded.shape != saved.shape:
        return False
    if type(loaded) is not Tensor or loaded.layout is not torch.strided:
        return True
    return torch.equal(loaded.nan_to_num(), saved.to(loaded).nan_to_num())
