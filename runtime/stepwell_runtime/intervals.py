"""Intervals that are given in updates or in time, as "100 steps" and "10min" are."""

from __future__ import annotations

import math
import re
from datetime import timedelta
from typing import Any, NamedTuple

from stepwell_runtime.errors import MisconfigurationException

_SECONDS = {
    **dict.fromkeys(("ms", "millisecond", "milliseconds"), 0.001),
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600),
    **dict.fromkeys(("d", "day", "days"), 86400),
}
_STEPS = ("step", "steps", "update", "updates")
_INTERVAL = re.compile(r"([0-9][0-9_]{0,20}(?:\.[0-9]{1,20})?(?:e[0-9]{1,2})?)?\s*([a-z]+)")


class Steps(NamedTuple):
    """So many updates, as `global_step` counts them."""

    count: int  # type: ignore[assignment]


class Seconds(NamedTuple):
    length: float


def parse(name: str, value: Any) -> Steps | Seconds | None:
    """`None` if `value` is neither text nor a `timedelta`."""
    if isinstance(value, timedelta):
        number, unit = value.total_seconds(), "s"
    elif not isinstance(value, str):
        return None
    elif found := _INTERVAL.fullmatch(value.strip().lower()):
        number, unit = float((found[1] or "1").replace("_", "")), found[2]
    else:
        number, unit = math.nan, ""
    if unit in _STEPS and number >= 1 and number.is_integer():
        return Steps(int(number))
    if unit in _SECONDS and number > 0:
        return Seconds(number * _SECONDS[unit])
    raise MisconfigurationException(
        f"{name}={value!r} is no interval. Give updates, as in '100 steps', or a time above 0, as in '30s', '10min', "
        "'2h' or a timedelta."
    )
