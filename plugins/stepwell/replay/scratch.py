"""Having trainers write into a folder that is thrown away, so that the run's own files stay as they are.

Writes are moved and not dropped, since a script may read back what an earlier fit of its own has saved.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

_LIGHTNINGS = ("lightning.pytorch", "pytorch_lightning")
_LOGGERS = {
    "stepwell.loggers.folder": "FolderLogger",
    **{f"{package}.loggers.csv_logs": "CSVLogger" for package in _LIGHTNINGS},
    **{f"{package}.loggers.tensorboard": "TensorBoardLogger" for package in _LIGHTNINGS},
}
_LOGGING = ("log_metrics", "log_hyperparams", "log_graph", "after_save_checkpoint", "save", "finalize", "watch")
#: Where trainers, plugins and callbacks keep the place that they write to.
_PLACES = ("default_root_dir", "_default_root_dir", "root_dir", "dirpath", "folder", "path")


class Scratch:
    def __init__(self, folder: str) -> None:
        self._folder = os.path.realpath(folder)
        self._loggers: list[type] = []

    def mirror(self, path: str | os.PathLike[str]) -> str:
        """What stands for `path`."""
        path = os.fspath(path)
        path = os.path.abspath(f"/{path}" if "://" in path else os.path.expanduser(path))
        return path if path.startswith(self._folder + os.sep) else os.path.join(self._folder, "files") + path

    def after_imports(self) -> dict[str, Callable[[ModuleType], None]]:
        """A script may use a logger before it has a trainer."""
        return {name: functools.partial(self._move_loggers, kind) for name, kind in _LOGGERS.items()}

    def _move_loggers(self, name: str, module: ModuleType) -> None:
        self._loggers.append(kind := getattr(module, name))
        construct = kind.__init__

        @functools.wraps(construct)
        def __init__(logger: Any, save_dir: Any, *args: Any, **kwargs: Any) -> None:
            construct(logger, self.mirror(save_dir), *args, **kwargs)

        kind.__init__ = __init__

    def take_in(self, runtime: Any) -> None:
        """For a new trainer."""
        from stepwell.checkpoints import Checkpoints
        from stepwell.orders import Slot

        self._move_writes(runtime.require_plugin(Checkpoints), "save", "remove")
        if (lightnings := vars(runtime).get("trainer")) is not None:
            self._move_writes(lightnings.strategy, "save_checkpoint", at=1)
            self._move_writes(lightnings.strategy, "remove_checkpoint")
        self._move_places(runtime)
        # Again, for the plugins and callbacks that the script or the module has added since.
        for signal in ("run.ready", "setup.ready", "setup.completed"):
            runtime.on(signal, lambda event: self._move_places(runtime), order=Slot.LAUNCH - 2, durable=True)
        runtime.on("checkpoint_loaded", self._forget_files, order=Slot.FIRST, durable=True)

    def _move_writes(self, owner: Any, *names: str, at: int = 0) -> None:
        def moved(method: Any, *args: Any, **kwargs: Any) -> Any:
            given = [self.mirror(each) if index == at else each for index, each in enumerate(args)]
            named = {key: self.mirror(each) if key in ("path", "filepath") else each for key, each in kwargs.items()}
            return method(*given, **named)

        vars(owner).update({name: functools.partial(moved, getattr(owner, name)) for name in names})

    def _move_places(self, runtime: Any) -> None:
        trainer = vars(runtime).get("trainer", runtime)
        for owner in (trainer, *runtime.plugins, *trainer.callbacks, trainer.profiler):
            # A class of the user's own may read from a path of such a name.
            bases = (each.__module__ for each in type(owner).__mro__ if each.__name__ != "Callback")
            for name in _PLACES if any(each.startswith(("stepwell.", *_LIGHTNINGS)) for each in bases) else ():
                if isinstance(place := getattr(owner, "__dict__", {}).get(name), str | os.PathLike):
                    vars(owner)[name] = (Path if isinstance(place, Path) else str)(self.mirror(place))
        for logger in trainer.loggers:
            if not isinstance(logger, tuple(self._loggers)):
                self._silence(logger)

    def _silence(self, logger: Any) -> None:
        """It may write anywhere, as to a server."""
        from stepwell.loggers.silent import Silent

        quiet = {
            **dict.fromkeys((*_LOGGING, "experiment"), Silent()),
            **dict.fromkeys(("save_dir", "log_dir"), self.mirror("logs")),
            "name": "replay",
            "version": 0,
        }
        logger.__class__ = kind = type(type(logger).__name__, (type(logger),), quiet)
        vars(logger).update(quiet)
        self._loggers.append(kind)

    def _forget_files(self, event: Any) -> None:
        """A `ModelCheckpoint` would go on pruning the files that its saved state names."""
        for part in ("callbacks", "unsaved_by_callbacks"):
            for state in (event.checkpoint.get(part) or {}).values():
                if isinstance(state, dict) and "best_model_path" in state:
                    state.update(self._mirrored(state))

    def _mirrored(self, value: Any) -> Any:
        if type(value) is dict:
            return {self._mirrored(key): self._mirrored(each) for key, each in value.items()}
        if type(value) in (list, tuple):
            return type(value)(map(self._mirrored, value))
        return self.mirror(value) if isinstance(value, str) and (os.path.isabs(value) or "://" in value) else value
