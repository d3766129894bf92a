"""Writing a rank's pieces in Distributed Checkpoint's format.

torch's own writer can't tell a piece's checksum without reading it back, and ends with a rename.
"""

from __future__ import annotations

import pickle
import zlib
from typing import Any, BinaryIO, cast

import torch
from torch import Tensor
from torch.distributed.checkpoint import filesystem
from torch.distributed.checkpoint.metadata import Metadata
from torch.distributed.checkpoint.planner import SavePlan, SavePlanner
from torch.distributed.checkpoint.storage import StorageWriter, WriteResult
from torch.futures import Future

from stepwell import storage


class _Summing:
    """Passes one piece on to `file`."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self.length, self.checksum = file, 0, 0

    def write(self, data: Any) -> int:
        self._file.write(data)
        self.length, self.checksum = self.length + len(data), zlib.crc32(data, self.checksum)
        return len(data)

    def flush(self) -> None:
        pass


class PieceWriter(StorageWriter):
    """Writes one file for each rank into the new `folder`."""

    def __init__(self, folder: str, rank: int) -> None:
        self._folder, self._name = folder, f"__{rank}_0.distcp"
        #: On rank 0, after the save: the entries of the index for each tensor.
        self.listing: dict[str, Any] = {}

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        results, start = [], 0
        with storage.creating(storage.join(self._folder, self._name)) as file:
            for item in plan.items:
                tensor = cast(Tensor, planner.resolve_data(item)).detach().cpu()
                if tensor.untyped_storage().nbytes() != tensor.nbytes:  # All of a view's storage would be saved.
                    tensor = tensor.clone()
                piece = _Summing(file)
                try:
                    torch.save(tensor, cast(BinaryIO, piece))
                except RuntimeError as error:  # It hides a failed write behind an error of its own.
                    raise error.__context__ or error from None
                lies = {"file": self._name, "start": start, "length": piece.length, "checksum": piece.checksum}
                results.append(WriteResult(item.index, piece.length, lies))
                start += piece.length
        done: Future[list[WriteResult]] = Future()
        done.set_result(results)
        return done

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        lies = {each.index: each.storage_data for of_rank in results for each in of_rank}
        by_corner = {(index.fqn, tuple(index.offset or ())): each for index, each in lies.items()}
        entries: dict[str, Any] = metadata.state_dict_metadata
        for name, entry in entries.items():
            boxes = ({"corner": tuple(chunk.offsets), "shape": tuple(chunk.sizes)} for chunk in entry.chunks)
            pieces = [{**by_corner[name, box["corner"]], **box} for box in boxes]
            self.listing[name] = {"shape": tuple(entry.size), "dtype": entry.properties.dtype, "pieces": pieces}
        # The rest is only for torch's own readers.
        metadata.storage_data = {
            index: filesystem._StorageInfo(each["file"], each["start"], each["length"]) for index, each in lies.items()
        }
        if version := getattr(filesystem, "CURRENT_DCP_VERSION", None):
            metadata.version = version
        storage.write_bytes(storage.join(self._folder, ".metadata"), pickle.dumps(metadata))

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        return plan

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        return plans

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        pass

    def reset(self, checkpoint_id: Any = None) -> None:
        pass

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Any) -> bool:
        return True
