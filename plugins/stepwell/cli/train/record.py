"""What the command line remembers of each experiment that it has trained: where it is, and whether it has finished."""

from __future__ import annotations

import errno
import hashlib
import json
import os
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, field
from typing import Any

from stepwell import storage
from stepwell.checkpoints import CheckpointError
from stepwell.checkpoints.format import files, sharded
from stepwell.checkpoints.model_checkpoint.folders import candidate_paths
from stepwell.checkpoints.objects import LOADER_SETTINGS
from stepwell.checkpoints.search import auto_saves_in, furthest
from stepwell_runtime.api import MisconfigurationException

FOLDER = ".stepwell_runs"
FORMAT = 1

#: The sections that decide the weights, as do the flags below. A change in any of them is another experiment.
_SECTIONS = ("model", "data", "optimizer", "lr_scheduler", "seed_everything")
#: Each flag has the ways to write its default, by their `repr`: a limit of 1 is not one of 1.0.
_FLAGS = {
    "accumulate_grad_batches": ("1",),
    "gradient_clip_val": ("0", "0.0"),
    "gradient_clip_algorithm": ("'norm'",),
    "precision": ("32", "'32'", "'32-true'"),
    "limit_train_batches": ("1.0",),
    "overfit_batches": ("0", "0.0"),
}
#: After a change in these, a finished run may have more to train.
_LIMITS = ("max_epochs", "min_epochs", "max_steps", "min_steps", "max_time", "callbacks")
_MOST_LISTED = 5


def settings_of(resolved: dict[str, Any]) -> dict[str, str]:
    """The settings that tell one experiment from another, by their dotted names."""
    chosen = {key: resolved[key] for key in _SECTIONS}
    flags = {
        key: value for key, value in resolved["trainer"].items() if key in _FLAGS and repr(value) not in _FLAGS[key]
    }
    settings = _dotted({**chosen, "trainer": flags}, "")
    return {
        key: value
        for key, value in settings.items()
        if not (key.startswith("data.") and key.rpartition(".")[2] in LOADER_SETTINGS)
    }


def limits_of(resolved: dict[str, Any]) -> dict[str, str]:
    return _dotted({key: resolved["trainer"][key] for key in _LIMITS}, "")


def traits_of(settings: dict[str, str]) -> dict[str, str]:
    """One digest for each section, so that a search for checkpoints can say which differs."""
    return {
        f"config's {name}": _digest({key: value for key, value in settings.items() if key.partition(".")[0] == name})
        for name in (*_SECTIONS, "trainer")
    }


@dataclass
class Record:
    """A small file in `<default_root_dir>/.stepwell_runs`. Paths inside that root are relative, so that it can move."""

    settings: dict[str, str]
    checkpoints: list[str] = field(default_factory=list)
    best: str | None = None
    #: If the run has finished: the limits that it had, and the step at which it ended.
    limits: dict[str, str] | None = None
    step: int = 0
    #: A digest of the weights' names and shapes, as the model was built.
    shapes: str | None = None

    def write(self, root: str) -> None:
        described = {"format": FORMAT, **asdict(self)}
        described["checkpoints"] = [_relative(each, root) for each in self.checkpoints]
        described["best"] = self.best and _relative(self.best, root)
        storage.write(_path_of(root, self.settings), lambda file: file.write(json.dumps(described, indent=1).encode()))

    def best_checkpoint(self, root: str) -> str | None:
        if self.best is not None:
            return self.best if storage.exists(self.best) else None
        # The run was killed, or is still going on. Its furthest checkpoint knows the best so far.
        traits = traits_of(self.settings).items()
        found = []
        for path in (
            *(path for each in self.checkpoints for path in sharded.checkpoints_in(each)),
            *auto_saves_in(root),
        ):
            try:
                stored = files.peek(path)
            except (CheckpointError, FileNotFoundError):
                continue
            if traits <= stored.get(files.HEADER, {}).get("experiment", {}).items():
                found.append(stored)
        latest = max(found, key=lambda stored: furthest(stored[files.HEADER]), default={})
        paths = (
            state.get("best_model_path") for state in latest.get("callbacks", {}).values() if isinstance(state, dict)
        )
        # Its paths are those of the time, and the root may have moved since.
        candidates = (
            candidate for path in paths if path for candidate in (*candidate_paths(path, self.checkpoints)[:1], path)
        )
        return next(filter(storage.exists, candidates), None)


def read(root: str, settings: dict[str, str]) -> Record | None:
    return _read(_path_of(root, settings), root)


