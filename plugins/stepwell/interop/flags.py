"""Lightning's strategies, profilers and plugins, as values of the trainer's flags."""

from __future__ import annotations

from typing import Any

from stepwell.interop.kinds import is_a, lightning_bases
from stepwell.strategies import SingleDevice
from stepwell_runtime.api import MisconfigurationException

_NOT_IN_DDP = (
    "accelerator",
    "parallel_devices",
    "cluster_environment",
    "_checkpoint_io",
    "_precision_plugin",
    "_ddp_comm_hook",
    "_ddp_comm_wrapper",
    "_model_averaging_period",
)


def strategy(flag: Any) -> Any:
    if not is_a(flag, "Strategy"):
        return flag
    name = _own_name(flag)
    if name == "SingleDeviceStrategy":
        return SingleDevice(flag.root_device)
    if name != "DDPStrategy":
        raise MisconfigurationException(
            f"strategy={type(flag).__name__}(...) is Lightning's, of which only DDPStrategy and SingleDeviceStrategy "
            "themselves are translated. Give 'ddp', 'fsdp', or DDP(...) or FSDP(...) from stepwell.distributed."
        )
    for option in _NOT_IN_DDP:
        if getattr(flag, option, None) is not None:
            raise MisconfigurationException(
                f"DDPStrategy({option.lstrip('_')}=...) isn't supported. Leave it out: the trainer's accelerator, "
                "devices and precision choose those, and a launcher is found by itself."
            )
    from stepwell.distributed import DDP

    timeout = {} if flag._timeout is None else {"timeout": flag._timeout}
    backend = flag._process_group_backend
    return DDP(start_method=flag._start_method, process_group_backend=backend, **timeout, **flag._ddp_kwargs)


def profiler(flag: Any) -> Any:
    if not is_a(flag, "Profiler"):
        return flag
    from stepwell import profilers

    name = _own_name(flag)
    if name == "PassThroughProfiler":
        return None
    if name == "SimpleProfiler":
        return profilers.SimpleProfiler(flag.dirpath, flag.filename)
    if name == "AdvancedProfiler" and not getattr(flag, "dump_stats", False):
        return profilers.AdvancedProfiler(flag.dirpath, flag.filename, flag.line_count_restriction)
    raise MisconfigurationException(
        f"profiler={type(flag).__name__}(...) is Lightning's, and can't be translated with all its options. "
        "Give 'simple', 'advanced' or 'pytorch', or a profiler from stepwell.profilers."
    )


def refuse_plugins(plugins: list[Any]) -> None:
    for each in plugins:
        if lightning_bases(type(each)):
            raise MisconfigurationException(
                f"plugins holds Lightning's {type(each).__name__}, which only Lightning's Trainer can use. Leave it "
                "out: precision is a flag, Slurm and torchrun are found by themselves, and paths may be fsspec URLs."
            )


def _own_name(value: Any) -> str | None:
    """`None` for a user's subclass, whose overrides a translation would drop."""
    kind = type(value)
    return kind.__name__ if kind in lightning_bases(kind).values() else None
