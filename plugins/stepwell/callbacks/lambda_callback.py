"""A callback made of functions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from stepwell.hooks import Callback
from stepwell_runtime.api import MisconfigurationException, nearest


class LambdaCallback(Callback):
    """Takes hooks by name: `LambdaCallback(on_train_end=lambda trainer, module: ...)`."""

    def __init__(self, **hooks: Callable[..., Any] | None) -> None:
        super().__init__()
        known = [name for name in dir(Callback) if name.startswith("on_") or name in ("setup", "teardown")]
        for name, function in hooks.items():
            if name not in known:
                raise MisconfigurationException(f"A callback has no hook {name!r}.{nearest(name, known)}")
            if function is not None and not callable(function):
                raise MisconfigurationException(f"{name}={function!r} isn't callable. Give a function, or None.")
            setattr(self, name, function)
