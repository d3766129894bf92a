"""The side of `Checkpoints` that finds the file which a run's `ckpt_path` means."""

from __future__ import annotations

import logging
import warnings
from functools import partial
from typing import Any

from stepwell import storage
from stepwell.checkpoints import cluster, search
from stepwell.checkpoints.format import files
from stepwell.checkpoints.point import Point
from stepwell.checkpoints.saving import Saving
from stepwell_runtime.api import (
    MisconfigurationException,
    RunOptions,
    TrainerFn,
    internal,
)

log = logging.getLogger("stepwell")


class Finding(Saving):
    """Turns a path, a point, "best", "last" or "auto" into a checkpoint that has been read."""

    def __init__(self, root_dir: storage.PathLike, resume_from: storage.PathLike | None) -> None:
        super().__init__(root_dir)
        #: What the next `fit` resumes from if it's given no `ckpt_path`.
        self.resume_from: storage.PathLike | Point | None = resume_from
        self._searched = False
        self._given: search.Loaded | None = None
        #: The path, header and step of the checkpoint that `"auto"` has chosen for the present `fit`.
        self._chosen: tuple[str, dict[str, Any], int] | None = None

    @internal
    def continue_from(self, loaded: search.Loaded) -> None:
        """During a `fit`'s set-up: makes it the same run as `loaded`, whatever `ckpt_path` it was given."""
        self._given = loaded

    def _find_for_fit(self, options: RunOptions) -> search.Loaded | None:
        if (given := self._given) is not None:
            self._given, self.resume_from, self._searched = None, None, True
            # As after any search, the loggers and the checkpoints go on in that run's folders.
            self._runtime.bus.send("checkpoint_search", wanted="last", paths=[])
            assert self._experiment is not None
            self._experiment.continue_from(given.checkpoint[files.HEADER])
            return given
        asked = self.resume_from if options.ckpt_path is None else options.ckpt_path
        self.resume_from, self._searched = None, asked in ("auto", "last")

        def from_cluster(weights_only: bool) -> search.Loaded | None:
            return search.first_whole(search.cluster_paths(self.root_dir), weights_only)

        if (
            asked != "auto"
            and not isinstance(asked, Point)
            and (found := self.writers.find(from_cluster, options.weights_only))
        ):
            if asked is not None and storage.normalize(asked) != found.path:
                warnings.warn(
                    f"Resuming from the cluster checkpoint {found.path}, not from {asked}. "
                    "To use that one, move the cluster checkpoints out of default_root_dir.",
                    stacklevel=1,
                )
            return found
        return self._find(asked, options)

    def _find_for_evaluation(self, options: RunOptions) -> search.Loaded | None:
        if options.ckpt_path is not None or options.module is not None:
            return self._find(options.ckpt_path, options)
        found = self._find("best", options)
        warnings.warn(
            f"{options.fn} was given no module, so it uses the best checkpoint of the last fit. "
            "Pass ckpt_path='best' to say so, or the module to use its own weights.",
            stacklevel=1,
        )
        return found

    def _find(self, asked: Any, options: RunOptions) -> search.Loaded | None:
        if isinstance(asked, Point):
            return asked.load()
        if asked not in ("best", "last", "auto"):
            return None if asked is None else self.writers.find(partial(search.load, asked), options.weights_only)
        paths = [path for path in self._runtime.bus.send("checkpoint_search", wanted=asked, paths=[]).paths if path]
        if asked == "best":
            if not paths:
                raise MisconfigurationException(
                    f"{options.fn} needs the best checkpoint, and none has been saved: a ModelCheckpoint has to have "
                    "kept one (not so with save_top_k=0 or fast_dev_run). Pass the module, or a path as ckpt_path."
                )
            return self.writers.find(partial(search.load, paths[0]), options.weights_only)
        paths += [*search.auto_saves_in(self.root_dir), *cluster.paths_in(self.root_dir)]
        for folder in {self.root_dir, *(storage.split(str(path))[0] for path in paths)}:
            self._sweep(storage.normalize(folder))
        assert self._experiment is not None
        rank, resuming = search.furthest if asked == "auto" else search.latest, options.fn is TrainerFn.FITTING
        choose = partial(search.choose, paths, rank, self._experiment, self._runtime.module, resuming)
        found = self.writers.find(choose, options.weights_only)
        if found is not None:
            header = found.checkpoint[files.HEADER]
            self._experiment.continue_from(header)
            if asked == "auto" and resuming and self.writers.leads:
                self._chosen = found.path, header, found.checkpoint["global_step"]
        elif asked == "last" and (
            found := self.writers.find(partial(search.lightnings_last, paths), options.weights_only)
        ):
            log.info("There is no checkpoint of Stepwell's, so Lightning's last is taken.")
        elif asked == "last":
            warnings.warn("ckpt_path='last' found no checkpoint of this experiment, so none is loaded.", stacklevel=1)
        else:
            log.info("Starting afresh: there is no checkpoint of this experiment to continue from.")
        return found
