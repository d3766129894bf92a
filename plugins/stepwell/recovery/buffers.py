"""A copy of a module's buffers, such as BatchNorm's statistics, that is cheap to bring up to date."""

from __future__ import annotations

from operator import is_
from typing import Any

import torch
from torch import Tensor, nn


class Buffers:
    """The buffers that are in the module's state dict. The tree is walked once, when this is made."""

    def __init__(self, module: nn.Module) -> None:
        self._slots: dict[str, tuple[dict[str, Any], str]] = {
            f"{prefix}.{name}".lstrip("."): (owner._buffers, name)
            for prefix, owner in module.named_modules(remove_duplicate=False)
            for name in owner._buffers
            if name not in owner._non_persistent_buffers_set
        }
        self._seen: list[Tensor | None] = []
        self._names: list[str] = []
        self._live: list[Tensor] = []
        self._copies: list[Tensor] = []

    def keep(self) -> None:
        """Overwrites the kept copy with the buffers as they are now."""
        if not self._slots:
            return
        now = [owner[name] for owner, name in self._slots.values()]
        if self._copies and all(map(is_, now, self._seen)):
            try:
                with torch.no_grad():
                    torch._foreach_copy_(self._copies, self._live)
                return
            except RuntimeError:
                pass  # One was resized in place.
        copies = self.copy()
        self._seen, self._names, self._copies = now, list(copies), list(copies.values())
        self._live = [each for each in now if _has_values(each)]
        if any(map(nn.parameter.is_lazy, now)):
            self._seen = [None] * len(now)  # It will get its values without becoming another object.

    def kept(self) -> dict[str, Tensor]:
        return dict(zip(self._names, self._copies, strict=True))

    def copy(self) -> dict[str, Tensor]:
        """A copy that `keep` won't overwrite."""
        now = {key: owner[name] for key, (owner, name) in self._slots.items()}
        return {key: each.detach().clone() for key, each in now.items() if _has_values(each)}

    @torch.no_grad()
    def put_back(self, copies: dict[str, Tensor]) -> None:
        for key in copies.keys() & self._slots.keys():
            owner, name = self._slots[key]
            if owner[name] is not None and owner[name].shape == copies[key].shape:
                owner[name].copy_(copies[key])
            else:
                owner[name] = copies[key]


def _has_values(buffer: Tensor | None) -> bool:
    return buffer is not None and not nn.parameter.is_lazy(buffer)
