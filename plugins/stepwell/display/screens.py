"""Two ways to show progress: bars that are redrawn on a terminal, and occasional lines anywhere else."""

from __future__ import annotations

import math
import os
import sys
from contextlib import suppress
from typing import Any, NamedTuple

from stepwell.display.text import printable, write


class Progress(NamedTuple):
    """One pass, at one moment."""

    title: str
    done: int
    total: float
    #: Batches per second, or 0 while that isn't known.
    rate: float

    def figures(self) -> str:
        parts = [f"{self.done}/{'?' if self.total == math.inf else int(self.total)}"]
        if self.rate:
            parts.append(f"{self.rate:,.1f} it/s" if self.rate >= 1 else f"{1 / self.rate:.1f} s/it")
            if self.done < self.total < math.inf:
                minutes, seconds = divmod(math.ceil((self.total - self.done) / self.rate), 60)
                parts.append(f"{minutes // 60}:{minutes % 60:02}:{seconds:02} left")
        return "  ".join(parts)


def spelled(metrics: dict[str, Any]) -> str:
    return "  ".join(
        printable(f"{key}={value:.4g}" if isinstance(value, float) else f"{key}={value}")
        for key, value in metrics.items()
    )


def as_line(passes: list[Progress], metrics: dict[str, Any]) -> str:
    return "  ".join([*(f"{each.title}: {each.figures()}" for each in passes), spelled(metrics)]).rstrip()


class Lines:
    """For log files: no escape codes, and few lines."""

    #: The least time between two drawings, in seconds: within a pass, and at the end of one.
    interval, interval_at_end = 30.0, 5.0

    def __init__(self) -> None:
        self._last = ""

    def draw(self, passes: list[Progress], metrics: dict[str, Any]) -> None:
        text = as_line(passes, metrics)
        if text != self._last:
            write(text)
        self._last = text

    def close(self) -> None:
        pass


class Bars:
    """Drawn by the thread that trains. While they are up, what is printed appears above them."""

    interval = interval_at_end = 0.1

    def __init__(self) -> None:
        from rich.console import Console
        from rich.live import Live

        self._live = Live(console=Console(highlight=False, markup=False, emoji=False), auto_refresh=False)
        self._live.start()

    def draw(self, passes: list[Progress], metrics: dict[str, Any]) -> None:
        from rich.console import Group
        from rich.progress_bar import ProgressBar
        from rich.table import Table
        from rich.text import Text

        grid = Table.grid(padding=(0, 2))
        width = max(5, min(40, self._live.console.width - 62))
        for each in passes:
            bar = ProgressBar(None if each.total == math.inf else each.total, each.done, width)
            grid.add_row(Text(each.title, "bold", no_wrap=True), bar, Text(each.figures(), no_wrap=True))
        with suppress(OSError):  # The terminal has gone, and the run needn't.
            self._live.update(Group(grid, *[Text(spelled(metrics), "cyan")] * bool(metrics)), refresh=True)

    def close(self) -> None:
        with suppress(OSError):
            self._live.stop()


def open_screen() -> Lines | Bars:
    stream = sys.stdout
    # A stream that another run's bars have taken over has no room for these.
    taken = hasattr(stream, "rich_proxied_file")
    with suppress(AttributeError, ValueError):
        if stream.isatty() and not taken and os.environ.get("TERM") not in ("dumb", "unknown"):
            return Bars()
    return Lines()