@contextmanager
def alone(root: str, settings: dict[str, str]) -> Iterator[None]:
    """Refuses if another process is training this experiment: the two would prune each other's checkpoints."""
    path = _path_of(root, settings).removesuffix(".json") + ".lock"
    with ExitStack() as stack:
        # Where files can't be locked, as in an object store, a run goes on without.
        with suppress(OSError, ImportError):
            if storage.is_local(path) and storage.renames(os.path.dirname(path)):
                import fcntl

                os.makedirs(os.path.dirname(path), exist_ok=True)
                file = stack.enter_context(open(path, "a+", encoding="utf-8", errors="replace"))
                try:
                    # Unlike flock's, this lock isn't inherited by loader workers, which may outlive a killed run.
                    fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except OSError as error:
                    if error.errno not in (errno.EACCES, errno.EAGAIN):
                        raise
                    file.seek(0)
                    raise MisconfigurationException(
                        f"This run is being trained already, by {file.read(200) or 'another process'}. "
                        "Wait for it, or end it with `stepwell stop PID`."
                    ) from None
                file.truncate(0)
                print(f"PID {os.getpid()} on {socket.gethostname()}", end="", file=file, flush=True)
        yield


def best_for(root: str, settings: dict[str, str]) -> tuple[str, list[str], bool]:
    """The best checkpoint of the run with these settings, those in which that run differs, and whether it has finished.

    Evaluating on other data or in another precision is usual, so those may differ if that leaves one run.
    """
    advice = "Run `stepwell fit` with the same config and options first, or give --ckpt_path."
    if (own := read(root, settings)) is not None:
        if (best := own.best_checkpoint(root)) is None:
            raise MisconfigurationException(
                f"This config's run in {root} has no best checkpoint: it saved none, or that was removed. {advice}"
            )
        return best, [], own.limits is not None
    paths = (path for path in storage.files_in(storage.join(root, FOLDER)) if path.endswith(".json"))
    others = [
        (best, _differences(each.settings, settings), each.limits is not None)
        for each in filter(None, (_read(path, root) for path in paths))
        if (best := each.best_checkpoint(root))
    ]
    near = [each for each in others if all(line.startswith(("data.", "trainer.")) for line in each[1])]
    if len(near) == 1:
        return near[0]
    listed = sorted(others, key=lambda each: len(each[1]))[:_MOST_LISTED]
    lines = [f"  {path}, with {'; '.join(differences[:_MOST_LISTED])}" for path, differences, _ in listed]
    heading = f"No run of this config is in {root}. {advice}{' The nearest runs have:' if lines else ''}"
    raise MisconfigurationException("\n".join([heading, *lines]))


def _differences(theirs: dict[str, str], ours: dict[str, str]) -> list[str]:
    keys = (key for key in {**theirs, **ours} if theirs.get(key) != ours.get(key))
    return [f"{key}={theirs.get(key, 'null')}, not {ours.get(key, 'null')}" for key in keys]


def _read(path: str, root: str) -> Record | None:
    try:
        described = storage.read(path, json.load)
        if (version := described.pop("format")) > FORMAT:
            raise MisconfigurationException(
                f"{path} has format {version}, which is newer than this Stepwell's format {FORMAT}. Upgrade Stepwell."
            )
        record = Record(**described)
        record.settings = dict(record.settings)
        record.checkpoints = [_absolute(each, root) for each in record.checkpoints]
        record.best = record.best and _absolute(record.best, root)
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError, ValueError, TypeError, KeyError, AttributeError):
        return None  # It only saves work: without it, `fit` goes by the checkpoints.
    return record


def _path_of(root: str, settings: dict[str, str]) -> str:
    return storage.join(storage.join(root, FOLDER), f"{_digest(settings)}.json")


def _relative(path: str, root: str) -> str:
    return path.removeprefix(storage.join(root, ""))


def _absolute(path: str, root: str) -> str:
    return storage.join(root, path) if storage.is_local(path) and not os.path.isabs(path) else path


def _dotted(value: Any, name: str) -> dict[str, str]:
    if isinstance(value, list) and any(isinstance(each, dict) for each in value):
        value = dict(enumerate(value))
    if not isinstance(value, dict):
        whole = isinstance(value, float) and value.is_integer() and "_batches" not in name  # There, 1.0 means all.
        return {} if value is None else {name: json.dumps(int(value) if whole else value, default=repr)}
    inner = (_dotted(each, name if key == "init_args" else f"{name}.{key}".lstrip(".")) for key, each in value.items())
    return {key: text for each in inner for key, text in each.items()}


def _digest(settings: dict[str, str]) -> str:
    return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:16]
