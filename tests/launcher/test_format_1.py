"""The state that `stepwell run` kept in format 1 goes on. The folder format_1/ must never be written again."""

import os
import shutil
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import stepwell as sw
from stepwell.callbacks import ModelCheckpoint
from stepwell.loggers import CSVLogger
from tests.models import quiet_trainer

WRITTEN_IN = "/tmp/project"


class Summing(sw.Module):
    """Its arithmetic is exact, so that every machine gets the same bits."""

    def __init__(self):
        super().__init__()
        self.weight, self.losses = nn.Parameter(torch.ones(())), []

    def training_step(self, batch, batch_idx):
        loss = self.weight * batch.sum()
        self.losses.append(loss.item())
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=2**-6)


def script(folder, prepare=lambda trainer: None):
    """Returns the steps that it trained, and what it could read afterwards."""
    sw.seed_everything(0, verbose=False)
    saver, steps = ModelCheckpoint(f"{folder}/checkpoints", save_top_k=-1), []
    trainer = quiet_trainer(max_epochs=3, callbacks=saver, logger=CSVLogger(folder, version=0), log_every_n_steps=1)
    trainer.on("train_batch.ready", lambda _: steps.append(trainer.global_step))
    prepare(trainer)
    trainer.fit(module := Summing(), DataLoader(list(range(8)), 2, shuffle=True))
    table = Path(trainer.log_dir, "metrics.csv").read_text()
    return steps, (module.weight.item(), module.losses, table, sorted(os.listdir(saver.dirpath)))


@pytest.mark.filterwarnings("ignore:.*the version of torch")
def test_a_killed_fit_of_format_1_goes_on_with_its_attributes_logs_and_checkpoints(started):
    """It was saved at step 6, and killed after it had written a checkpoint of its own at step 8."""
    _, expected = script("unbroken")
    os.makedirs("out/checkpoints")
    Path("out/checkpoints/epoch=1-step=7.ckpt").write_text("Written after the save, so it is to be replaced.")
    with started() as start:
        shutil.copytree(Path(__file__).with_name("format_1"), start.store.folder)
        for path in (Path(start.store.folder), *Path(start.store.folder).rglob("*")):
            path.chmod(0o700)
            if path.suffix in (".json", ".jsonl"):
                path.write_text(path.read_text().replace(WRITTEN_IN, os.getcwd()))
        steps, found = script("out")
    assert steps == list(range(6, 12))
    assert found == expected
