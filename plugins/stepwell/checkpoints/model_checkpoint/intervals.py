"""Checking the arguments of `ModelCheckpoint` that say when it saves."""

from __future__ import annotations

from collections.abc import Mapping
from datetime import timedelta
from typing import Any

from stepwell_runtime.api import MisconfigurationException, whole_number

#: Lightning's arguments that we lack. Each is accepted at its default, which asks for nothing.
_UNSUPPORTED = {
    "period": "Give every_n_epochs instead.",
    "every_n_val_epochs": "Give every_n_epochs instead.",
    "save_on_exception": "The trainer's auto_save does that.",
}


def refuse_others(options: Mapping[str, Any]) -> None:
    for name, value in options.items():
        if name not in _UNSUPPORTED:
            raise TypeError(f"ModelCheckpoint() got an unexpected keyword argument {name!r}.")
        if value is not None and value is not False:
            raise MisconfigurationException(f"ModelCheckpoint({name}={value!r}) isn't supported. {_UNSUPPORTED[name]}")


def check_intervals(steps: Any, epochs: Any, time: Any) -> None:
    for name, value in (("every_n_train_steps", steps), ("every_n_epochs", epochs)):
        if value is not None:
            whole_number(name, value, 0, ", where 0 means never")
    if time is not None and not (isinstance(time, timedelta) and time >= timedelta()):
        raise MisconfigurationException(
            f"train_time_interval={time!r} isn't a length of time. Give one such as timedelta(minutes=10)."
        )
    if bool(steps) + bool(epochs) + (time is not None) > 1:
        raise MisconfigurationException(
            f"every_n_train_steps={steps}, every_n_epochs={epochs} and train_time_interval={time} exclude one another. "
            "Give one, and add a second ModelCheckpoint for another."
        )
