"""Hyperparameters in checkpoints: putting them in, and building an object from them again."""

from __future__ import annotations

import copy
import inspect
import warnings
from argparse import Namespace
from collections.abc import Mapping
from typing import Any, TypeVar

from stepwell.checkpoints import CheckpointEvent, storable
from stepwell.checkpoints.contents import unwrap_hyperparameters
from stepwell.checkpoints.format.codec import is_allowed
from stepwell.loggers import load_hparams_from_tags_csv, load_hparams_from_yaml
from stepwell.model import recipes
from stepwell.model.hyperparameters import AttributeDict, HasHyperparameters, is_omegaconf
from stepwell_runtime.api import MisconfigurationException, Order, Runtime, add_note, nearest

_Built = TypeVar("_Built")


class Hyperparameters:
    """A plugin that puts the hyperparameters of the module and the data module into each checkpoint."""

    def __init__(self) -> None:
        self._warned_of: set[tuple[str, str]] = set()

    def attach(self, runtime: Runtime) -> None:
        runtime.machine("checkpoint", CheckpointEvent)
        # Early, so that `on_save_checkpoint` finds them.
        runtime.on("checkpoint.processed", self._add, order=Order.PLACE, durable=True)

    def _add(self, event: CheckpointEvent) -> None:
        for owner in (event.module, event.trainer.datamodule):
            if isinstance(owner, HasHyperparameters) and (owner.hparams or owner._hparams_name):
                self._add_those_of(owner, event.checkpoint)

    def _add_those_of(self, owner: Any, checkpoint: dict[str, Any]) -> None:
        hparams = owner.hparams
        left_out = []
        if not (is_omegaconf(hparams) and storable(hparams)):
            values = {key: dict(each) if isinstance(each, AttributeDict) else each for key, each in hparams.items()}
            left_out = [key for key, value in values.items() if not storable(value)]
            hparams = {key: value for key, value in values.items() if key not in left_out}
        checkpoint[owner.CHECKPOINT_HYPER_PARAMS_KEY] = copy.deepcopy(hparams)
        checkpoint[owner.CHECKPOINT_HYPER_PARAMS_NAME] = owner._hparams_name or "kwargs"
        if owner._hparams_from_namespace:
            checkpoint[owner.CHECKPOINT_HYPER_PARAMS_TYPE] = "namespace"
        if left_out:
            checkpoint[_left_out_key(owner)] = left_out
        # Apart from the others, since the process that loads them may not have allowed their classes.
        if objects := {key: owner.hparams[key] for key in left_out if is_allowed(owner.hparams[key])}:
            checkpoint[_objects_key(owner)] = objects
        name = type(owner).__name__
        if news := [key for key in left_out if (name, key) not in self._warned_of and key not in objects]:
            self._warned_of.update((name, key) for key in news)
            warnings.warn(
                f"{name}'s hyperparameters {news} aren't plain data, so checkpoints leave them out, and "
                f"load_from_checkpoint must be given them. To say that this is meant, use "
                f"save_hyperparameters(ignore={news}).",
                stacklevel=1,
            )


def build(
    kind: type[_Built], checkpoint: dict[str, Any], hparams_file: Any, overrides: dict[str, Any], trusted: bool
) -> _Built:
    """An instance of `kind`, from the hyperparameters in the checkpoint or else the file, and the overrides.

    `trusted` says that the user has allowed the file to run code.
    """
    keys: Any = kind
    unwrap_hyperparameters(checkpoint)
    saved = checkpoint.get(keys.CHECKPOINT_HYPER_PARAMS_KEY, {}) if hparams_file is None else _read(hparams_file)
    saved = vars(saved) if isinstance(saved, Namespace) else saved
    if objects := checkpoint.get(_objects_key(kind), {}):
        saved = {**saved, **objects}
    if from_cli := recipes.MARK in saved:
        kind = recipes.named_subclass(kind, saved.get(recipes.OWN_CLASS))
        saved = {key: saved[key] for key in saved if key not in (recipes.MARK, recipes.OWN_CLASS)}
    parameters, takes_any = _parameters(kind)
    if from_cli:
        used = {key: saved[key] for key in saved if key not in overrides and (takes_any or key in parameters)}
        saved = {**saved, **recipes.built_arguments(kind, used, trusted)}
    holder = checkpoint.get(keys.CHECKPOINT_HYPER_PARAMS_NAME)
    if holder not in parameters:
        holder = None
    left_out = [name for name in checkpoint.get(_left_out_key(kind), ()) if name not in objects]
    needed = [name for name in left_out if holder or takes_any or name in parameters]
    if holder not in overrides and (missing := [name for name in needed if name not in overrides]):
        raise MisconfigurationException(
            f"{kind.__name__}'s hyperparameters {missing} aren't in the checkpoint, since they weren't plain data. "
            f"Pass them: load_from_checkpoint(path, {', '.join(f'{name}=...' for name in missing)})."
        )
    inside = {key: value for key, value in overrides.items() if holder and (key in saved or key in left_out)}
    if holder is None:
        arguments = {key: saved[key] for key in saved if takes_any or key in parameters}
    else:
        arguments = {key: saved[key] for key in saved if key in parameters}
        namespace = checkpoint.get(keys.CHECKPOINT_HYPER_PARAMS_TYPE) == "namespace"
        arguments[holder] = _holder(saved, inside, namespace)
    for key, value in overrides.items():
        if key in parameters or (takes_any and key not in inside):
            arguments[key] = value
        elif key not in inside:
            warnings.warn(
                f"{key}= is ignored, since {kind.__name__}.__init__ takes no such argument."
                f"{nearest(key, [*parameters, *map(str, saved)])}",
                stacklevel=3,
            )
    try:
        return kind(**arguments)
    except TypeError as error:
        if absent := [name for name, required in parameters.items() if required and name not in arguments]:
            add_note(error, f"The checkpoint doesn't hold {absent}. Pass them to load_from_checkpoint by name.")
        raise


def _objects_key(owner: Any) -> str:
    return f"{owner.CHECKPOINT_HYPER_PARAMS_KEY}_objects"


def _left_out_key(owner: Any) -> str:
    return f"{owner.CHECKPOINT_HYPER_PARAMS_KEY}_left_out"


def _parameters(kind: type[Any]) -> tuple[dict[str, bool], bool]:
    """Whether each named parameter of `__init__` is required, and whether any other name is taken too."""
    parameters = list(inspect.signature(kind.__init__).parameters.values())[1:]
    named = [each for each in parameters if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)]
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters)
    return {each.name: each.default is each.empty for each in named}, takes_any


def _holder(saved: Mapping[str, Any], changes: dict[str, Any], namespace: bool) -> Any:
    """The one argument that holds all hyperparameters, of the kind that it was."""
    if is_omegaconf(saved):
        from omegaconf import OmegaConf

        return OmegaConf.merge(saved, changes) if changes else saved
    values = {**saved, **changes}
    return Namespace(**values) if namespace else AttributeDict(values)


def _read(path: Any) -> Mapping[str, Any]:
    extension = str(path).rpartition(".")[2].lower()
    if extension not in ("csv", "yaml", "yml"):
        raise MisconfigurationException(f"hparams_file={str(path)!r} isn't of a known kind. Give a .yaml or .csv file.")
    return load_hparams_from_tags_csv(path) if extension == "csv" else load_hparams_from_yaml(path)
