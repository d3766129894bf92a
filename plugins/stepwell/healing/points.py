"""The two states that `RollBack` can go back to: in host memory, or in files if they are too large for that."""

from __future__ import annotations

import secrets
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.utils._pytree import tree_leaves

from stepwell import storage
from stepwell.checkpoints import Checkpoints
from stepwell.checkpoints.format import sharded
from stepwell.healing.watch import Place
from stepwell.plugin import Runtime

#: Two points, and one more while a point is loaded.
_COPIES = 3


class Kept(NamedTuple):
    #: The first batch that is trained again from here.
    place: Place
    step: int
    skipped: list[Place]
    #: What `rewind` takes.
    point: Any


class Points:
    """All ranks make the same calls."""

    def __init__(self, runtime: Runtime, checkpoints: Checkpoints, max_memory: int) -> None:
        self._runtime, self._checkpoints, self._max_memory = runtime, checkpoints, max_memory
        self.kept: list[Kept] = []
        #: Names the folder of the files. It's in checkpoints, so that a resume can clear what a kill has left.
        self.token: str | None = None

    def take(self, place: Place, keeping: list[Kept]) -> None:
        """Adds the present state to `keeping`. The other point is dropped first."""
        runtime, self.kept = self._runtime, keeping
        if any(runtime.ranks.exchange(_COPIES * self._size() > self._max_memory, "where to keep a point")):
            self.token = self.token or runtime.ranks.broadcast(secrets.token_hex(4))
            paths = (storage.join(self._folder, name) for name in ("a.ckpt", "b.ckpt"))
            point = next(path for path in paths if all(path != each.point for each in keeping))
            self._checkpoints.save(point, together=True)
        else:
            point = runtime.capture()
        self.kept = [*keeping, Kept(place, runtime.global_step, runtime.skipped_batches, point)]

    def drop_after(self, place: Place) -> None:
        self.kept = [each for each in self.kept if each.place <= place]

    def clear(self) -> None:
        if self.token is not None and self._runtime.is_global_zero:
            storage.remove_folder(self._folder, with_contents=True)
        self.kept, self.token = [], None

    @property
    def _folder(self) -> str:
        return storage.join(self._checkpoints.root_dir, f".rollback-{self.token}")

    def _size(self) -> int:
        module, optimizers = self._runtime.module, self._runtime.optimizers
        states = tree_leaves([list(getattr(each, "state", {}).values()) for each in optimizers])
        tensors: list[Any] = [*module.parameters(), *module.buffers(), *states]
        own = (each.to_local() if sharded.is_distributed(each) else each for each in tensors)
        return sum(each.numel() * each.element_size() for each in own if isinstance(each, Tensor) and not is_lazy(each))
