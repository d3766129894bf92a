"""Two processes, started by Lightning's own strategies."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

SCRIPT = """
import os, signal, sys
import lightning.pytorch as pl
from stepwell.lightning.unified import Trainer
from tests.lightning.project import build

class Seeding(pl.Callback):
    def setup(self, trainer, module, stage):
        pl.seed_everything(trainer.global_rank)

class Stopping(pl.Callback):
    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if trainer.global_rank == 1 and trainer.global_step == 2:
            os.kill(os.getpid(), signal.SIGTERM)

    def on_exception(self, trainer, module, exception):
        with open(f"stopped{trainer.global_rank}", "w") as file:
            file.write(f"{type(exception).__name__} {trainer.global_step}")
        trainer.strategy.barrier()

if __name__ == "__main__":
    strategy, *kinds = sys.argv[1:]
    for kind in kinds:
        flags = {"accelerator": "cpu", "devices": 2, "strategy": strategy, "accumulate_grad_batches": 2}
        callbacks = [Seeding(), *[Stopping()] * (kind == "stopping")]
        trainer, module = build(pl.Trainer if kind == "theirs" else Trainer, "cycling", callbacks=callbacks, **flags)
        trainer.fit(module)
        if trainer.is_global_zero:
            print("ended", [each.tolist() for each in module.parameters()], trainer.callback_metrics)
"""


def run(*arguments):
    Path("train.py").write_text(SCRIPT)
    path = os.pathsep.join([str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH", "")])
    command, environment = [sys.executable, "train.py", *arguments], {**os.environ, "PYTHONPATH": path}
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=False, timeout=250)


@pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn", "ddp_fork"])
def test_two_ranks_end_on_lightnings_bits(strategy):
    done = run(strategy, "theirs", "ours")
    ends = [line for line in done.stdout.splitlines() if line.startswith("ended")]
    assert len(ends) == 2, done.stderr
    assert ends[0] == ends[1]


def test_sigterm_to_one_rank_ends_both_after_the_same_batch():
    done = run("ddp", "stopping")
    assert [Path(f"stopped{rank}").read_text() for rank in (0, 1)] == ["SIGTERMException 2"] * 2, done.stderr
    assert done.returncode in (128 + signal.SIGTERM, -signal.SIGKILL)
