"""cProfile, kept apart for each machine and handler."""

from __future__ import annotations

import cProfile
import io
import pstats
from typing import Any

from stepwell.display.text import printable
from stepwell.profilers.simple import SimpleProfiler
from stepwell.storage import PathLike
from stepwell_runtime.api import limits

_MOST_SECTIONS = 8


class AdvancedProfiler(SimpleProfiler):
    """Adds to the simple report the Python functions that the slowest machines and handlers spent their own time in.

    Args:
        line_count_restriction: how many functions to list for each, or as a float which fraction of them.
    """

    def __init__(
        self, dirpath: PathLike | None = None, filename: str | None = None, line_count_restriction: int | float = 15
    ) -> None:
        super().__init__(dirpath, filename)
        self.line_count_restriction = limits.count_or_fraction("line_count_restriction", line_count_restriction)
        self._profiles: dict[str, cProfile.Profile] = {}
        self._running: cProfile.Profile | None = None
        self._functions = ""

    def summary(self) -> str:
        return super().summary() + self._functions

    def _begin_run(self) -> None:
        self._functions = ""

    def _entered(self, name: str) -> None:
        self._switch(name)

    def _left(self) -> None:
        self._switch(self._open[-1].name if self._open else None)

    def _switch(self, name: str | None) -> None:
        if self._running is not None:
            self._running.disable()
            self._running = None
        if name is not None:
            self._running = self._profiles.get(name) or self._profiles.setdefault(name, cProfile.Profile())
            self._running.enable()

    def _end_run(self) -> None:
        timings = {**self.machines, **self.handlers}
        text = io.StringIO()
        for name in sorted(timings, key=lambda name: -timings[name].own)[:_MOST_SECTIONS]:
            text.write(f"\n\nFunctions in {printable(name)}\n")
            stats = pstats.Stats(self._profiles[name], stream=text).strip_dirs()
            stats.sort_stats("cumulative").print_stats(self.line_count_restriction)
        self._functions, self._profiles = text.getvalue().rstrip(), {}
        super()._end_run()

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_profiles": {}, "_running": None}
