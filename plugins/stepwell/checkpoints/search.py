"""Choosing a checkpoint among several, passing over those that are damaged, torn or somebody else's."""

from __future__ import annotations

import logging
import os
import re
import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, NamedTuple

from torch import nn

from stepwell import storage
from stepwell.checkpoints import cluster
from stepwell.checkpoints.experiment import Experiment
from stepwell.checkpoints.format import files, parts, sharded
from stepwell.checkpoints.soundness import non_finite_in, non_finite_statistics, non_finite_weights

log = logging.getLogger("stepwell")

AUTO_SAVE = ".pl_auto_save.ckpt"
TORN_AUTO_SAVE = ".pl_auto_save.torn.ckpt"
_LAST = re.compile(r"last(-v\d+)?\.ckpt")
_SOUND_AUTO_SAVES = re.compile(r"\.pl_auto_save(\.\d+)?\.ckpt")


class Loaded(NamedTuple):
    path: str
    checkpoint: dict[str, Any]
    #: The places that were left out because they are pickled.
    left_out: list[str]


def load(path: Any, weights_only: bool) -> Loaded:
    if isinstance(path, str | os.PathLike) and (saves := storage.shared_files_in(storage.normalize(path))):
        return _latest_whole(saves, weights_only)
    checkpoint, left_out = files.read(path, weights_only=weights_only)
    if checkpoint.get(files.HEADER, {}).get("parts"):
        left_out += parts.gather(checkpoint, storage.normalize(path), weights_only)
    return Loaded(str(path), checkpoint, left_out)


def _latest_whole(saves: list[str], weights_only: bool) -> Loaded:
    found = first_whole(saves, weights_only)
    assert found is not None
    return found


def auto_saves_in(folder: str) -> list[str]:
    def named(paths: list[str]) -> list[str]:
        return [path for path in paths if _SOUND_AUTO_SAVES.fullmatch(storage.split(path)[1])]

    by_ranks = [path for each in named(storage.folders_in(folder)) for path in storage.shared_files_in(each)]
    return [*named(sharded.checkpoints_in(folder)), *by_ranks]


def furthest(header: dict[str, Any]) -> Any:
    return header["progress"], header["saved_at"]


def latest(header: dict[str, Any]) -> Any:
    return header["saved_at"]


def choose(
    paths: Iterable[str],
    rank: Callable[[dict[str, Any]], Any],
    experiment: Experiment,
    module: nn.Module,
    resuming: bool,
    weights_only: bool,
) -> Loaded | None:
    """The sound checkpoint of this experiment that ranks highest."""
    own = {}
    foreign = {}
    only_weights = {}
    for path in dict.fromkeys(map(storage.normalize, paths)):
        stored = _unless_damaged(files.skim, path, weights_only)
        header = {} if stored is None else stored.get(files.HEADER, {})
        if stored is None or header.get("torn") or not _is_for_this_job(header):
            continue
        if differences := experiment.differences(header):
            foreign[path] = " and ".join(differences)
        elif "optimizer_states" in stored or not resuming:
            own[path] = header, experiment.leaves_nothing_to_train(stored)
        else:
            only_weights[path] = rank(header)
    if resuming and rank is furthest:
        foreign.update(dict.fromkeys(_of_other_fits(own, experiment), "training data"))
    rewinds = {each for header, _ in own.values() for each in header.get("rewinds", ())}

    def order(path: str) -> Any:
        header = own[path][0]
        abandoned = any(header["saved_at"] < at and header["progress"] > progress for at, progress in rewinds)
        return not abandoned, rank(header), path

    with_finite_weights = None
    for path in sorted(own.keys() - foreign, key=order, reverse=True):
        loaded: Loaded | None = _unless_damaged(load, path, weights_only)
        if loaded is None:
            continue
        weights = loaded.checkpoint["state_dict"]
        in_weights = non_finite_weights(module, weights)
        name = in_weights or (non_finite_in(module, loaded.checkpoint) if resuming else non_finite_statistics(weights))
        if name is None:
            return loaded
        with_finite_weights = with_finite_weights or (None if in_weights else path)
        warnings.warn(f"{path} is passed over: its {name} holds nan or inf.", stacklevel=1)
    if with_finite_weights is not None:  # Some optimizers keep an inf on purpose, and such a run must not start over.
        log.warning("No checkpoint is sound, so %s is taken after all: its weights are finite.", with_finite_weights)
        return load(with_finite_weights, weights_only)
    if only_weights and not own:
        path = max(only_weights, key=only_weights.__getitem__)
        if rank is latest:
            return load(path, weights_only)  # The caller refuses it, as it would if the file had been named.
        warnings.warn(
            f"{path} is passed over: it holds only the weights, and no training state to resume from. For checkpoints "
            "that a run can go on from, leave out save_weights_only.",
            stacklevel=1,
        )
    if foreign:
        path, differing = [*foreign.items()][-1]
        count = f"{len(foreign)} checkpoints are of other experiments"
        count = count if len(foreign) > 1 else "A checkpoint is of another experiment"
        log.info("%s: %s differs in its %s.", count, path, differing)
    return None


def _of_other_fits(found: dict[str, tuple[dict[str, Any], bool]], experiment: Experiment) -> list[str]:
    """Among headers, each with whether its run has finished, those that other data shows to be another fit's.

    Other data alone doesn't show that: a run whose dataset has grown, or is drawn anew, must not lose its progress.
    """
    same = {path: experiment.has_same_data(header) for path, (header, _) in found.items()}
    others = {path: header["data"]["samples"][0] for path, (header, _) in found.items() if same[path] is False}
    finished = {data for path, data in others.items() if found[path][1]}
    return [path for path, data in others.items() if data in finished or any(same.values())]


def lightnings_last(paths: Iterable[str], weights_only: bool) -> Loaded | None:
    """The furthest last.ckpt that Lightning wrote. Such a file doesn't say which experiment it is of."""
    steps = {}
    for path in dict.fromkeys(map(storage.normalize, paths)):
        if _LAST.fullmatch(storage.split(path)[1]):
            with suppress(FileNotFoundError, files.CheckpointError):
                if files.HEADER not in (stored := files.skim(path, weights_only)):
                    steps[path] = stored.get("global_step", 0)
    return load(max(steps, key=steps.__getitem__), weights_only) if steps else None


def cluster_paths(folder: str) -> list[str]:
    """The cluster checkpoints that this job may take, highest number first."""

    def is_ours(path: str) -> bool:
        try:
            return _is_for_this_job(files.skim(path).get(files.HEADER, {}))
        except files.CheckpointError:
            return True  # Loading it will say what is wrong.

    return [path for path in cluster.paths_in(folder) if is_ours(path)]


def first_whole(paths: list[str], weights_only: bool) -> Loaded | None:
    """The first of `paths` that can be loaded. If none can, the last one's error is raised."""
    for path in paths[:-1]:
        loaded: Loaded | None = _unless_damaged(load, path, weights_only)
        if loaded is not None:
            return loaded
    return load(paths[-1], weights_only) if paths else None


def _is_for_this_job(header: dict[str, Any]) -> bool:
    return (job := header.get("slurm_job")) is None or job == cluster.slurm_job()


def _unless_damaged(read: Callable[[str, bool], Any], path: str, weights_only: bool) -> Any:
    try:
        with suppress(FileNotFoundError):
            return read(path, weights_only)
        # Another run may have pruned it meanwhile. If not, it was the store that had lost sight of it.
        return read(path, weights_only) if storage.exists(path) else None
    except files.CheckpointError as error:
        warnings.warn(f"A checkpoint is passed over. {error}", stacklevel=1)
        return None
