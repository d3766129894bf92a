"""The part of a checkpoint that is one rank's own, and saves in which each rank writes its part by itself.

Rank 0's state is the checkpoint itself. The other ranks' parts are listed under its key "ranks", or, if they could
not be sent to rank 0, lie beside it: `<save>.shared.ckpt` goes with `<save>.rank1.part` and so on.
"""

from __future__ import annotations

import re
import time
from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_leaves

from stepwell import storage
from stepwell.checkpoints import live
from stepwell.checkpoints.format import files

RANKS = "ranks"

_NAME = re.compile(rf"(?P<save>.+)(\.rank\d+\.part|{re.escape(storage.SHARED)})")
#: For this long, the missing parts of another experiment's save may still be on their way.
_UNDER_WAY_SECONDS = 3600
_OWN_STATES = "own_optimizer_states"
_OWN = ("position", "loops", "recovery", "plugins", "lr_schedulers", "datamodule")
#: A callback with more values than this, such as averaged weights, is taken to be the same on all ranks.
_LARGEST_OWN_STATE = 250_000


def part_of(
    checkpoint: dict[str, Any], own_buffers: Collection[str], own_states: Sequence[Collection[int]] = ()
) -> dict[str, Any]:
    """`own_states` has, for each optimizer, the numbers of the parameters that are this rank's own."""
    optimizers = checkpoint.get("optimizer_states", ())
    states = [{at: each["state"].get(at) for at in own} for each, own in zip(optimizers, own_states, strict=False)]
    trained = {key: value for key, value in checkpoint.get(files.TRAINED, {}).items() if key in own_buffers}
    return {
        **({files.TRAINED: trained} if trained else {}),
        **({_OWN_STATES: states} if any(states) else {}),
        **{key: checkpoint[key] for key in _OWN if key in checkpoint},
        "state_dict": {key: value for key, value in checkpoint["state_dict"].items() if key in own_buffers},
        "callbacks": {key: state for key, state in checkpoint.get("callbacks", {}).items() if _is_small(state)},
        "param_groups": [state["param_groups"] for state in optimizers],
    }


def _is_small(state: Any) -> bool:
    return sum(each.numel() for each in tree_leaves(state) if isinstance(each, Tensor)) <= _LARGEST_OWN_STATE


def apply(checkpoint: dict[str, Any], part: dict[str, Any]) -> None:
    for key in part.keys() & {"callbacks", "plugins", "lr_schedulers", "datamodule"}:
        part[key] = live.share_weights(part[key], checkpoint.get(key), checkpoint["state_dict"], part["state_dict"])
    checkpoint.update({key: part[key] for key in _OWN if key in part})
    for key in checkpoint.keys() & {"state_dict", "callbacks"}:
        checkpoint[key].update(part[key])
    if files.TRAINED in checkpoint:
        checkpoint[files.TRAINED].update({**part["state_dict"], **part.get(files.TRAINED, {})})
    optimizers = checkpoint.get("optimizer_states", ())
    for state, groups in zip(optimizers, part["param_groups"], strict=True):
        state["param_groups"] = groups
    for state, own in zip(optimizers, part.get(_OWN_STATES, ()), strict=False):
        if own:
            state["state"] = {at: each for at, each in {**state["state"], **own}.items() if each is not None}


def position_of(checkpoint: dict[str, Any]) -> tuple[int, ...]:
    """Ranks that agree in this have the same weights, and the same collectives ahead of them."""
    position = checkpoint["position"]
    totals = {name: machine["total"] for name, machine in position["machines"].items()}
    passes = (totals[name]["completed"] for name in ("optimizer_step", "validation", "train_epoch"))
    batches = (totals[name]["processed"] for name in ("training_batch_loop", "train_batch"))
    return (position["global_step"], *batches, *passes)


def path_of(shared: str, rank: int) -> str:
    return f"{shared.removesuffix(storage.SHARED)}.rank{rank}.part" if rank else shared


def gather(checkpoint: dict[str, Any], path: str, weights_only: bool) -> list[str]:
    """Adds the parts that lie beside the checkpoint at `path`, and returns what was left out of them."""
    found = []
    left_out = []
    for rank in range(1, checkpoint[files.HEADER]["parts"]):
        try:
            part, missing = files.read(path_of(path, rank), weights_only=weights_only)
        except FileNotFoundError:
            raise files.CheckpointError(f"{path} isn't whole: rank {rank} didn't save its part.") from None
        if torn := part[files.HEADER]["torn"]:
            raise files.CheckpointError(f"{path} can't be resumed: rank {rank} saved its part when {torn}.")
        if position_of(part) != position_of(checkpoint):
            raise files.CheckpointError(f"{path} can't be resumed: ranks 0 and {rank} were not at the same step.")
        found.append(part)
        left_out += missing
    checkpoint[RANKS] = found
    return left_out


def remove_unusable(folder: str, own: dict[str, Any]) -> None:
    """Removes the saves in `folder` that nothing can resume from, other than the one with the header `own`."""
    saves = defaultdict(list)
    for path in storage.files_in(folder):
        if (found := _NAME.fullmatch(storage.split(path)[1])) and found["save"] != own["id"]:
            saves[found["save"]].append(path)
    for save, paths in saves.items():
        # What can't be read just now, or only by a newer release, stays.
        with suppress(OSError, files.CheckpointError):
            if _is_unusable(paths, own):
                remove(storage.join(folder, f"{save}{storage.SHARED}"))


def _is_unusable(paths: list[str], own: dict[str, Any]) -> bool:
    first = files.peek(paths[0])
    header = first[files.HEADER]
    if len(paths) < header["parts"]:
        return bool(header["experiment"] == own["experiment"] or time.time() - header["saved_at"] > _UNDER_WAY_SECONDS)
    others = map(files.peek, paths[1:])
    return header["torn"] or any(
        each[files.HEADER]["torn"] or position_of(each) != position_of(first) for each in others
    )


def remove(shared: str) -> None:
    """Removes a save with all its parts."""
    stem = f"{shared.removesuffix(storage.SHARED)}."
    for path in [shared, *(each for each in storage.files_in(storage.split(shared)[0]) if each.startswith(stem))]:
        storage.remove(path)
