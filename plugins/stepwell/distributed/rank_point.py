"""A point that holds one rank's own state, and under FSDP only that rank's slices."""

from __future__ import annotations

from typing import Any

from stepwell.checkpoints import Point
from stepwell.checkpoints.format import files, parts, sharded
from stepwell.checkpoints.search import Loaded
from stepwell_runtime.api import Runtime

_SLICE = "__local_slice__"


class RankPoint(Point):
    """It is taken and loaded without a collective."""

    def __init__(
        self, runtime: Runtime, checkpoint: dict[str, Any], path: str | None = None, *, copy: bool, trusted: bool = True
    ) -> None:
        self.path, self.trusted, self.is_copy = path, trusted, copy
        #: Why no run can go on exactly from here, if none can.
        self.torn: str | None = checkpoint.get(files.HEADER, {}).get("torn")
        #: Sorts points by how far the run had come, and is equal among ranks that captured at the same signal.
        self.place: tuple[Any, ...] = (checkpoint.get("global_step", 0),)
        if "position" in checkpoint:
            passes = tuple((each["machine"], each["reached"]) for each in checkpoint["position"]["open"])
            self.place = (*parts.position_of(checkpoint), passes)
        self._layouts: list[dict[str, Any]] = []
        own = sharded.replaced(checkpoint, sharded.is_distributed, self._own_slice)
        super().__init__(runtime, own, path, copy=copy, trusted=trusted)

    def load(self) -> Loaded:
        loaded = super().load()
        return loaded._replace(checkpoint=sharded.replaced(loaded.checkpoint, _is_slice, self._distributed))

    def _own_slice(self, tensor: Any, where: str) -> dict[str, Any]:
        layout = {"device_mesh": tensor.device_mesh, "placements": tensor.placements}
        self._layouts.append({**layout, "shape": tensor.shape, "stride": tensor.stride()})
        return {_SLICE: tensor.detach().to_local(), "layout": len(self._layouts) - 1}

    def _distributed(self, stored: dict[str, Any], where: str) -> Any:
        from torch.distributed.tensor import DTensor

        return DTensor.from_local(stored[_SLICE], **self._layouts[stored["layout"]])


def _is_slice(value: Any) -> bool:
    return type(value) is dict and _SLICE in value
