"""A sound checkpoint is never given up for one that holds nan or inf."""

import math
import warnings

import lightning.pytorch as pl
import pytest
import torch

import stepwell as sw
from stepwell.callbacks import ModelCheckpoint
from stepwell.checkpoints.soundness import non_finite_now
from tests.callbacks.helpers import Scored, names, trainer, weights


class WithAdam(Scored):
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


def spoil_weights(run):
    run.module.layer.bias.data.fill_(math.nan)


def spoil_optimizer(run):
    run.optimizers[0].state[run.module.layer.bias]["exp_avg_sq"].fill_(math.inf)


def fit(saver, spoil=None, step=9, ckpt_path=None):
    """Four epochs of four steps, whose scores get better."""
    run = trainer(saver, max_epochs=4)
    if spoil is not None:
        run.on("train_batch.processed", lambda _: spoil(run), when=lambda _: run.global_step == step)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run.fit(module := WithAdam([4, 3, 2, 1]), ckpt_path=ckpt_path)
    return module, [str(each.message) for each in caught if "nan or inf" in str(each.message)]


def steps(folder="out"):
    return {name: sw.load_checkpoint(f"{folder}/{name}")["global_step"] for name in names(folder)}


@pytest.mark.parametrize("spoil", [spoil_weights, spoil_optimizer])
@pytest.mark.parametrize(
    ("options", "sound"),
    [
        ({}, {"epoch=1-step=7.ckpt": 8}),
        ({"save_top_k": 0, "save_last": True}, {"last.ckpt": 8}),
        ({"filename": "best", "monitor": "score", "enable_version_counter": False}, {"best.ckpt": 8}),
        ({"filename": "{step}", "every_n_train_steps": 3, "save_last": True}, {"step=5.ckpt": 6, "last.ckpt": 6}),
        ({"filename": "x", "monitor": "step", "mode": "max", "save_top_k": 2}, {"x.ckpt": 4, "x-v1.ckpt": 8}),
    ],
)
def test_the_sound_files_stay_with_one_warning_and_auto_continues_from_them(options, sound, spoil):
    _, warned = fit(saver := ModelCheckpoint("out", **options), spoil)
    assert steps() == {**sound, "unsound.ckpt": 16}
    assert len(warned) == 1
    assert "unsound" not in saver.best_model_path + saver.last_model_path
    module, _ = fit(ModelCheckpoint("out", **options), ckpt_path="auto")
    assert weights(module) == weights(fit(ModelCheckpoint("whole", **options))[0])
    assert steps() == {**steps("whole"), "unsound.ckpt": 16}


def test_lightnings_callback_keeps_them_too():
    saver = pl.callbacks.ModelCheckpoint("out", "{step}", save_last=True)
    run = trainer(saver, max_epochs=3, enable_checkpointing=True)
    run.on("train_batch.processed", lambda _: spoil_weights(run), when=lambda _: run.global_step == 5)
    with pytest.warns(UserWarning, match=r"step 8 is unsound: layer\.weight holds nan or inf"):
        run.fit(Scored())
    assert steps() == {"step=4.ckpt": 4, "last.ckpt": 4, "unsound.ckpt": 12}


def test_a_run_that_diverges_again_replaces_its_unsound_file():
    for _ in range(2):
        fit(ModelCheckpoint("out", "{epoch}"), spoil_weights, ckpt_path="auto")
    assert names("out") == ["epoch=1.ckpt", "unsound.ckpt"]


def test_with_all_kept_the_unsound_ones_are_saved_but_not_ranked():
    fit(saver := ModelCheckpoint("out", "{epoch}", "score", save_top_k=-1), spoil_weights)
    assert len(names("out")) == 4
    assert saver.best_model_score == 3


def test_with_no_sound_file_to_lose_it_saves_as_usual_and_warns():
    _, warned = fit(ModelCheckpoint("out", "{epoch}"), spoil_weights, step=1)
    assert names("out") == ["epoch=3.ckpt"]
    assert ["no sound checkpoint" in each for each in warned] == [True]


def test_another_runs_sound_file_of_the_same_name_stays():
    fit(ModelCheckpoint("out", "x", enable_version_counter=False))
    before = weights("out/x.ckpt")
    fit(ModelCheckpoint("out", "x", enable_version_counter=False), spoil_weights, step=1)
    assert weights("out/x.ckpt") == before


def test_auto_takes_finite_weights_if_the_optimizer_has_always_held_an_inf():
    fit(ModelCheckpoint("out"), spoil_optimizer, step=1)
    run, trained = trainer(ModelCheckpoint("out"), max_epochs=4), []
    run.on("train_batch.completed", trained.append)
    with pytest.warns(UserWarning, match="exp_avg_sq in optimizer 0"):
        run.fit(WithAdam(), ckpt_path="auto")
    assert (run.global_step, trained) == (16, [])


def test_save_checkpoint_spares_a_sound_file():
    run = trainer(max_epochs=1)
    run.fit(module := Scored())
    run.save_checkpoint("out/mine.ckpt")
    sound = weights(module)
    spoil_weights(run)
    with pytest.warns(UserWarning, match=r"mine\.unsound\.ckpt"):
        run.save_checkpoint("out/mine.ckpt")
    assert weights("out/mine.ckpt") == sound
    assert math.isnan(weights("out/mine.unsound.ckpt")["layer.bias"][0])


def test_large_finite_values_and_buffers_are_sound():
    module = torch.nn.Linear(4, 4).half()
    module.weight.data.fill_(60_000)
    module.register_buffer("mask", torch.tensor(-math.inf))
    assert non_finite_now(module, []) is None


def fit_with_norm(bad_step=None):
    module, run = Scored(), trainer(ModelCheckpoint("out", "{epoch}"), max_epochs=3)
    module.norm = torch.nn.BatchNorm1d(1)
    bad_batch = torch.full((2, 1), math.nan)
    run.on("train_batch.started", lambda _: module.norm(bad_batch), when=lambda _: run.global_step == bad_step)
    run.fit(module, ckpt_path="auto")
    return run


def test_a_nan_batch_that_spoils_only_a_norm_layers_statistics_keeps_the_sound_file():
    with pytest.warns(UserWarning, match=r"unsound: norm\.running_mean holds nan"):
        run = fit_with_norm(bad_step=5)
    assert steps() == {"epoch=0.ckpt": 4, "unsound.ckpt": 12}
    with pytest.warns(UserWarning, match="passed over"):
        run.validate(run.module, ckpt_path="last", verbose=False)
    assert run.module.norm.running_mean.isfinite().all()
    with pytest.warns(UserWarning, match="passed over"):
        assert fit_with_norm().module.norm.running_mean.isfinite().all()
