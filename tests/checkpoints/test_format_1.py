"""Files with the optional keys of format 1 keep opening. Those in format_1/ must never be written again."""

import json
import shutil
from itertools import chain
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import stepwell as sw
from stepwell.callbacks import EarlyStopping, ModelCheckpoint, Throughput
from stepwell.checkpoints import CheckpointError, SaveTrainedOnly
from tests.models import quiet_trainer

FIXTURES = Path(__file__).with_name("format_1")
SAMPLES = list(range(23))

pytestmark = pytest.mark.filterwarnings("ignore:.*the version of torch")


class Adapted(sw.Module):
    """Its arithmetic is exact, so that every machine gets the same bits."""

    def __init__(self, base=2.0):
        super().__init__()
        self.base = nn.Parameter(torch.tensor(base), requires_grad=False)
        self.weight, self.seen, self.validated = nn.Parameter(torch.ones(())), [], []

    def training_step(self, batch, batch_idx):
        self.seen.append(batch.tolist())
        loss = self.base * self.weight * batch.sum()
        if (self.current_epoch, batch_idx) == (0, 1):
            loss = loss * float("nan")
        return {"loss": loss, "loss_weight": 1 + 2 * (batch_idx % 2)}

    def validation_step(self, batch, batch_idx):
        self.validated.append(self.global_step)
        self.log("val", self.weight.detach())

    def configure_optimizers(self):
        return torch.optim.SGD([self.weight], lr=2**-6, momentum=0.5)


class Plain(Adapted):
    def training_step(self, batch, batch_idx):
        self.seen.append(batch.tolist())
        return self.weight * batch.sum()


class ScoresOtherWeights(Plain):
    def on_validation_start(self):
        self.weight.data += 1024

    def on_validation_end(self):
        self.weight.data -= 1024


def fit(module, path=None, batch_size=2, prepare=lambda trainer: None, **flags):
    sw.seed_everything(0, verbose=False)
    trainer = quiet_trainer(**{"enable_checkpointing": False, "num_sanity_val_steps": 0, **flags})
    prepare(trainer)
    trainer.fit(module, DataLoader(SAMPLES, batch_size, shuffle=True), [torch.ones(1)], ckpt_path=path)
    return trainer


def fit_with_everything(module, path=None, prepare=lambda trainer: None):
    heard = []

    def subscribe(trainer):
        trainer.on("train_batch.completed", lambda _: heard.append(trainer.global_step), every="2 steps")
        trainer.on("train_batch.completed", lambda _: trainer.skip_batch(0, 9), once=True, when=first_batch)
        prepare(trainer)

    def first_batch(event):
        return (event.trainer.current_epoch, event.batch_idx) == (0, 0)

    callbacks = [counter := Throughput(), EarlyStopping("val", patience=9)]
    flags = {"accumulate_grad_batches": 2, "val_check_interval": 4, "heal": True, "plugins": SaveTrainedOnly()}
    trainer = fit(module, path, prepare=subscribe, callbacks=callbacks, **flags)
    return heard, (module.weight.item(), trainer.global_step, counter.tokens, len(trainer.incidents))


@pytest.mark.filterwarnings("ignore:.*(NaN|nan|finite)")
def test_an_adapter_that_was_saved_in_a_weighted_window_after_an_incident_resumes_exactly():
    path = shutil.copy(FIXTURES / "adapter.ckpt", ".")
    saved = sw.load_checkpoint(path)
    assert (saved["stepwell"]["format"], list(saved["frozen_weights"])) == (1, ["base"])
    assert saved["skipped_batches"] and saved["position"]["clock"] and saved["position"]["optimization"]["weights"]
    all_heard, expected = fit_with_everything(unbroken := Adapted())
    heard, found = fit_with_everything(resumed := Adapted(), path)
    assert found == expected
    assert resumed.seen == unbroken.seen[-16:]  # Four batches of the first epoch, and all of the second.
    assert heard == [step for step in all_heard if step > saved["global_step"]]
    with pytest.raises(CheckpointError, match="base isn't the frozen one"):
        fit_with_everything(Adapted(base=3.0), path)


@pytest.mark.filterwarnings("ignore:.*batch size")
@pytest.mark.parametrize("batch_size", [3, 5])
def test_an_epoch_that_was_already_divided_anew_gives_each_remaining_sample_once(batch_size):
    """The file was saved after two batches of 4, a resume, and one batch of 3."""
    fit(unbroken := Plain(), batch_size=4, max_epochs=1)
    fit(resumed := Plain(), shutil.copy(FIXTURES / "divided.ckpt", "."), batch_size, max_epochs=1)
    assert list(chain(*resumed.seen)) == list(chain(*unbroken.seen))[11:]


def with_a_saver():
    return {"enable_checkpointing": True, "callbacks": ModelCheckpoint(".", filename="scored", monitor="val")}


def test_a_file_with_the_weights_that_a_validation_scored_goes_on_from_the_trained_ones():
    path = shutil.copy(FIXTURES / "scored.ckpt", ".")
    saved = sw.load_checkpoint(path)
    assert saved["state_dict"]["weight"] == saved["trained_state_dict"]["weight"] + 1024
    fit(unbroken := ScoresOtherWeights(), batch_size=8)
    fit(resumed := ScoresOtherWeights(), path, batch_size=8, **with_a_saver())
    assert resumed.seen == unbroken.seen[3:]
    assert torch.equal(resumed.weight, unbroken.weight)


def test_a_writer_is_numbered_after_one_that_announced_itself_and_was_killed():
    path = shutil.copy(FIXTURES / "scored.ckpt", ".")
    (announcement,) = Path(shutil.copytree(FIXTURES / "writers", ".stepwell_writers")).iterdir()
    killed, announced = json.loads(announcement.read_text()), []

    def read(event):
        announced.extend(json.loads(each.read_text()) for each in announcement.parent.iterdir())

    def watch(trainer):
        trainer.on("train_batch.completed", read, once=True)

    fit(ScoresOtherWeights(), path, 8, watch, **with_a_saver())
    assert [(each["format"], each["run"], each["number"]) for each in announced] == [(1, killed["run"], 3)]
