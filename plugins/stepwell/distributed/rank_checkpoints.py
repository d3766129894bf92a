"""Checkpoints of ranks that all hold the whole model: rank 0 writes it, and each other rank adds its own part."""

from __future__ import annotations

import logging
import os
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import count
from typing import TYPE_CHECKING, Any, cast

import torch.distributed as dist

from stepwell import storage
from stepwell.checkpoints import CheckpointError, search
from stepwell.checkpoints.format import files, parts
from stepwell.checkpoints.format.codec import Decoder
from stepwell.checkpoints.search import AUTO_SAVE, Loaded
from stepwell.checkpoints.writers import Write, Writers
from stepwell.distributed.own_tensors import own_names
from stepwell.distributed.rank_point import RankPoint
from stepwell.recovery import AutoSave, memory
from stepwell.recovery.auto_save import PRUNED, numbered
from stepwell.strategies import Strategy
from stepwell_runtime.api import Event, Order, Runtime

if TYPE_CHECKING:
    from stepwell.distributed.base import Distributed

log = logging.getLogger("stepwell")

#: How long `save_checkpoint` waits for the other ranks to call it too.
CONVENE_SECONDS = 10.0
_POLL_SECONDS = 0.005
_ALONE = "one rank saved it alone, so the others' generators and data are missing (save on all ranks)"


