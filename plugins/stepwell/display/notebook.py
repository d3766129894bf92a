"""Progress in a Jupyter notebook: one output of plain HTML, which is updated in place."""

from __future__ import annotations

import contextvars
import math
import multiprocessing
import secrets
import sys
from functools import partial
from html import escape
from typing import Any

from stepwell.display.screens import Progress, as_line, spelled

_GRID = (
    "display:grid;grid-template-columns:max-content minmax(4em,20em) auto;gap:0.2em 1em;align-items:center;"
    "font-variant-numeric:tabular-nums"
)


def kernel_shell() -> Any:
    """IPython's shell if this process is a Jupyter kernel, or else `None`. IPython is never imported for this."""
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    # A forked rank has a copy of the shell, from which only printed text gets through.
    return shell if hasattr(shell, "kernel") and multiprocessing.parent_process() is None else None


class Cell:
    """Drawn by the thread that trains, in the cell that began the run."""

    interval = interval_at_end = 0.25

    def __init__(self, shell: Any) -> None:
        self._publish = partial(shell.display_pub.publish, transient={"display_id": secrets.token_hex(8)})
        self._shown = False

    def draw(self, passes: list[Progress], metrics: dict[str, Any]) -> None:
        data = {"text/html": _html(passes, metrics), "text/plain": as_line(passes, metrics)}
        if self._shown:
            # An empty context sends it as part of the cell that runs now, the only one that nbconvert listens to.
            # The id still leads it to the right output.
            contextvars.Context().run(self._publish, data, update=True)
        else:
            self._publish(data)
            self._shown = True

    def close(self) -> None:
        pass


def _html(passes: list[Progress], metrics: dict[str, Any]) -> str:
    parts = []
    for each in passes:
        filled = "" if each.total == math.inf else f' value="{each.done}" max="{max(int(each.total), 1)}"'
        bar = f'<progress{filled} style="width:100%"></progress>'
        parts.append(f"<b>{escape(each.title)}</b>{bar}{_text(each.figures())}")
    # The classes keep MathJax away from a name with dollar signs.
    grid = f'<div style="{_GRID}">{"".join(parts)}</div>'
    return f'<div class="tex2jax_ignore mathjax_ignore">{grid}{_text(spelled(metrics))}</div>'


def _text(text: str) -> str:
    return f'<div style="white-space:pre-wrap">{escape(text)}</div>'
