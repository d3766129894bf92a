"""Which devices and strategy the flags ask for, as data. Devices are counted here, and never opened."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from stepwell_runtime.api import MisconfigurationException, limits, nearest

#: The ways to say "ddp", each with the name that it's read back as and the options of `DDP` that it stands for.
_DDP: dict[str, tuple[str, dict[str, Any]]] = {
    "ddp": ("ddp", {}),
    "ddp_spawn": ("ddp_spawn", {"start_method": "spawn"}),
    "ddp_fork": ("ddp_spawn", {"start_method": "fork"}),
    "ddp_notebook": ("ddp_spawn", {"start_method": "fork"}),
}
_DDP |= {
    f"{spelling}_find_unused_parameters_{str(find).lower()}": (name, {**options, "find_unused_parameters": find})
    for spelling, (name, options) in _DDP.items()
    for find in (True, False)
}
_STRATEGIES = {"single": "single", "single_device": "single", "fsdp": "fsdp"} | {
    spelling: name for spelling, (name, _) in _DDP.items()
}
_ACCELERATORS = ("auto", "cpu", "gpu", "cuda", "mps")


@dataclass(frozen=True)
class Choice:
    """A strategy's name, and the device of each of one machine's processes."""

    name: str
    devices: tuple[torch.device, ...]
    num_nodes: int = 1

    @property
    def world_size(self) -> int:
        return len(self.devices) * self.num_nodes


def choose(accelerator: Any = "auto", devices: Any = "auto", strategy: Any = "auto", num_nodes: Any = 1) -> Choice:
    """What the four flags come to on this machine."""
    num_nodes = limits.whole_number("num_nodes", num_nodes, 1)
    chosen = _devices(accelerator, devices)
    processes = len(chosen) * num_nodes
    if strategy == "auto":
        return Choice("single" if processes == 1 else "ddp", chosen, num_nodes)
    if not isinstance(strategy, str) or strategy not in _STRATEGIES:
        raise MisconfigurationException(
            f"strategy={strategy!r} isn't supported. Give 'auto', 'single', 'ddp', 'ddp_spawn', 'ddp_fork', 'fsdp' "
            f"or a Strategy.{nearest(str(strategy), _STRATEGIES)}"
        )
    if _STRATEGIES[strategy] == "single" and processes > 1:
        if devices == "auto" and num_nodes == 1:
            return Choice("single", chosen[:1])
        raise MisconfigurationException(
            f"strategy={strategy!r} runs one process, and devices={devices!r} with num_nodes={num_nodes} asks for "
            f"{processes}. Give devices=1 and num_nodes=1, or strategy='ddp'."
        )
    return Choice(_STRATEGIES[strategy], chosen, num_nodes)


def ddp_options(strategy: str) -> dict[str, Any]:
    """The arguments of `DDP` that a strategy's name spells out."""
    return dict(_DDP[strategy][1]) if strategy in _DDP else {}


def count_devices(kind: str) -> int:
    """How many devices of a `torch.device` type this machine has."""
    if kind == "mps":
        return int(torch.backends.mps.is_available())
    count = getattr(getattr(torch, kind, None), "device_count", None)
    return 0 if count is None else int(count())


def device_indices(flag: str, value: Any, kind: str) -> list[int]:
    """The devices that a count, a list, -1 for all, or the same as text, stands for."""
    wanted = _read(flag, value)
    available = count_devices(kind)
    if wanted == -1:
        wanted = max(available, 1)
    if (wanted if isinstance(wanted, int) else max(wanted) + 1) > available:
        fix = f"Give indices below {available}, or a count up to it." if available else "Give accelerator='cpu'."
        raise MisconfigurationException(
            f"{flag}={value!r} asks for more {kind} devices than this machine's {available}. {fix}"
        )
    return list(range(wanted)) if isinstance(wanted, int) else wanted


def _devices(accelerator: Any, devices: Any) -> tuple[torch.device, ...]:
    device = _device(accelerator)
    if device.type == "cpu":
        count = 1 if devices == "auto" else _read("devices", devices)
        if not isinstance(count, int) or count < 1:
            raise MisconfigurationException(
                f"devices={devices!r} names accelerators, and this run is on the CPU. Give a number of processes."
            )
        return (torch.device("cpu"),) * count
    if not count_devices(device.type):
        raise MisconfigurationException(
            f"accelerator={accelerator!r} was asked for, and torch finds no such device on this machine. "
            "Give accelerator='cpu', or 'auto' to take what there is."
        )
    if device.index is None:
        indices = device_indices("devices", -1 if devices == "auto" else devices, device.type)
    elif devices in ("auto", 1):
        indices = device_indices("accelerator", [device.index], device.type)
    else:
        raise MisconfigurationException(
            f"accelerator={accelerator!r} names one device, so devices={devices!r} can't apply. "
            f"Give accelerator={device.type!r}, or leave devices out."
        )
    return tuple(torch.device(device.type, index) for index in indices)


def _device(accelerator: Any) -> torch.device:
    if accelerator in ("auto", "gpu"):
        lacking = "cpu" if accelerator == "auto" else "cuda"
        return torch.device(next((kind for kind in ("cuda", "mps") if count_devices(kind)), lacking))
    if isinstance(accelerator, str | torch.device):
        try:
            return torch.device(accelerator)
        except RuntimeError:
            pass
    raise MisconfigurationException(
        f"accelerator={accelerator!r} isn't supported. Give one of {_ACCELERATORS}, or another type of "
        f"torch.device.{nearest(str(accelerator), _ACCELERATORS)}"
    )


def _read(flag: str, value: Any) -> int | list[int]:
    wanted = value
    if isinstance(value, str):
        try:
            wanted = [int(part) for part in value.split(",") if part.strip()] if "," in value else int(value)
        except ValueError:
            wanted = None
    if _is_int(wanted) and (wanted >= 1 or wanted == -1):
        return int(wanted)
    indices = list(wanted) if isinstance(wanted, Sequence) else []
    if indices and all(_is_int(index) and index >= 0 for index in indices) and len(set(indices)) == len(indices):
        return [int(index) for index in indices]
    raise MisconfigurationException(
        f"{flag}={value!r} is not allowed. Give a count from 1, a list of different indices, or -1 for all."
    )


def _is_int(value: Any) -> bool:
    return hasattr(value, "__index__") and not isinstance(value, bool)
