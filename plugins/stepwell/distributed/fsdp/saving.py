"""Checkpoints of ranks that each hold a slice of the model: all write theirs, and then rank 0 writes the index."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.state_dict_saver import save
from torch.distributed.tensor import DTensor, Shard

from stepwell import storage
from stepwell.checkpoints import CheckpointError, Checkpoints, search, soundness
from stepwell.checkpoints.format import files, sharded
from stepwell.checkpoints.lease import Lease
from stepwell.checkpoints.search import Loaded
from stepwell.checkpoints.writers import Write
from stepwell.distributed.fsdp.piece_writer import PieceWriter
from stepwell.distributed.rank_checkpoints import RankWriters
from stepwell_runtime.api import MisconfigurationException

if TYPE_CHECKING:
    from stepwell.distributed.fsdp.strategy import FSDP

_Result = TypeVar("_Result")


class Shards(RankWriters):
    """The ranks of a sharded model, as the checkpoint connector sees them."""

    saves_in_parts = False
    _strategy: FSDP

    @property
    def _lease(self) -> Lease:
        return self._runtime.require_plugin(Checkpoints, "FSDP").lease

    def _everywhere(self, label: str, work: Callable[[], _Result]) -> list[_Result]:
        """Each rank's result of `work`. If the files fail one rank, all raise its error."""
        result, problem = None, None
        try:
            result = work()
        except (CheckpointError, OSError) as error:
            problem = error
        said = self._strategy.exchange((result, problem), label)
        if first := next((each for _, each in said if each is not None), None):
            raise problem or first
        return [each for each, _ in said]  # type: ignore[misc]

    # Loading.

    def find(self, run_search: Callable[[bool], Loaded | None], weights_only: bool) -> Loaded | None:
        found: list[Loaded] = []

        def choose() -> str | None:
            # Rank 0 checks every piece, so that it passes over what any rank would find damaged.
            with sharded.read_by(partial(self._own_rows, check_all=True)):
                found.extend(filter(None, [run_search(weights_only) if self.leads else None]))
            return found[0].path if found else None

        def follow(path: str) -> None:
            with sharded.read_by(self._own_rows):
                found.extend([] if self.leads else [search.load(path, weights_only)])

        if (path := self._everywhere("choosing a checkpoint", choose)[0]) is None:
            return None
        self._everywhere("loading a checkpoint", partial(follow, path))
        return self.own_part(found[0])

    def _own_rows(self, pieces: sharded.Pieces, name: str, check_all: bool = False) -> Tensor:
        strategy, shape = self._strategy, pieces.shape(name)
        each = math.ceil(shape[0] / strategy.world_size)
        first, last = (min(shape[0], each * rank) for rank in (strategy.global_rank, strategy.global_rank + 1))
        rows, stride = pieces.read(name, slice(first, last), check_all), torch.empty(shape, device="meta").stride()
        return DTensor.from_local(rows, strategy.mesh, [Shard(0)], shape=shape, stride=stride)

    # Saving.

    def convene(self, promised: bool) -> bool:
        if super().convene(promised):
            return True
        why = "the others didn't call it in time" if self.intact else "it has lost touch with the others"
        raise MisconfigurationException(
            f"Rank {self._strategy.global_rank} can't save a checkpoint alone: under FSDP it holds only a slice of "
            f"the model, and {why}. Call save_checkpoint on all ranks."
        )

    def review(self, checkpoint: dict[str, Any]) -> None:
        header = checkpoint[files.HEADER]
        name = soundness.non_finite_in(self._runtime.module, checkpoint)
        reasons = self._strategy.exchange(header.get("torn") or (name and f"{name} held nan or inf"), "a checkpoint")
        header["torn"] = next(filter(None, reasons), None)

    def store(self, checkpoint: dict[str, Any], path: str, write: Write, together: bool) -> None:
        tensors: dict[str, Tensor] = {}
        index = sharded.replaced(checkpoint, sharded.is_distributed, partial(_set_apart, tensors, {}))
        if "position" in index:
            self._collect(index)
        own = path, sharded.pieces_name(index[files.HEADER]["id"]), self._lease.allows(path)
        path, name, allowed = self._strategy.broadcast(own)
        if not allowed:
            return
        replacement = sharded.Replacement(path, by_folder=True)
        try:
            self._everywhere("making way for a checkpoint", replacement.begin if self.leads else bool)
            index[sharded.KEY] = {"format": sharded.FORMAT, "folder": name}
            index[sharded.KEY]["tensors"] = self._write_pieces(tensors, storage.join(path, name))
            self._everywhere("writing a checkpoint", partial(self._complete, index, path, replacement))
        except OSError:
            if self.leads and not replacement.done:
                sharded.discard(path, name)
                replacement.undo()
            raise

    def _write_pieces(self, tensors: dict[str, Tensor], folder: str) -> dict[str, Any]:
        """Has Distributed Checkpoint write `tensors`, and returns where their pieces lie."""
        assert self._strategy.group is not None
        writer = PieceWriter(folder, self._strategy.global_rank)
        try:
            save(tensors, storage_writer=writer, process_group=self._strategy.group.control)
        except CheckpointException as error:
            rank, (cause, _) = min(error.failures.items())
            raise OSError(
                f"The checkpoint {storage.split(folder)[0]} could not be written by rank {rank}: {cause}. "
                "Earlier checkpoints are untouched."
            ) from error
        return writer.listing

    def _complete(self, index: dict[str, Any], path: str, replacement: sharded.Replacement) -> None:
        if not self.leads:
            return
        listing = index[sharded.KEY]
        folder = storage.join(path, listing["folder"])
        names = {piece["file"] for entry in listing["tensors"].values() for piece in entry["pieces"]}
        if unseen := sorted(name for name in names if not storage.exists(storage.join(folder, name))):
            raise OSError(f"Rank 0 can't see {unseen[0]} in {folder}. Save to a folder that all machines share.")
        encoded = files.encode(index, copy=False, runtime=self._runtime)
        if not files.write(encoded, storage.join(path, sharded.INDEX), partial(self._lease.allows, path)):
            sharded.discard(path, listing["folder"])
            replacement.undo()
            return
        self._lease.wrote(path)
        replacement.finish()
        sharded.remove_pieces(path, keep=listing["folder"])


def _set_apart(tensors: dict[str, Tensor], names: dict[Any, str], tensor: Any, name: str) -> Any:
    local = tensor.detach().to_local()
    if not any(each.is_shard() for each in tensor.placements):
        return tensor.detach().full_tensor()
    # Tied weights are written once. An empty shard has no address, so it's the storage that tells.
    name = names.setdefault((local.untyped_storage()._cdata, local.storage_offset(), tensor.shape), name)
    tensors[name] = tensor.detach()
    return {sharded.STAND_IN: name}
