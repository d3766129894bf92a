"""Giving every rank every rank's value, in one round if they are small."""

from __future__ import annotations

import pickle
import struct
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from stepwell.distributed.launching.group import Group
from stepwell_runtime.api import DeadlockDetectedException

_LENGTH = struct.Struct("<Q")
_FIRST_ROUND_BYTES = 512
#: Python hears no signal while it waits inside torch.
_SLICE = timedelta(milliseconds=200)


def exchange(group: Group, value: Any, label: str, meanwhile: Callable[[float], None] | None = None) -> list[Any]:
    """Every rank's `value`. While it waits, it calls `meanwhile` with the seconds so far."""
    body = pickle.dumps((label, value))
    message = _LENGTH.pack(len(body)) + body
    received = _gather(group, message[:_FIRST_ROUND_BYTES], _FIRST_ROUND_BYTES, meanwhile)
    longest = _LENGTH.size + max(_LENGTH.unpack_from(each)[0] for each in received)
    if longest > _FIRST_ROUND_BYTES:
        received = _gather(group, message, longest, meanwhile)
    labels, values = zip(*(pickle.loads(each[_LENGTH.size :]) for each in received), strict=True)
    if other := next((rank for rank, each in enumerate(labels) if each != labels[0]), None):
        raise DeadlockDetectedException(
            f"Rank 0 is at {labels[0]!r} and rank {other} at {labels[other]!r}, so each would wait for the other for "
            "ever. All ranks must call all_gather, broadcast, barrier and manual_backward equally often. Mind that "
            "in an evaluation some ranks may have one batch more."
        )
    return list(values)


def _gather(group: Group, message: bytes, size: int, meanwhile: Callable[[float], None] | None) -> list[bytearray]:
    own = bytearray(message.ljust(size, b"\0"))
    received = [bytearray(size) for _ in range(group.size)]
    # gloo's thread isn't in inference mode, and couldn't write to tensors that were made in it.
    with torch.inference_mode(False):
        tensors = [torch.frombuffer(each, dtype=torch.uint8) for each in (own, *received)]
        work = dist.all_gather(tensors[1:], tensors[0], group.control, async_op=True)
        began = time.monotonic()
    while True:
        try:
            work.wait(_SLICE)
            return received
        except RuntimeError:
            if work.is_completed():
                work.wait()
                return received
        if meanwhile is not None:
            meanwhile(time.monotonic() - began)
