"""A copy of a module's buffers, such as BatchNorm's statistics, that is cheap to bring up to date."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import starmap
from operator import getitem, is_
from typing import Any

import torch
from torch import Tensor, nn

from stepwell.recovery.lazy_copies import LazyCopies, is_unchanged


class Buffers:
    """The buffers that are in the module's state dict. The tree is walked once, when this is made."""

    def __init__(self, module: nn.Module, earlier: Buffers | None = None) -> None:
        self._copies: LazyCopies = LazyCopies(module) if earlier is None else earlier._copies
        self._slots: dict[str, tuple[dict[str, Any], str]] = {
            f"{prefix}.{name}".lstrip("."): (owner._buffers, name)
            for prefix, owner in module.named_modules(remove_duplicate=False)
            for name, _ in owner._buffers.items()  # A scripted layer's are no dict, and can't be iterated.
            if name not in owner._non_persistent_buffers_set
        }
        self._owners = [owner for owner, _ in self._slots.values()]
        self._names = [name for _, name in self._slots.values()]
        self._seen: list[Tensor | None] = []
        self._kept: dict[str, Tensor] = {}
        #: Copies and their buffers. A device copies a list in one launch only if all in it are alike.
        self._groups: list[tuple[list[Tensor], list[Tensor]]] = []
        #: The large buffers that still share their memory with their copies, and those copies.
        self._unwritten: list[tuple[Tensor, Tensor]] = []

    def keep(self) -> None:
        """Overwrites the kept copy with the buffers as they are now.

        None is skipped for its `_version`: neither BatchNorm's kernels nor a write through `.data` move that.
        """
        if not self._slots:
            return
        now = list(map(getitem, self._owners, self._names))
        if self._seen and all(map(is_, now, self._seen)) and all(starmap(is_unchanged, self._unwritten)):
            try:
                with torch.no_grad():
                    for copies, live in self._groups:
                        torch._foreach_copy_(copies, live)
                return
            except RuntimeError:
                pass  # One was resized in place.
        self._seen, self._kept = now, self.copy()
        named = zip(self._slots, now, strict=True)
        pairs = {id(each): (each, self._kept[key]) for key, each in named if key in self._kept}.values()
        self._unwritten = [pair for pair in pairs if is_unchanged(*pair)]
        self._groups = _alike(pair for pair in pairs if not is_unchanged(*pair))
        if any(map(nn.parameter.is_lazy, now)):
            self._seen = [None] * len(now)  # It will get its values without becoming another object.

    def kept(self) -> dict[str, Tensor]:
        return dict(self._kept)

    def copy(self) -> dict[str, Tensor]:
        """A copy that `keep` won't overwrite. A buffer that many layers share, such as a mask, is copied once."""
        now = {key: owner[name] for key, (owner, name) in self._slots.items() if _has_values(owner[name])}
        distinct = {id(each): each for each in now.values()}
        copies = {identity: self._copies.copy(each) for identity, each in distinct.items()}
        return {key: copies[id(each)] for key, each in now.items()}

    @torch.no_grad()
    def put_back(self, copies: dict[str, Tensor]) -> None:
        for key in copies.keys() & self._slots.keys():
            owner, name = self._slots[key]
            if owner[name] is not None and owner[name].shape == copies[key].shape:
                if not is_unchanged(owner[name], copies[key]):
                    owner[name].copy_(copies[key])
            else:
                owner[name] = copies[key]

    def release(self) -> None:
        self._seen, self._kept, self._groups, self._unwritten = [], {}, [], []
        self._copies.release()


def _has_values(buffer: Tensor | None) -> bool:
    return buffer is not None and not nn.parameter.is_lazy(buffer)


def _alike(pairs: Iterable[tuple[Tensor, Tensor]]) -> list[tuple[list[Tensor], list[Tensor]]]:
    groups: dict[Any, tuple[list[Tensor], list[Tensor]]] = {}
    for live, copy in pairs:
        dense = live.layout is torch.strided and live.is_contiguous()
        copies, buffers = groups.setdefault((type(live), live.device, live.dtype, dense), ([], []))
        copies.append(copy)
        buffers.append(live)
    return list(groups.values())
