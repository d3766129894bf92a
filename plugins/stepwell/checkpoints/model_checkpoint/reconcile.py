"""Squaring what a `ModelCheckpoint` remembers with the files that are there when a run begins."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache
from typing import Any

from stepwell import storage
from stepwell.checkpoints.format import files
from stepwell.checkpoints.model_checkpoint import folders
from stepwell.checkpoints.model_checkpoint.top_k import TopK


def follow_move(top_k: TopK, old_dirpath: str, new_folders: list[str], experiment: Any) -> None:
    """Points `top_k` at its files in `new_folders`, where a folder that was moved, copied or remounted now has them."""

    def is_ours(path: str) -> bool:
        try:
            stored = files.peek(path)
        except (FileNotFoundError, files.CheckpointError):
            return False
        if "callbacks" not in stored:  # Only the weights.
            return bool(stored.get(files.HEADER, {}).get("experiment") == experiment)
        # Lightning's states have no id, but they name the folder.
        key, value = ("run_id", top_k.run_id) if top_k.run_id else ("dirpath", old_dirpath)
        return any(isinstance(state, dict) and state.get(key) == value for state in stored["callbacks"].values())

    @cache
    def now_at(path: str) -> str:
        for each in folders.candidate_paths(path, new_folders) if path else ():
            if each == storage.normalize(path):  # Lightning's paths may be relative.
                break
            if is_ours(each):
                return each
        return path

    top_k.rename(now_at)


def take_stock(top_k: TopK, mode: str | None, keep: int, prune: Callable[[str], None]) -> None:
    """A kill may have come before a write or a prune, and users delete files. Without a `mode`, nothing is ranked."""
    kept = top_k.best_k_models if mode else dict.fromkeys(filter(None, [top_k.best_model_path]))
    found = {path: score for path, score in kept.items() if storage.exists(path)}
    displaced, top_k.displaced = top_k.displaced, None
    if displaced is not None and top_k.wrote(displaced[0]):
        if len(found) < len(kept):
            found = {displaced[0]: displaced[1], **found}
        else:
            prune(displaced[0])
    if mode:
        ranked = {path: score for path, score in found.items() if score is not None and math.isfinite(score)}
        top_k.rank(ranked, mode, keep)
    else:
        top_k.best_model_path = next(iter(found), "")
    if top_k.last_model_path and not storage.exists(top_k.last_model_path):
        top_k.last_model_path, top_k.last_at = "", None
