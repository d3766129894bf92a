"""What the command line hands to the process that runs the script."""

from __future__ import annotations

from dataclasses import dataclass

from stepwell.launcher.script import Command
from stepwell.remote.text import printable


@dataclass
class Request:
    record: str
    step: int | None
    pdb: bool
    from_start: bool
    command: Command
    #: The launcher's folder for the script if the run was under `stepwell run`, and whether that had `--heal`.
    store: str | None
    heal: bool


def tell(message: str) -> None:
    print(f"stepwell replay: {printable(message)}", flush=True)