class RankWriters(Writers):
    """The ranks of a job, as the checkpoint connector sees them."""

    #: Whether each rank can save by itself, when the others can't be reached.
    saves_in_parts = True
    point_type = RankPoint

    def __init__(self, runtime: Runtime, strategy: Distributed) -> None:
        self._runtime, self._strategy = runtime, strategy

    @property
    def leads(self) -> bool:
        return self._strategy.is_global_zero

    @property
    def intact(self) -> bool:
        return self._strategy.group is not None and not self._strategy.group.broken

    def find(self, search: Callable[[bool], Loaded | None], weights_only: bool) -> Loaded | None:
        loaded, problem = None, None
        try:
            loaded = search(weights_only) if self.leads else None
        except (CheckpointError, OSError) as error:
            problem = error
        own = loaded and (loaded.path, loaded.checkpoint.get(parts.RANKS, []), loaded.left_out)
        found, first_problem = self._strategy.broadcast((own, problem))
        if first_problem is not None:
            raise problem or first_problem
        if found is None:
            return None
        if loaded is None:
            checkpoint, _ = files.read(found[0], weights_only=weights_only)
            loaded = Loaded(found[0], {**checkpoint, parts.RANKS: found[1]}, found[2])
        return self.own_part(loaded)

    def own_part(self, loaded: Loaded) -> Loaded:
        others, rank = loaded.checkpoint.pop(parts.RANKS, []), self._strategy.global_rank
        if 0 < rank <= len(others):
            parts.apply(loaded.checkpoint, others[rank - 1])
        return loaded

    def convene(self, promised: bool) -> bool:
        group = self._strategy.group
        if group is None or group.broken or promised:
            return self.intact
        store, prefix = group.store, f"{group.runs}/save/{self._runtime.global_step}"
        key = next(key for key in (f"{prefix}/{number}" for number in count()) if not store.check([key]))
        end = time.monotonic() + CONVENE_SECONDS
        all_came = store.add(f"{key}/came", 1) == group.size
        while not (all_came or store.check([key]) or group.broken or time.monotonic() > end):
            time.sleep(_POLL_SECONDS)
        return bool(store.compare_set(key, "", "all" if all_came else "some") == b"all")

    def store(self, checkpoint: dict[str, Any], path: str, write: Write, together: bool) -> None:
        strategy, resumable = self._strategy, "position" in checkpoint
        if not together:
            if self.intact:
                warnings.warn(
                    f"Rank {strategy.global_rank} saves {path} alone, having waited {CONVENE_SECONDS:g} seconds for "
                    "the others, so a resume from it won't be exact. Call save_checkpoint on all ranks.",
                    stacklevel=1,
                )
            checkpoint[files.HEADER]["inexact"] = _ALONE
            write(checkpoint, path)
            return
        strategy.barrier("saving a checkpoint")
        if resumable or own_names(self._runtime.module):
            self._collect(checkpoint)
        problem = None
        try:
            if self.leads:
                write(checkpoint, path)
        except (CheckpointError, OSError) as error:
            problem = error
        # All ranks raise it, so that a caller who catches it is still in step with the others.
        if (first_problem := strategy.exchange(problem, "writing a checkpoint")[0]) is not None:
            raise problem or first_problem

    def part_of(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        runtime, names = self._runtime, self._strategy.own_buffers()
        own = {id(each) for name, each in runtime.module.named_parameters() if name in names}
        held = ([each for group in one.param_groups for each in group["params"]] for one in runtime.optimizers)
        numbers = [[at for at, each in enumerate(parameters) if id(each) in own] for parameters in held]
        return parts.part_of(checkpoint, names, numbers)

    def _collect(self, checkpoint: dict[str, Any]) -> None:
        group = self._strategy.group
        assert group is not None
        gathered: list[Any] | None = [None] * group.size if self.leads else None
        own = None if self.leads else files.encode(self.part_of(checkpoint), copy=True, runtime=self._runtime)
        dist.gather_object(own, gathered, group=group.control)
        if gathered is not None:
            checkpoint[parts.RANKS] = Decoder(unpickle=False).decode(gathered[1:])


class RanksAutoSave(AutoSave):
    """The auto-save of several ranks. It is a folder, into which each writes without waiting for any other."""

    def attach(self, runtime: Runtime) -> None:
        super().attach(runtime)
        self._strategy = cast("Distributed", runtime.require_plugin(Strategy, self))
        self._written: str | None = None
        runtime.on("restore.completed", self._prune_after_resume, order=Order.REPORT, durable=True)

    @property
    def _in_parts(self) -> bool:
        writers = self._connector.writers
        return isinstance(writers, RankWriters) and writers.saves_in_parts

    def _is_possible(self) -> bool:
        writers = self._connector.writers
        return isinstance(writers, RankWriters) and (
            writers.intact or (self._in_parts and not self._strategy.lost_a_rank)
        )

    def _was_pruned(self, exception: BaseException | None) -> bool:
        return super()._was_pruned(exception) or self._strategy.first_failed_with(PRUNED)

    def _write(self, exception: BaseException | None) -> None:
        writers, replaced = self._connector.writers, self._continued_from
        if not (isinstance(writers, RankWriters) and self._in_parts):
            self._attempt(self._write_whole)  # One rank can't try again, since the save is a collective.
            return
        folder = storage.join(self.root_dir, AUTO_SAVE)
        shared, sound = storage.join(folder, f"{self._strategy.run_id}{storage.SHARED}"), False
        if not self._connector.lease.held():
            # Only rank 0 knows. The others have written their parts by the time that they answer.
            if writers.intact:
                self._strategy.exchange(sound, "the auto-save")
                parts.remove(shared)
                storage.remove_folder(folder, with_contents=False)
            return
        try:
            sound = self._with_room(partial(self._write_part, writers, shared), exception)
        finally:
            # Also after a failure, or the others would wait for this rank.
            if writers.intact and all(self._strategy.exchange(sound, "the auto-save")):
                self._prune(replaced)

    def _write_part(self, writers: RankWriters, shared: str) -> bool:
        """Returns whether a resume can use it."""
        strategy, folder = self._strategy, storage.split(shared)[0]
        _make_way(folder)
        replaced, self._continued_from = self._continued_from, strategy.run_id
        checkpoint = self._connector.dump()
        header = checkpoint[files.HEADER]
        header.update(parts=strategy.world_size, id=strategy.run_id, replaces=replaced)
        checkpoint["plugins"][self.state_key] = self.state_dict()
        if not writers.leads:
            checkpoint = {**writers.part_of(checkpoint), files.HEADER: header}
        elif name := memory.non_finite_in(self._runtime.module, checkpoint):
            header["torn"] = f"{name} held nan or inf"
        files.write(files.encode(checkpoint, False, self._runtime), parts.path_of(shared, strategy.global_rank))
        if writers.leads:
            self._connector.lease.wrote(shared)
            log.info("Saving to %s. fit(..., ckpt_path='auto') continues from there, if all ranks get to save.", folder)
            with suppress(OSError):
                parts.remove_unusable(folder, header)
        return not header["torn"]

    def _prune_after_resume(self, event: Event) -> None:
        path = self._connector.used_paths.get(self._runtime.state.fn)  # type: ignore[arg-type]
        if self._due and self._connector.writers.leads and path is not None and path.endswith(storage.SHARED):
            header = files.peek(path)[files.HEADER]
            self._prune(None if header["torn"] else header["replaces"])

    def _prune(self, save: str | None) -> None:
        """Removes the save that a whole one has come after."""
        if save is not None and self._connector.writers.leads and self._connector.lease.held():
            for path in search.auto_saves_in(self.root_dir):
                if storage.split(path)[1] == f"{save}{storage.SHARED}":
                    parts.remove(path)


def _make_way(folder: str) -> None:
    """Sets aside the auto-save of one process. Several ranks may try at once: none can link or unlink a folder."""
    if storage.is_local(folder) and os.path.isfile(folder):
        with suppress(OSError):
            storage.duplicate(folder, numbered(folder))
            os.unlink(folder)
