"""Finding the saved state that is nearest before a step."""

from __future__ import annotations

import glob
from collections.abc import Iterator
from contextlib import suppress

from torch import nn

from stepwell import storage
from stepwell.checkpoints import CheckpointError, search, soundness
from stepwell.checkpoints.format import files
from stepwell.launcher.store import check_private
from stepwell.replay.plan import Plan
from stepwell_runtime.api import MisconfigurationException


def nearest(plan: Plan, module: nn.Module, store: str | None, weights_only: bool) -> search.Loaded | None:
    """`store` is the launcher's folder for the script. Only a state that names the plan's run is taken."""
    found = {}
    launchers = [] if store is None else list(_of_the_launcher(store))
    for path in (*_of_the_script(plan), *launchers):
        with suppress(CheckpointError, OSError, KeyError, MisconfigurationException):
            stored = files.peek(path)
            header, step = stored[files.HEADER], stored["global_step"]
            own = header["history"]["run"] == plan.record.summary.id and header["saved_at"] >= plan.origin.time
            whole = "optimizer_states" in stored and not header.get("torn")
            if own and whole and step <= plan.latest_state and not plan.was_taken_back(step, header["saved_at"]):
                # The launcher's has plain attributes too.
                found[path] = step, path in launchers, header["saved_at"]
    for path in sorted(found, key=found.__getitem__, reverse=True):
        with suppress(CheckpointError, OSError):
            loaded = search.load(path, weights_only and path not in launchers)
            if not (loaded.left_out or soundness.non_finite_weights(module, loaded.checkpoint["state_dict"])):
                return loaded
    return None


def _of_the_script(plan: Plan) -> list[str]:
    """All that lies beside a file which the run saved, since auto-saves are renamed."""
    saved = {each.text for each in plan.record.notes if each.kind == "saved"}
    paths = {place for each in saved for place in plan.places_of(each)}
    folders = {storage.split(each)[0] for each in paths}
    beside = {path for each in folders for path in storage.files_in(each)}
    return sorted(each for each in beside if each in paths or each.endswith(".ckpt"))


def _of_the_launcher(store: str) -> Iterator[str]:
    """The folder's name ends in a hash of the script's path, which is another after a move."""
    for path in glob.glob(f"{glob.escape(store.rpartition('-')[0])}-*/*/*.ckpt"):
        with suppress(MisconfigurationException, OSError):
            for each in (path, fit := storage.split(path)[0], storage.split(fit)[0]):
                check_private(each)
            yield path
