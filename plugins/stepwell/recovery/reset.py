"""`reset_on_resume`: going on from a checkpoint with some parts as the script makes them, and not as they were saved.

A checkpoint notes the option of the run that wrote it. A part is reset only if that differs from the present run's, so
a script that is requeued resets it once.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import Any

from stepwell.checkpoints.format import files
from stepwell.hooks.adapter import callbacks_of
from stepwell.hooks.saving import by_key
from stepwell_runtime.api import LoaderPosition, MisconfigurationException, Runtime, nearest

OPTIMIZATION = ("optimizer_settings", "lr_schedulers", "optimizers")
PARTS = (*OPTIMIZATION, "data", "callbacks")
_ONE_CALLBACK = "callbacks."

Option = str | Iterable[str] | Mapping[str, str | int] | None


def labels_of(option: Option) -> dict[str, str]:
    """The parts that `option` names, each with its label."""
    given: Any = [] if option is None else [option] if isinstance(option, str) else option
    labels = {}
    for part in given if isinstance(given, Iterable) else [given]:
        if part not in PARTS and not (isinstance(part, str) and re.fullmatch(r"callbacks\.\w.*", part)):
            raise MisconfigurationException(
                f"reset_on_resume has no part {part!r}. Give any of {', '.join(map(repr, PARTS))}, or one class of "
                f"callbacks as in 'callbacks.EarlyStopping'.{nearest(str(part), PARTS)}"
            )
        label = given[part] if isinstance(given, Mapping) else ""
        if type(label) not in (str, int):
            raise MisconfigurationException(
                f"reset_on_resume has the label {label!r} for {part!r}. Give text or a number, or a list of the parts."
            )
        labels[part] = str(label)
    return labels


def drop(runtime: Runtime, checkpoint: dict[str, Any], parts: set[str]) -> tuple[str, ...]:
    """Takes the callbacks' and the data's `parts` out of `checkpoint`, and returns where all of `parts` lie in it."""
    states = checkpoint.get("callbacks") or {}
    own = by_key(callbacks_of(runtime))
    keys = set(states) if "callbacks" in parts else set()
    for part in sorted(part for part in parts if part.startswith(_ONE_CALLBACK)):
        name = part.removeprefix(_ONE_CALLBACK)
        known = {key: {str(key), re.split(r"[{\[#]|\.on_save", str(key))[0]} for key in (*states, *own)}
        for key, callback in own.items():
            known[key].add(type(callback).__name__)
        if not (found := {key for key, names in known.items() if name in names}):
            classes = sorted({min(names, key=len) for names in known.values()})
            raise MisconfigurationException(
                f"reset_on_resume names {part!r}, and neither the trainer nor the checkpoint has such a callback. "
                f"Give one of {', '.join(classes) or 'the other parts'}."
            )
        keys |= found
    places = [f"['callbacks'][{key!r}]" for key in keys]
    for key in keys:
        states.pop(key, None)
    if "data" in parts:
        for key in ("datamodule", type(runtime.datamodule).__qualname__):
            checkpoint.pop(key, None)
            places.append(f"[{key!r}]")
        checkpoint.get(files.HEADER, {}).pop("data", None)  # So that other data than before is no surprise.
        if "position" in checkpoint:
            _rewind_loaders(checkpoint["position"]["data"]["feeds"].get("train", []))
            places.append("['position']['data']")
    if "optimizers" in parts:
        places.append("['optimizer_states']")
    if "lr_schedulers" in parts:
        places.append("['lr_schedulers']")
    return tuple(f"checkpoint{place}" for place in places)


def _rewind_loaders(feeds: list[dict[str, Any]]) -> None:
    """Each loader begins a new pass, while the epoch's batches count on, so that `"auto"` sees the run advance."""
    for feed in feeds:
        beginnings = [tuple(LoaderPosition()) for _ in feed["places"]]
        feed.update(places=beginnings, latest=beginnings, generators=[], division=None)
