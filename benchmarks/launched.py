"""The row of `stepwell run`: one Lightning script, with Lightning's default logger and bar, started in both ways."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from measure import heading, line, ratio, take_turns
from processes import installed

SCRIPT = """
import sys, time
import lightning, torch

torch.set_num_threads(1)
torch.manual_seed(0)
WARM_UP, steps, moments = 20, int(sys.argv[1]), []


class Tiny(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(32, 2)

    def training_step(self, batch, batch_idx):
        moments.append(time.perf_counter())
        loss = torch.nn.functional.mse_loss(self.layer(batch[0]), batch[1])
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


class Batches:
    def __init__(self, count):
        self.batches = list(zip(torch.randn(count, 8, 32), torch.randn(count, 8, 2)))

    def __len__(self):
        return len(self.batches)

    def __iter__(self):
        return iter(self.batches)


module = Tiny()
lightning.Trainer(max_epochs=1, accelerator="cpu").fit(module, Batches(WARM_UP + steps + 1))
print("\\nresult", (moments[-1] - moments[WARM_UP]) / steps, module.layer.weight.tolist())
"""


def start(launcher: list[str], steps: int, packages: str) -> tuple[float, float, str]:
    """The seconds of a step and of the whole process, and the weights."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "train.py").write_text(SCRIPT)
        environment = {**os.environ, "PYTHONPATH": packages, "STEPWELL_STATE_DIR": f"{folder}/state"}
        command, began = [sys.executable, *launcher, "train.py", str(steps)], time.perf_counter()
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, check=False)
        whole = time.perf_counter() - began
    if done.returncode:
        raise RuntimeError(done.stderr)
    step, weights = done.stdout.rpartition("\nresult ")[2].split(maxsplit=1)
    return float(step), whole, weights


def tiny_module(options) -> None:
    rounds, steps = options.rounds or 5, 30 if options.smoke else 10_000
    heading(f"A tiny LightningModule with the default logger and bar: {steps} steps, {rounds} round(s)")
    if options.alone or not find_spec("lightning"):
        line("not measured", "it needs Lightning")
        return
    with installed() as packages:
        ways = {"python": [], "stepwell run": ["-m", "stepwell", "run"]}
        found = take_turns({name: partial(start, words, steps, packages) for name, words in ways.items()}, rounds)
    (their_steps, their_wholes, theirs), (our_steps, our_wholes, ours) = (
        zip(*each, strict=True) for each in found.values()
    )
    if ours != theirs:
        raise RuntimeError("The script ended on other weights under stepwell run than under python.")
    line("a step under python", f"{statistics.median(their_steps) * 1e3:.2f} ms")
    speed = ratio(their_steps, our_steps)
    line("stepwell run, times as fast", speed.text(), ("at least 2.00×", speed.median >= 2))
    line("  with imports and set-up", ratio(their_wholes, our_wholes).text())
