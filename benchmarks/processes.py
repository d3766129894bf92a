"""The rows that need a process of their own: the time to import, and peak memory.

The processes import a byte-compiled copy of Stepwell, as pip would leave it, since torch is byte-compiled too.
"""

import compileall
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from measure import at_most, heading, line, ratio, take_turns

# Both times are from one process, so they are taken under the same load.
IMPORT = """
import gc, time
began = time.perf_counter()
import torch
between, marks = time.perf_counter(), []
gc.callbacks.append(lambda phase, info: info["generation"] == 2 and marks.append(time.perf_counter()))
import stepwell
stepwell.Trainer()
print(between - began, time.perf_counter() - began, sum(marks[1::2]) - sum(marks[::2]))
"""

# The hand-written loop must not pay for Stepwell, so the example's class gets a plain base.
WITHOUT_STEPWELL = """
import sys, types, torch

class Module(torch.nn.Module):
    device = "cpu"

    def save_hyperparameters(self):
        self.hparams = types.SimpleNamespace(**sys._getframe(1).f_locals)

sys.modules["stepwell"] = types.ModuleType("stepwell")
sys.modules["stepwell"].Module = Module
"""

WITHOUT_TENSORBOARD = "import sys; sys.modules['tensorboard'] = None"

# ru_maxrss would count the parent, whose peak a child inherits.
PEAK = """
import pathlib, real, torch
torch.set_num_threads(1)
real.turn(real.transformer, *{arguments})
print(int(pathlib.Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024 / 1e6)
"""


@contextmanager
def installed() -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        for name in ("stepwell", "stepwell_runtime"):
            shutil.copytree(Path(find_spec(name).origin).parent, Path(folder, name))
        compileall.compile_dir(folder, quiet=1)
        yield folder


def numbers_from(code: str, folder: str) -> list[float]:
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parent.resolve())}
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=folder, env=environment, text=True)
    return [float(word) for word in printed.split()]


def importing(options) -> None:
    rounds = options.rounds or 7
    with installed() as folder:
        alone, both, collecting = zip(*(numbers_from(IMPORT, folder) for _ in range(rounds)), strict=True)
    heading(f"Importing: {rounds} processes")
    line("import torch", f"{statistics.median(alone):.2f} s")
    found = ratio(both, alone)
    line("and import stepwell, Trainer()", found.text(), at_most(found, 1.10))
    # Such a pass goes through all of torch's objects, and falls on whoever allocates next.
    rest = [whole - part for whole, part in zip(both, collecting, strict=True)]
    line("  less full garbage collections", ratio(rest, alone).text())


def memory(options) -> None:
    rounds, updates = options.rounds or 1, 3 if options.smoke else 12
    heading(f"Peak resident memory of the transformer example, whole process: {updates} updates, {rounds} round(s)")
    if sys.platform != "linux":
        line("not measured", "it is read from Linux's /proc")
        return
    large = 1 if options.smoke else 400
    with installed() as folder:
        for name, megabytes, save_every in (("as it is", 0, None), (f"saving {large} MB", large, updates // 2 + 1)):
            hand, ours = (PEAK.format(arguments=(each, updates, megabytes, save_every)) for each in (False, True))
            codes = {"hand": WITHOUT_STEPWELL + hand, name: ours}
            if not megabytes:
                codes["  if TensorBoard isn't installed"] = WITHOUT_TENSORBOARD + ours
            found = take_turns({key: partial(numbers_from, code, folder) for key, code in codes.items()}, rounds)
            peaks = {key: [peak for (peak,) in each] for key, each in found.items()}
            baseline = peaks.pop("hand")
            for key, each in peaks.items():
                times = ratio([peak - megabytes for peak in each], baseline)
                figure = f"{statistics.median(each):.0f} MB against {statistics.median(baseline):.0f} MB: "
                figure += f"{times.median:.3f}×" + (" and one copy" if megabytes else "")
                line(key, figure, *([at_most(times, 1.02)] if key == name else []))
