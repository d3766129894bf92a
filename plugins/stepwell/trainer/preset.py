"""Which callbacks, loggers and device plugins a trainer's flags stand for."""

from __future__ import annotations

import math
import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from stepwell.callbacks import Timer
from stepwell.history.plugin import History
from stepwell.hooks import Callback
from stepwell.interop import flags as lightning
from stepwell.interop.kinds import stands_for
from stepwell.loggers.plugin import default_logger
from stepwell.recovery import AutoSave
from stepwell.strategies import LossScaling, MixedPrecision, Precision, SingleDevice, Strategy
from stepwell.strategies.choice import Choice, choose, ddp_options
from stepwell.strategies.precision import precision_for
from stepwell.trainer.legacy_flags import DeviceFlags
from stepwell_runtime.api import MisconfigurationException, limits

_Plugin = TypeVar("_Plugin")


def listed(value: Any) -> list[Any]:
    """One thing, several or `None`, as a new list."""
    if value is None:
        return []
    # A MagicMock is iterable, but unlike a collection it is also callable.
    several = isinstance(value, Iterable) and not (isinstance(value, str | Mapping) or callable(value))
    return list(value) if several else [value]


def switch(name: str, value: Any, default: bool) -> bool:
    return default if value is None else limits.switch(name, value)


def switch_or_name(name: str, value: Any) -> bool | str:
    return value if isinstance(value, str) else limits.switch(name, value)


def switch_or_seconds(name: str, value: Any, default: bool) -> bool | float:
    if value is None or isinstance(value, bool):
        return switch(name, value, default)
    if not isinstance(value, int | float) or not 0 < value < math.inf:
        raise MisconfigurationException(f"{name}={value!r} is not allowed. Give True, False, or seconds above 0.")
    return value


def interval(name: str, value: Any) -> int | None:
    return None if value is None else limits.whole_number(name, value, 1)


def root_dir(flag: Any) -> str:
    if not isinstance(flag, str | os.PathLike | None):
        raise MisconfigurationException(f"default_root_dir={flag!r} isn't a folder. Give a path or a URL.")
    folder = os.fspath(flag or ".")
    return folder if "://" in folder else os.path.abspath(os.path.expanduser(folder))


def refuse_beside_barebones(**flags: Any) -> None:
    for name, value in flags.items():
        if value:
            raise MisconfigurationException(
                f"barebones=True turns off what {name}={value!r} asks for. Leave out one of them."
            )


def loggers(flag: Any, root: str) -> list[Any]:
    if flag is None or flag is True:
        return [default_logger(root)]
    found = [] if flag is False else listed(flag)
    for each in found:
        if isinstance(each, type) or not callable(getattr(each, "log_metrics", None)):
            raise MisconfigurationException(
                f"logger={each!r} isn't a logger. Give one such as CSVLogger('logs'), a list of them, or False."
            )
    return found


def add_default(callbacks: list[Any], kind: type, make: Callable[[], Callback], flag: str, enabled: bool) -> None:
    """Adds a built-in callback that `flag` stands for, unless the user has given their own."""
    given = any(stands_for(each, kind) for each in callbacks)
    if given and not enabled:
        raise MisconfigurationException(
            f"{flag} is off, and callbacks holds a {kind.__name__}. Leave it out, or give {flag}=True."
        )
    if enabled and not given:
        callbacks.append(make())


def own_or(plugins: list[Any], kind: type[_Plugin]) -> _Plugin:
    """The user's plugin of this kind, or else a new one."""
    return next((each for each in plugins if isinstance(each, kind)), None) or kind()


def default_plugin(plugins: list[Any], kind: type, make: Callable[[], Any], flag: str, value: Any, usual: bool) -> Any:
    """The built-in plugin that `flag` stands for. `None` if it's off, or if the user has given their own."""
    if not any(isinstance(each, kind) for each in plugins):
        return make() if (usual if value is None else value) else None
    if value is not None and value is not True:
        raise MisconfigurationException(
            f"{flag}={value!r} contradicts the {kind.__name__} in plugins. Leave out one of them."
        )
    return None


