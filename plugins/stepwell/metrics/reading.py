"""Bringing values off a device in one transfer, which others can join."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from stepwell_runtime.api import Event, Runtime, Sender

Wanted = tuple[Tensor, Callable[[list[float]], Any]]


class ReadingEvent(Event[Sender]):
    """The run is about to wait for its device. To read a tensor at no further wait, add `(tensor, function)`.

    The function is then called with the tensor's values, as a flat list.
    """

    __slots__ = ()
    wanted: list[Wanted]


def as_floats(runtime: Runtime, values: Mapping[str, Any]) -> dict[str, float]:
    found, wanted = dict(values), list[Wanted]()
    for key, value in values.items():
        if isinstance(value, Tensor) and not value.is_cpu:
            wanted.append((value, partial(_put, found, key)))
        else:
            found[key] = float(value)
    if wanted:
        read(runtime, wanted)
    return found


def read(runtime: Runtime, wanted: list[Wanted]) -> None:
    alike = defaultdict(list)
    for tensor, take in runtime.bus.send("reading", wanted=wanted).wanted:
        alike[tensor.device, tensor.dtype].append((tensor.detach().reshape(-1), take))
    for group in alike.values():
        values, at = torch.cat([tensor for tensor, _ in group]).cpu().tolist(), 0
        for tensor, take in group:
            take(values[at : (at := at + len(tensor))])


def _put(found: dict[str, Any], key: str, values: list[float]) -> None:
    found[key] = float(values[0])
