"""Reading and setting a hyperparameter wherever the user keeps it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from stepwell_runtime.api import MisconfigurationException


def find(names: list[str], owners: list[Any], argument: str) -> str:
    """The first of `names` that one of the owners has, as an attribute or among its `hparams`."""
    for name in names:
        if any(hasattr(owner, name) or _in_hparams(owner, name) for owner in owners):
            return name
    raise MisconfigurationException(
        f"{' and '.join(type(owner).__name__ for owner in owners)}: there is no {' or '.join(map(repr, names))} to "
        f"tune, as an attribute or among the hparams. Add it and use it, or name yours with {argument}."
    )


def assign(name: str, owners: list[Any], value: Any) -> None:
    """Sets it in every place that has it, since any of them may be the one that is read."""
    for owner in owners:
        if _in_hparams(owner, name):
            owner.hparams[name] = value
        declared = getattr(type(owner), name, None)
        if hasattr(owner, name) and not (isinstance(declared, property) and declared.fset is None):
            setattr(owner, name, value)


def _in_hparams(owner: Any, name: str) -> bool:
    hparams = getattr(owner, "hparams", None)
    return isinstance(hparams, Mapping) and name in hparams
