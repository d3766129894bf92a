"""The best file holds the weights that earned its score."""

import os
from datetime import timedelta

import pytest
import torch

import stepwell as sw
from stepwell.callbacks import ModelCheckpoint, WeightAveraging
from tests.callbacks.helpers import Scored, fail_at, names, trainer, weights
from tests.models import Boom


class Noting(Scored):
    """Notes, by score, the weights that each validation saw."""

    def __init__(self, *args, **options):
        super().__init__(*args, **options)
        self.seen = {}

    def validation_step(self, batch, batch_idx):
        super().validation_step(batch, batch_idx)
        if not self.trainer.sanity_checking:
            self.seen[self.scores[(self.global_step - 1) // self.every]] = weights(self)


class Swapping(Noting):
    def swap(self):
        self.layer.weight.data.neg_()

    on_validation_start = on_validation_end = swap


class SwappingWithTheMode(Noting):
    on_validation_model_eval = on_validation_model_train = Swapping.swap


def assert_earned(saver, module):
    assert saver.best_k_models
    for path, score in saver.best_k_models.items():
        assert weights(path) == module.seen[float(score)]


@pytest.mark.parametrize(
    ("options", "flags", "kept"),
    [
        ({"every_n_train_steps": 4}, {}, {7: 1, 11: 2}),
        ({"every_n_train_steps": 3}, {}, {7: 1, 11: 2}),
        ({"every_n_train_steps": 8}, {"num_sanity_val_steps": 0}, {7: 1, 15: 3}),
        ({"train_time_interval": timedelta()}, {}, {7: 1, 11: 2}),
        ({"save_on_train_epoch_end": True}, {"check_val_every_n_epoch": 2}, {7: 1, 15: 3}),
    ],
)
def test_a_save_that_is_due_between_validations_waits_for_the_next_score(options, flags, kept):
    saver = ModelCheckpoint("out", "{step}", "score", save_top_k=2, **options)
    trainer(saver, max_epochs=4, **flags).fit(module := Noting([9, 1, 2, 3]))
    assert {os.path.basename(path): score for path, score in saver.best_k_models.items()} == {
        f"step={step}.ckpt": score for step, score in kept.items()
    }
    assert len(names("out")) == 2
    assert_earned(saver, module)


def test_with_all_kept_the_files_between_validations_are_unranked():
    saver = ModelCheckpoint("out", "{step}-{score:.0f}", "score", save_top_k=-1, every_n_train_steps=2)
    trainer(saver, max_epochs=2).fit(module := Noting([9, 1]))
    assert names("out") == [f"step={step}-score={score}.ckpt" for step, score in ((1, 0), (3, 9), (5, 9), (7, 1))]
    assert len(saver.best_k_models) == 2
    assert_earned(saver, module)


@pytest.mark.parametrize(
    ("hook", "best"), [("on_train_batch_start", "step=5.ckpt"), ("on_train_epoch_end", "step=7.ckpt")]
)
def test_a_training_metric_is_ranked_when_it_is_logged(hook, best):
    module = Scored()
    setattr(module, hook, lambda: module.log("own", -float(module.global_step)))
    trainer(ModelCheckpoint("out", "{step}", "own", every_n_train_steps=6), max_epochs=2).fit(module)
    assert names("out") == [best]


def test_a_save_that_never_got_its_score_is_reported():
    saver = ModelCheckpoint("out", monitor="score", save_on_train_epoch_end=True)
    with pytest.warns(UserWarning, match="no best checkpoint"):
        trainer(saver, max_epochs=1, val_check_interval=3).fit(Scored())


@pytest.mark.parametrize(
    ("kind", "options", "flags"),
    [
        (Swapping, {}, {}),
        (Swapping, {"save_weights_only": True}, {"val_check_interval": 2}),
        (Swapping, {"every_n_train_steps": 2}, {"val_check_interval": 2}),
        (SwappingWithTheMode, {}, {}),
    ],
)
def test_weights_that_hooks_put_in_for_the_validation_are_the_ones_saved(kind, options, flags):
    saver = ModelCheckpoint("out", monitor="score", save_top_k=2, save_last=True, **options)
    trainer(saver, max_epochs=2, **flags).fit(module := kind([1, 4, 3, 2], every=2))
    assert_earned(saver, module)
    assert weights(saver.last_model_path) == weights(module)


@pytest.mark.parametrize("others", [list, lambda: [WeightAveraging(decay=0.5)]])
def test_training_goes_on_from_such_a_file_with_the_trained_weights(others):
    def fit(folder, **options):
        saver = ModelCheckpoint(folder, monitor="score")
        trainer(saver, *others(), max_epochs=2, resume="strict").fit(module := Swapping([1, 2]), **options)
        return saver, module

    saver, whole = fit("out")
    assert_earned(saver, whole)
    resumed = fit("fork", ckpt_path=saver.best_model_path)[1]
    assert torch.equal(resumed.layer.weight, whole.layer.weight)


@pytest.mark.parametrize("signal", ["validation.completed", "train_epoch.processed", "checkpoint.ready"])
@pytest.mark.parametrize("options", [{}, {"every_n_train_steps": 3}])
def test_an_interruption_between_the_validation_and_its_save_changes_nothing(signal, options):
    def build(folder):
        return trainer(ModelCheckpoint(folder, "{step}", "score", **options), max_epochs=3, default_root_dir=folder)

    build("whole").fit(whole := Swapping([2, 1, 3]))
    with pytest.raises(Boom):
        fail_at(build("out"), signal, 2).fit(Swapping([2, 1, 3]))
    build("out").fit(resumed := Swapping([2, 1, 3]), ckpt_path="auto")
    assert names("out") == [".pl_auto_save.ckpt", "step=7.ckpt"]
    assert weights("out/step=7.ckpt") == whole.seen[1]
    assert weights(resumed) == weights(whole)


def test_a_hook_that_swaps_nothing_adds_nothing_to_the_file():
    module = Scored()
    module.on_validation_start = lambda: None
    trainer(saver := ModelCheckpoint("out", monitor="score"), max_epochs=1).fit(module)
    saved = sw.load_checkpoint(saver.best_model_path)
    assert "trained_state_dict" not in saved
    assert "scored" not in saved["callbacks"][saver.state_key]
