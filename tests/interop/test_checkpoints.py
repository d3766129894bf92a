"""Files of each trainer, read by the other."""

from argparse import Namespace
from functools import partial
from pathlib import Path

import lightning.pytorch as pl
import numpy
import pytest
import torch
from lightning.pytorch import callbacks as theirs

import stepwell as sw
from tests.interop.project import QUIET, Data, Manual, Model, assert_same_weights, fitted, loader


def test_lightning_loads_our_files_from_during_and_after_a_run():
    trainer = fitted(sw.Trainer, partial(Model, lr=0.02), partial(Data, size=12))
    trainer.save_checkpoint("after.ckpt")
    trainer.save_checkpoint("weights.ckpt", weights_only=True)
    for path in (trainer.checkpoint_callback.best_model_path, "weights.ckpt", "after.ckpt"):
        module, data = Model.load_from_checkpoint(path), Data.load_from_checkpoint(path)
        assert_same_weights(module, trainer)
        assert (module.hparams.lr, data.hparams.size) == (0.02, 12)
    assert data.loaded == {"size": 12}


class Ours(sw.Module):
    def __init__(self, extra=None):
        super().__init__()
        self.save_hyperparameters()
        self.head = torch.nn.Linear(4, 1)

    def training_step(self, batch, batch_idx):
        return self.head(batch[0]).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.1)


class Twin(pl.LightningModule):
    def __init__(self, extra=None):
        super().__init__()
        self.save_hyperparameters()
        self.head = torch.nn.Linear(4, 1)

    training_step, configure_optimizers = Ours.training_step, Ours.configure_optimizers


def test_hyperparameters_of_other_types_reach_lightning_as_plain_values_and_us_as_they_were():
    extra = {"folder": Path("data"), "options": Namespace(depth=2), "rate": numpy.float64(0.5)}
    path = fitted(sw.Trainer, partial(Ours, extra), loader).checkpoint_callback.best_model_path
    assert Twin.load_from_checkpoint(path).hparams.extra == {"folder": "data", "options": {"depth": 2}, "rate": 0.5}
    assert Ours.load_from_checkpoint(path).hparams.extra == extra
    edited = torch.load(path)
    edited["hyper_parameters"]["extra"] = 1
    torch.save(edited, path)
    assert Ours.load_from_checkpoint(path).hparams.extra == 1


def test_a_stepwell_module_goes_on_from_lightnings_file():
    path = fitted(pl.Trainer, partial(Twin, 3), loader, max_epochs=1).checkpoint_callback.best_model_path
    assert Ours.load_from_checkpoint(path).hparams.extra == 3
    with pytest.warns(UserWarning, match="from its counters"):
        assert_same_weights(fitted(sw.Trainer, Ours, loader, ckpt_path=path), fitted(pl.Trainer, Twin, loader))


class Seen(pl.Callback):
    def __init__(self):
        self.batches = []

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        self.batches.append((trainer.current_epoch, batch_idx, trainer.global_step))

    def state_dict(self):
        return {"batches": list(self.batches)}

    def load_state_dict(self, state_dict):
        self.batches = state_dict["batches"]


MOMENTS = {
    "an epoch's end": (Model, {}, 8, {}),
    "a validation's end": (Model, {"save_on_train_epoch_end": False}, 8, {}),
    "mid-epoch": (partial(Model, interval="step"), {"every_n_train_steps": 1}, 6, {}),
    "an epoch's last batch": (Model, {"every_n_train_steps": 1}, 8, {}),
    "a validation in mid-epoch": (Model, {}, 6, {"val_check_interval": 2}),
    "accumulation": (Model, {"every_n_train_steps": 1}, 3, {"accumulate_grad_batches": 2}),
    "manual optimization": (Manual, {}, 16, {}),
}


@pytest.mark.parametrize("moment", MOMENTS)
def test_lightnings_file_resumes_at_the_right_batch_with_all_states(moment):
    module, options, step, flags = MOMENTS[moment]
    seen = Seen(), Seen()
    savers = [theirs.ModelCheckpoint("saved", "{step}", save_top_k=-1, **options) for _ in seen]
    unbroken = fitted(pl.Trainer, module, callbacks=[seen[0], savers[0]], **flags)
    with pytest.warns(UserWarning, match="from its counters"):
        resumed = fitted(
            sw.Trainer, module, ckpt_path=f"saved/step={step}.ckpt", callbacks=[seen[1], savers[1]], **flags
        )
    assert seen[1].batches == seen[0].batches
    assert resumed.datamodule.loaded == {"size": 16}
    assert_same_weights(resumed, unbroken)


def test_last_finds_lightnings_file_and_its_callbacks_go_on():
    def callbacks():
        saver = theirs.ModelCheckpoint(filename="{epoch}", monitor="val_loss", mode="max", save_top_k=2, save_last=True)
        return [theirs.EarlyStopping("val_loss", mode="max", patience=3), saver, theirs.EMAWeightAveraging(decay=0.5)]

    module = partial(Model, norm=False)
    unbroken = fitted(pl.Trainer, module, callbacks=callbacks(), max_epochs=9)
    flags = {"logger": False, "default_root_dir": "project", **QUIET}
    torch.manual_seed(0)
    first = pl.Trainer(max_epochs=2, callbacks=callbacks(), **flags)
    first.fit(module(), Data())
    resumed = sw.Trainer(max_epochs=9, callbacks=callbacks(), **flags)
    with pytest.warns(UserWarning, match="from its counters"):
        resumed.fit(module(), Data(), ckpt_path="last")
    assert resumed.global_step == unbroken.global_step == 16
    assert resumed.checkpoint_callback.best_model_path == first.checkpoint_callback.best_model_path
    assert_same_weights(resumed, unbroken)


def test_lightnings_loss_scale_is_taken_over():
    precision = pl.plugins.MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=8.0))
    first = fitted(pl.Trainer, Twin, loader, max_epochs=1, plugins=[precision])
    with pytest.warns(UserWarning, match="from its counters"):
        resumed = fitted(sw.Trainer, Twin, loader, first.checkpoint_callback.best_model_path, precision="16-mixed")
    assert [each.scale for each in resumed.plugins if isinstance(each, sw.strategies.LossScaling)] == [8.0]
