"""Losses that are still on a device."""

from __future__ import annotations

import torch
from torch import Tensor

from stepwell.history.format import Batch

_STACKED_AT_ONCE = 1000


class UnreadLosses:
    """Those of the batches from `first` on, some of which may have none."""

    def __init__(self, first: Batch) -> None:
        self._key = first[:3]
        self._stacked: list[Tensor] = []
        self._single: list[Tensor] = []
        self._present: list[bool] = []

    def add(self, loss: Tensor | None) -> None:
        self._present.append(loss is not None)
        if loss is not None:
            self._single.append(loss.reshape(()) if loss.ndim else loss)
            if len(self._single) == _STACKED_AT_ONCE:
                self._stack()

    def _stack(self) -> None:
        if self._single:
            self._stacked.append(torch.stack(self._single))
            self._single = []

    def tensor(self) -> Tensor:
        self._stack()
        return torch.cat(self._stacked)

    def record(self, values: list[float]) -> tuple[str, tuple[int, ...], list[float | None]]:
        """`values` are those of `tensor()`."""
        each = iter(values)
        return "losses", self._key, [next(each) if present else None for present in self._present]
