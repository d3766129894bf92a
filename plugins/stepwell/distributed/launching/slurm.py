"""What `srun` tells a task about its place in the job."""

from __future__ import annotations

import os
import re

from stepwell.distributed.launching.processes import is_interactive
from stepwell_runtime.api import MisconfigurationException

#: Slurm numbers the batch script and the interactive shell from here up.
_FIRST_SPECIAL_STEP = 0xFFFFFFF0
#: Below the ports that Linux hands to outgoing connections.
_PORTS = range(15000, 30000)


def tasks() -> int:
    """How many copies of this script `srun` has started. 1 in a batch script, in a shell, and outside Slurm."""
    step, count = _number("SLURM_STEP_ID"), _number("SLURM_STEP_NUM_TASKS")
    if step is None or step >= _FIRST_SPECIAL_STEP or _is_typed_in():
        return 1
    return count or 1


def _is_typed_in() -> bool:
    """Whether the task is a shell or a prompt, as with `srun -n4 --pty bash`, so that the others don't run this script.

    SLURM_PTY_PORT alone doesn't say so: every step that is started from such a shell inherits it. But only the first
    task of `--pty` has a terminal, and a shell at a terminal gives each command a process group of its own.
    """
    if "SLURM_PTY_PORT" not in os.environ or _number("SLURM_PROCID"):
        return False
    try:
        with open(f"/proc/{_number('SLURM_TASK_PID')}/stat") as file:
            group, _, terminal = map(int, file.read().rpartition(")")[2].split()[2:5])
    except OSError:  # A container may hide the task's process.
        return os.isatty(0)
    return terminal != 0 and (group != os.getpgrp() or is_interactive())


def tasks_per_node() -> int:
    """Reads Slurm's form, in which "4(x2)" is four tasks on each of two nodes."""
    text = os.environ.get("SLURM_STEP_TASKS_PER_NODE") or str(tasks())
    counts = {part.partition("(")[0] for part in text.split(",")}
    if len(counts) > 1:
        raise MisconfigurationException(
            f"srun has spread its tasks unevenly over the nodes ({text}), and every node needs the same number. "
            "Give srun --ntasks-per-node."
        )
    return int(counts.pop())


def first_host(nodes: str) -> str:
    """The first name in a list such as "rack[1-2]-gpu[07-09,12],login"."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).partition(",")[0].strip()


def port() -> int:
    """A port that all of this step's tasks agree on, and that differs from those of its neighbours on a node."""
    job = _number("SLURM_JOB_ID") or 0
    step = _number("SLURM_STEP_ID") or 0
    # A prime that is far from a multiple of the range keeps one job's later steps from the next jobs' first.
    return _PORTS[(job + 7919 * step) % len(_PORTS)]


def _number(name: str) -> int | None:
    text = os.environ.get(name, "")
    return int(text) if text.isdecimal() else None
