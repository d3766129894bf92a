"""A stand-in for a logger, in runs that must write nothing."""

from __future__ import annotations

from typing import Any


class Silent:
    """Takes any call, so that `self.logger.experiment.add_image(...)` does nothing. It's false, as `None` is."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self

    def __getitem__(self, key: Any) -> Any:
        return self

    def __setitem__(self, key: Any, value: Any) -> None:
        pass

    def __iter__(self) -> Any:
        return iter(())  # Python would otherwise iterate through `__getitem__`, for ever.

    def __bool__(self) -> bool:
        return False
