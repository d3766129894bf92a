"""Writing a run's outputs so that a subscriber to "output_error" can decide what a failure means."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from stepwell_runtime.api import MisconfigurationException, Runtime


def attempt(
    runtime: Runtime,
    output: str,
    source: str,
    work: Callable[[], Any],
    again: Callable[[], Any] | None = None,
    errors: type[Exception] = Exception,
) -> bool:
    """Calls `work`, and for each retry `again` if there is one. False if a subscriber has had it dropped."""
    number = 1
    while True:
        try:
            (work if number == 1 else again or work)()
            break
        except (MisconfigurationException, Warning):  # The user's own mistake, or a warning that was made an error.
            raise
        except errors as error:
            event = runtime.bus.send("output_error", output=output, source=source, error=error, attempt=number)
            if event.action == "drop":
                return False
            if event.action != "retry":
                raise
        number += 1
    if number > 1:
        runtime.bus.send("output_error", output=output, source=source, attempt=number)
    return True
