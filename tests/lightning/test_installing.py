"""The trainer as a class: its signature, its copies, its refusals, and its place in Lightning's packages."""

import inspect
import pickle
import subprocess
import sys

import lightning.pytorch as pl
import pytest
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from stepwell.lightning.unified import Trainer
from tests.lightning.project import IGNORE_ADVICE, QUIET, Net, build, outcome

pytestmark = pytest.mark.filterwarnings(IGNORE_ADVICE)

INSTALLED = """
import sys, torch, stepwell.lightning
import lightning
stepwell.lightning.install()
assert "pytorch_lightning" not in sys.modules
import pytorch_lightning
from lightning.pytorch.trainer.trainer import Trainer
assert Trainer is lightning.Trainer is lightning.pytorch.Trainer is stepwell.lightning.Trainer

for package in (lightning.pytorch, pytorch_lightning):
    class Own(package.Trainer):
        def __init__(self, **flags):
            super().__init__(barebones=True, **flags)

    class Net(package.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(()))

        def training_step(self, batch):
            return self.weight * batch

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 1)

    trainer, heard = Own(max_epochs=1), []
    trainer.on("train_batch.completed", lambda event: heard.append(event.module.weight.item()))
    trainer.fit(Net(), torch.ones(2))
    print(heard)
"""


def test_it_has_lightnings_signature():
    assert inspect.signature(Trainer) == inspect.signature(pl.Trainer)


def test_a_pickled_trainer_goes_on_as_the_original_does():
    def run(copied):
        trainer, module = build(Trainer, "plain", max_epochs=1)
        trainer = copied(trainer)
        trainer.fit(module)
        assert copied(trainer).global_step == 4
        return outcome(trainer, module)

    assert run(lambda trainer: pickle.loads(pickle.dumps(trainer))) == run(lambda trainer: trainer)


def test_lightnings_loops_drive_no_batch(monkeypatch):
    loops = pl.loops
    for kind in (loops._FitLoop, loops._TrainingEpochLoop, loops._EvaluationLoop, loops._AutomaticOptimization):
        monkeypatch.setattr(kind, "run", None)
    trainer, module = build(Trainer, "plain", max_epochs=1)
    trainer.fit(module)
    assert trainer.global_step == 4


def test_what_cannot_run_is_refused_by_name():
    class DeepSpeedStrategy(pl.strategies.SingleDeviceStrategy):
        __module__ = pl.strategies.DeepSpeedStrategy.__module__  # The real one can't be built without DeepSpeed.

    class OwnEpoch(pl.loops._TrainingEpochLoop):
        def advance(self, data_fetcher):
            pass

    with pytest.raises(MisconfigurationException, match="doesn't support DeepSpeed"):
        Trainer(strategy=DeepSpeedStrategy(), **QUIET).fit(Net())
    trainer = Trainer(**QUIET)
    trainer.fit_loop.epoch_loop = OwnEpoch(trainer)
    with pytest.raises(MisconfigurationException, match="OwnEpoch overrides the advance"):
        trainer.fit(Net())


@pytest.mark.slow
def test_install_serves_both_packages_and_later_subclasses():
    done = subprocess.run([sys.executable, "-c", INSTALLED], capture_output=True, text=True, check=False)
    assert done.stdout.splitlines() == ["[0.0, -1.0]"] * 2, done.stderr
