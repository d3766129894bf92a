"""From the name in a config to the class."""

from __future__ import annotations

import inspect
import pkgutil
import sys
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from stepwell_runtime.api import MisconfigurationException, nearest

_LIGHTNING = ("lightning.pytorch", "pytorch_lightning")
_PLUGINS = ("strategies", "inspector", "journal", "watchdog", "recovery", "control", "profilers", "healing")
#: Where a name without a module is looked for.
_HOMES = {
    "optimizer": ("torch.optim",),
    "lr_scheduler": ("torch.optim.lr_scheduler",),
    "callbacks": ("stepwell.callbacks",),
    "logger": ("stepwell.loggers",),
    "strategy": ("stepwell.distributed", "stepwell.strategies"),
    "profiler": ("stepwell.profilers",),
    "plugins": tuple(f"stepwell.{each}" for each in _PLUGINS),
}
_LIGHTNING_HOMES = {"callbacks": "callbacks", "logger": "loggers"}
#: Lightning's classes that hold its own machinery, and ours that do their job.
_OURS = {"DDPStrategy": "DDP", "FSDPStrategy": "FSDP", "SingleDeviceStrategy": "SingleDevice"}


def find(name: Any, role: str, where: str) -> tuple[Any, str]:
    """The class, or the function that makes an object, and its full name. `role` is the key that it's given for."""
    if not isinstance(name, str) or not all(part.isidentifier() for part in name.split(".")):
        raise MisconfigurationException(f"{where}: {name!r} doesn't name a class. Write module.Class, for module.py.")
    module, _, last = name.rpartition(".")
    # LightningCLI's plateau scheduler only adds `monitor`, which a config here gives beside any scheduler.
    if module.startswith(_LIGHTNING) and (
        role in ("strategy", "profiler") or last == "ReduceLROnPlateau" or not find_spec(name.partition(".")[0])
    ):
        module = ""
    if not module:
        return _by_short_name(_OURS.get(last, last), role, where)
    found = _imported(name, where)
    if not callable(found):
        raise MisconfigurationException(f"{where}: {name} isn't a class.{nearest(last, _classes_in(found))}")
    return found, name


def _by_short_name(name: str, role: str, where: str) -> tuple[Any, str]:
    homes = list(_HOMES.get(role, ()))
    if role in _LIGHTNING_HOMES:
        homes += [f"{each}.{_LIGHTNING_HOMES[role]}" for each in _LIGHTNING if each in sys.modules]
    if role not in ("strategy", "profiler"):
        homes += [each for each, module in list(sys.modules.items()) if _is_the_users(module)]
    known: list[str] = []
    for home in homes:
        module = import_module(home)
        if name in (names := _classes_in(module)):
            return getattr(module, name), f"{home}.{name}"
        known += names
    raise MisconfigurationException(
        f"{where}: there is no class {name!r}.{nearest(name, known)} "
        f"Name one of your own with its module: module.{name}."
    )


def _is_the_users(module: Any) -> bool:
    """Whether it's a file or a package of the working directory, which is first on the path."""
    spec = getattr(module, "__dict__", {}).get("__spec__")
    if spec is None or not spec.origin or spec.name.startswith("stepwell"):
        return False
    return bool(
        spec.origin.replace("\\", "/").startswith(f"{sys.path[0]}/{spec.name.split('.')[0]}".replace("\\", "/"))
    )


def _classes_in(module: Any) -> list[str]:
    names = getattr(module, "__all__", None) or dir(module)
    return [each for each in names if not each.startswith("_") and inspect.isclass(getattr(module, each, None))]


def _imported(name: str, where: str) -> Any:
    parts = name.split(".")
    found = None
    for count, part in enumerate(parts, 1):
        path = ".".join(parts[:count])
        if count > 1 and hasattr(found, part):
            found = getattr(found, part)
            continue
        try:
            found = import_module(path)
        except ModuleNotFoundError as error:
            if error.name != path:
                raise  # The module is there, and lacks something that it imports.
            folders = sys.path[:1] if count == 1 else getattr(found, "__path__", [])
            known = [each.name for each in pkgutil.iter_modules(folders)]
            known += ["stepwell", "torch"] if count == 1 else _classes_in(found)
            problem = (
                f"there is no module {part!r} in {sys.path[0]}, and none is installed"
                if count == 1
                else f"{'.'.join(parts[: count - 1])} has no {part!r}"
            )
            raise MisconfigurationException(f"{where}: {problem}.{nearest(part, known)}") from None
    return found
