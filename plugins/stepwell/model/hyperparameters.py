"""`save_hyperparameters`: remembering what an object was built with."""

from __future__ import annotations

import copy
import dataclasses
import inspect
import warnings
from argparse import Namespace
from collections.abc import Iterable, Mapping, MutableMapping
from types import FrameType
from typing import Any

from stepwell.checkpoints import storable
from stepwell_runtime.api import MisconfigurationException, nearest


class AttributeDict(dict[str, Any]):
    """A dict whose items are attributes too."""

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(
                f"There is no hyperparameter {name!r}.{nearest(name, map(str, self))} "
                "Only those given to save_hyperparameters are kept."
            ) from None

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value

    def __delattr__(self, name: str) -> None:
        getattr(self, name)
        del self[name]

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *(key for key in self if isinstance(key, str))]


def is_omegaconf(value: Any) -> bool:
    """Whether `value` is a `DictConfig`, found without importing OmegaConf."""
    return isinstance(value, Mapping) and type(value).__module__.startswith("omegaconf.")


class HasHyperparameters:
    """What modules and data modules share. It needs no `__init__`, which a subclass may never call."""

    #: Whether a run gives the hyperparameters to its loggers.
    _log_hyperparams = False
    #: The parameter of `__init__` that took them all at once, if there was one, and whether it took a `Namespace`.
    _hparams_name = None
    _hparams_from_namespace = False

    def save_hyperparameters(
        self,
        *args: Any,
        ignore: Iterable[str] | str | None = None,
        frame: FrameType | None = None,
        logger: bool = True,
    ) -> None:
        """Keeps the arguments of `__init__`, those of subclasses included, in `hparams` and in checkpoints.

        Args:
            args: nothing for all arguments; their names; or one dict, `Namespace` or OmegaConf that holds them.
            ignore: the names to leave out.
            frame: where to begin looking for `__init__`, if not at the caller.
            logger: whether a run gives them to its loggers.
        """
        given = _init_arguments(self, frame or inspect.currentframe())
        ignored = {ignore} if isinstance(ignore, str) else set(ignore or ())
        if given is None and not args:
            warnings.warn(
                "save_hyperparameters() was called outside __init__, where it has no arguments to keep. "
                "Call it in __init__, or give it a dict.",
                stacklevel=2,
            )
        chosen = self._choose(args, given or {})
        if is_omegaconf(chosen) and (self.hparams is chosen or not self.hparams) and ignored.isdisjoint(chosen):
            vars(self)["_hparams"] = chosen  # Kept as it is, so that its interpolations stay alive.
        else:
            if is_omegaconf(self.hparams):  # It is the caller's own, and takes only some types.
                vars(self)["_hparams"] = AttributeDict(self.hparams.items())
            self.hparams.update({key: chosen[key] for key in chosen if key not in ignored})
            for key in ignored:  # A base class's call has kept this class's arguments too.
                self.hparams.pop(key, None)
        vars(self).update(_hparams_initial=_snapshot(self.hparams), _log_hyperparams=logger)

    @property
    def hparams(self) -> Any:
        """The hyperparameters, by key or by attribute. Changes to them go into later checkpoints."""
        return vars(self).setdefault("_hparams", AttributeDict())

    @property
    def hparams_initial(self) -> Any:
        """A copy of the hyperparameters as they were when `save_hyperparameters` was called."""
        return _snapshot(vars(self).get("_hparams_initial", {}))

    def _choose(self, args: tuple[Any, ...], given: dict[str, Any]) -> Mapping[str, Any]:
        names = [each for each in args if isinstance(each, str)]
        holders = [each for each in args if not isinstance(each, str)]
        for name in names:
            if name not in given:
                raise MisconfigurationException(
                    f"save_hyperparameters was given {name!r}, which isn't an argument of "
                    f"{type(self).__name__}.__init__.{nearest(name, given)} Name some of {list(given)}."
                )
        named = {name: given[name] for name in names}
        if not holders:
            return named if names else given
        holder = holders[0]
        if len(holders) > 1 or not isinstance(holder, Mapping | Namespace):
            raise MisconfigurationException(
                f"save_hyperparameters was given {', '.join(type(each).__name__ for each in holders)}. "
                "Give the arguments' names as text, or one dict, Namespace or OmegaConf dict."
            )
        parameter = next((name for name, value in given.items() if value is holder), None)
        if parameter is not None:
            vars(self).update(_hparams_name=parameter, _hparams_from_namespace=isinstance(holder, Namespace))
        values = vars(holder) if isinstance(holder, Namespace) else holder
        return {**values, **named} if named else values


def _init_arguments(owner: Any, frame: FrameType | None) -> dict[str, Any] | None:
    """The arguments of each `__init__` of `owner` that is running, the outermost's winning. `None` if none is."""
    found: dict[str, Any] | None = None
    while frame is not None:
        if frame.f_code.co_name == "__init__":
            names, _, keywords, values = inspect.getargvalues(frame)
            if names and values.get(names[0]) is owner:
                found = found or {}
                found.update({name: values[name] for name in names[1:] if name in values})
                found.update(values.get(keywords or "", {}))
        frame = frame.f_back
    if found is not None and dataclasses.is_dataclass(owner):
        # The generated `__init__` holds a sentinel where a default comes from a factory.
        found.update({each.name: getattr(owner, each.name) for each in dataclasses.fields(owner) if each.name in found})
    return found


def _snapshot(hparams: Mapping[str, Any]) -> MutableMapping[str, Any]:
    if is_omegaconf(hparams):
        copied: Any = copy.deepcopy(hparams)
        return copied  # type: ignore[no-any-return]
    # What isn't data, such as a backbone, may be huge or impossible to copy.
    return AttributeDict({key: copy.deepcopy(value) if storable(value) else value for key, value in hparams.items()})