def add_timer(callbacks: list[Any], max_time: Any) -> None:
    if max_time is None:
        return
    if any(stands_for(each, Timer) for each in callbacks):
        warnings.warn(f"{max_time=} gives way to the Timer among the callbacks. Give only one of them.", stacklevel=1)
        return
    try:
        callbacks.append(Timer(max_time))
    except MisconfigurationException as error:
        raise MisconfigurationException(f"max_time is not allowed: {error}") from None


def strategy(flags: DeviceFlags, plugins: list[Any]) -> Strategy:
    lightning.refuse_plugins(plugins)
    flags = flags._replace(strategy=lightning.strategy(flags.strategy))
    for each in plugins:
        if isinstance(each, Strategy):
            raise MisconfigurationException(f"plugins holds {each!r}. Pass it as strategy= instead.")
    if isinstance(flags.strategy, Strategy):
        from stepwell.distributed.base import Distributed

        if isinstance(flags.strategy, Distributed):
            return flags.strategy.on(_choice(flags._replace(strategy=flags.strategy.name)))
        own = flags.strategy.choice
        accelerator = own.devices[0].type if flags.accelerator == "auto" else flags.accelerator
        asked = choose(accelerator, len(own.devices) if flags.devices == "auto" else flags.devices)
        same_devices = asked.devices[0].type == own.devices[0].type and len(asked.devices) == len(own.devices)
        if not same_devices or flags.num_nodes not in (None, own.num_nodes):
            raise MisconfigurationException(
                f"strategy={flags.strategy!r} contradicts accelerator={flags.accelerator!r}, "
                f"devices={flags.devices!r} and num_nodes={flags.num_nodes}. Leave those three out."
            )
        return flags.strategy
    choice = _choice(flags)
    if choice.world_size == 1:
        return SingleDevice(choice.devices[0], name=choice.name)
    # Imported late, here and below, so that a run on one device doesn't pay for what it never uses.
    from stepwell.distributed import DDP, FSDP
    from stepwell.distributed.launching.environment import find_launcher
    from stepwell.distributed.launching.processes import is_interactive

    if choice.name == "fsdp":
        return FSDP().on(choice)
    if flags.strategy == "auto" and is_interactive() and find_launcher() is None:
        return strategy(flags._replace(strategy="ddp_notebook"), plugins)
    return DDP(**ddp_options(flags.strategy)).on(choice)


def _choice(flags: DeviceFlags) -> Choice:
    choice = choose(flags.accelerator, flags.devices, flags.strategy, flags.num_nodes or 1)
    named = str(flags.accelerator).partition(":")[2] or flags.devices != "auto" or flags.strategy != "auto"
    if choice.name == "single" and not named and os.environ.keys() & {"WORLD_SIZE", "SLURM_STEP_NUM_TASKS"}:
        from stepwell.distributed.launching.environment import follow_launcher

        choice = follow_launcher(choice)
    if choice.name == "single":
        return choice
    from stepwell.distributed.launching.environment import fit_to_launcher

    return fit_to_launcher(choice, devices_given=flags.devices != "auto", nodes_given=flags.num_nodes is not None)


def auto_save(root: str, world_size: int) -> AutoSave:
    if world_size == 1:
        return AutoSave(root)
    from stepwell.distributed.rank_checkpoints import RanksAutoSave

    return RanksAutoSave(root)


def history(flag: Any) -> History:
    plugin = History(None if flag is True else flag)
    plugin.without_logger = flag is True
    return plugin


def profiler(flag: Any) -> Any:
    if flag is None:
        return None
    from stepwell.profilers import make_profiler

    return make_profiler(lightning.profiler(flag))


def precision(flag: Any, chosen: Strategy, plugins: list[Any]) -> Precision:
    own = [each for each in plugins if isinstance(each, Precision)]
    if len(own) + (flag is not None) > 1:
        raise MisconfigurationException(
            f"precision={flag!r} and the plugins {[type(each).__name__ for each in own]} each set the precision. "
            "Give one only."
        )
    return own[0] if own else precision_for(32 if flag is None else flag, chosen.root_device)


def loss_scaling(chosen: Precision, plugins: list[Any]) -> LossScaling | None:
    """The default scaling, if the precision needs one and the user has given none."""
    needed = isinstance(chosen, MixedPrecision) and chosen.needs_scaling
    return LossScaling() if needed and not any(isinstance(each, LossScaling) for each in plugins) else None
