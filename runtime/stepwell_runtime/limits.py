"""Checking the numbers that limit a run."""

from __future__ import annotations

import math
import operator
from collections.abc import Mapping
from typing import Any

from stepwell_runtime.errors import MisconfigurationException


def int_if_whole(value: Any) -> Any:
    """A float without a fractional part as an `int`, and anything else as it is."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def whole_number(name: str, value: Any, least: int, meaning: str = "") -> int:
    """`value` as an `int`, if it is a whole number from `least` up. It may be written as a float, such as 1e4."""
    number = int_if_whole(value)
    if isinstance(number, bool) or not hasattr(number, "__index__") or operator.index(number) < least:
        raise MisconfigurationException(f"{name}={value!r} is not allowed. Give an int from {least} up{meaning}.")
    return operator.index(number)


def maximum(name: str, value: Any) -> int | None:
    return None if value is None else whole_number(name, value, -1, ", where -1 means no limit")


def minimum(name: str, value: Any) -> int | None:
    return None if value is None else whole_number(name, value, 0)


def reached(count: int, limit: int | None) -> bool:
    return limit is not None and 0 <= limit <= count


def count_or_fraction(name: str, value: Any, least: int = 0) -> int | float:
    """A number of batches, as an `int`, or a fraction of them, as a `float`. `None` is all."""
    if value is None:
        return 1.0
    if isinstance(value, float) and 0 <= value <= 1 and (value > 0 or least == 0):
        return value
    return whole_number(name, value, least, " for a number of batches, or a float up to 1.0 for a fraction")


def batches_within(name: str, limit: int | float, length: int | None) -> int | float:
    """How many batches a `limit_*` leaves of a loader's `length`. Infinite if neither is known."""
    if isinstance(limit, int):
        return limit if length is None else min(limit, length)
    if length is not None:
        return int(length * limit)
    if limit in (0.0, 1.0):
        return math.inf if limit else 0
    raise MisconfigurationException(
        f"{name}={limit} is a fraction of the loader, but the loader has no length. "
        f"Give a number of batches, such as {name}=100."
    )


def accumulation(value: Any) -> int | dict[int, int]:
    if not isinstance(value, Mapping):
        return whole_number("accumulate_grad_batches", 1 if value is None else value, 1, ", or {first_epoch: int}")
    return {
        whole_number("An epoch in accumulate_grad_batches", epoch, 0): whole_number(
            f"accumulate_grad_batches[{epoch}]", batches, 1
        )
        for epoch, batches in value.items()
    }


def accumulation_at(schedule: int | Mapping[int, int], epoch: int) -> int:
    """The number of batches in a window during `epoch`."""
    if not isinstance(schedule, Mapping):
        return schedule
    begun = [first for first in schedule if first <= epoch]
    return schedule[max(begun)] if begun else 1


def switch(name: str, value: Any) -> bool:
    if value is not None and not isinstance(value, bool):
        raise MisconfigurationException(f"{name}={value!r} is not allowed. Give True or False.")
    return bool(value)
