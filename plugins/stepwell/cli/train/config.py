"""A run's config with its classes found and its keys checked, and the objects that it stands for."""

from __future__ import annotations

import inspect
from functools import partial
from typing import Any

from torch.optim.lr_scheduler import ReduceLROnPlateau

from stepwell.cli.train import class_spec
from stepwell.cli.train.class_spec import SCHEDULING, Recipe
from stepwell.cli.train.layers import ARGUMENTS, CALL_OPTIONS, OBJECTS, Word, plain
from stepwell.strategies import seed_everything
from stepwell.trainer import Trainer
from stepwell.trainer.legacy_flags import UNSUPPORTED
from stepwell_runtime.api import MisconfigurationException

FLAGS = {name: each for name, each in inspect.signature(Trainer).parameters.items() if each.kind is each.KEYWORD_ONLY}
_PATHS = ("ckpt_path", "predictions", "default_root_dir", "resume_from_checkpoint")
#: The flags that take objects, and whether text given to them is a word of their own rather than a class.
OBJECT_FLAGS = {"callbacks": False, "plugins": False, "logger": False, "strategy": True, "profiler": True}


class Config:
    """`settings` are the result of `layers.read`."""

    def __init__(self, settings: dict[str, Any]) -> None:
        settings = dict(settings)
        self.seed = _seed(plain(settings.get("seed_everything", True)))
        self.options = {key: _value(key, settings.get(key)) for key in CALL_OPTIONS}
        for key, value in self.options.items():
            if not isinstance(value, (str if key in _PATHS else bool) | None):
                raise MisconfigurationException(
                    f"{key}: {value!r} is not allowed. Give {'a path' if key in _PATHS else 'true or false'}."
                )
        self.scheduling: dict[str, Any] = {}
        if isinstance(scheduler := settings.get("lr_scheduler"), dict):
            self.scheduling = {key: plain(scheduler[key]) for key in SCHEDULING if key in scheduler}
            settings["lr_scheduler"] = {key: value for key, value in scheduler.items() if key not in SCHEDULING}
        # The model comes first: what its module imports decides which short names there are.
        given = (key for key in OBJECTS if plain(settings.get(key)) not in (None, {}))
        self.objects = {key: Recipe(settings[key], key, key) for key in given}
        if "lr_scheduler" in self.objects and "optimizer" not in self.objects:
            raise MisconfigurationException(
                "lr_scheduler needs an optimizer in the config too. Add one, such as AdamW."
            )
        self.flags = _flags(settings.get("trainer", {}))

    def resolved(self) -> dict[str, Any]:
        """Every setting, as a config file would give it."""
        objects = {key: recipe.resolved() for key, recipe in self.objects.items()}
        if self.scheduling:
            objects["lr_scheduler"].setdefault(ARGUMENTS, {}).update(self.scheduling)
        defaults = {name: each.default for name, each in FLAGS.items()}
        return {
            "seed_everything": self.seed,
            **{key: objects.get(key) for key in OBJECTS},
            "trainer": {**defaults, **class_spec.resolved(self.flags)},
            **self.options,
        }

    def sow(self) -> None:
        if self.seed is not False:
            seed_everything(self.seed, verbose=False)

    def trainer(self) -> Trainer:
        try:
            flags = class_spec.built(self.flags)
        finally:
            self.sow()  # Or adding a callback that draws a number would change the model's first weights.
        try:
            return Trainer(**flags)
        except (MisconfigurationException, TypeError) as error:
            raise MisconfigurationException(f"trainer: {error}") from None

    def model_and_data(self) -> tuple[Any, Any]:
        model = self.objects["model"].build()
        data = self.objects["data"].build() if "data" in self.objects else None
        if "optimizer" in self.objects:
            model.configure_optimizers = partial(_optimizers, model, self.objects, self.scheduling)
        return model, data


def _optimizers(model: Any, objects: dict[str, Recipe], scheduling: dict[str, Any]) -> Any:
    optimizer = objects["optimizer"].build(model.parameters())
    if "lr_scheduler" not in objects:
        return optimizer
    scheduler = objects["lr_scheduler"].build(optimizer)
    if isinstance(scheduler, ReduceLROnPlateau) and not scheduling.get("monitor"):
        raise MisconfigurationException(
            f"{type(scheduler).__name__} needs a logged value to watch. Give it as --lr_scheduler.monitor=NAME."
        )
    return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, **scheduling}}


def _seed(given: Any) -> int | bool:
    if given is False or given is None:
        return False
    try:
        return seed_everything(None if given is True else given, verbose=False)
    except MisconfigurationException as error:
        raise MisconfigurationException(f"seed_everything: {error}") from None


def _value(key: str, given: Any) -> Any:
    return given.text if key in _PATHS and isinstance(given, Word) and given.value is not None else plain(given)


def _flags(given: Any) -> dict[str, Any]:
    if not isinstance(given, dict):
        raise MisconfigurationException(f"trainer must hold flags, such as 'max_epochs: 10', not {plain(given)!r}.")
    class_spec.check_keys([key for key in given if key not in UNSUPPORTED], FLAGS, "Trainer", "trainer")
    return {
        key: _objects(value, key, f"trainer.{key}") if key in OBJECT_FLAGS else _value(key, value)
        for key, value in given.items()
    }


def _objects(given: Any, flag: str, where: str) -> Any:
    if isinstance(given, list):
        return [_objects(each, flag, f"{where}.{at}") for at, each in enumerate(given)]
    names_a_class = isinstance(given, str) and (not OBJECT_FLAGS[flag] or "." in given or given[:1].isupper())
    return Recipe(given, flag, where) if names_a_class or isinstance(given, dict) else plain(given)
