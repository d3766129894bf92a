"""Which weights `validate`, `test` and `predict` use for each `ckpt_path`."""

from pathlib import Path

import pytest

import stepwell as sw
from stepwell.callbacks import ModelCheckpoint
from tests.callbacks.helpers import Scored, trainer, weights

USED = {"validate": "validated_ckpt_path", "test": "tested_ckpt_path", "predict": "predicted_ckpt_path"}
pytestmark = pytest.mark.parametrize("method", USED)


@pytest.fixture
def fitted():
    run = trainer(ModelCheckpoint("out", "{epoch}", "score", save_top_k=-1), max_epochs=3)
    run.fit(Scored([2, 1, 3]))
    return run


def test_a_module_that_is_given_keeps_its_own_weights(fitted, method):
    getattr(fitted, method)(fitted.module)
    assert weights(fitted.module) == weights("out/epoch=2.ckpt")
    assert getattr(fitted, USED[method]) is None


def test_without_a_module_the_best_is_used_with_a_warning(fitted, method):
    with pytest.warns(UserWarning, match="best"):
        getattr(fitted, method)()
    assert weights(fitted.module) == weights("out/epoch=1.ckpt")
    assert getattr(fitted, USED[method]) == fitted.checkpoint_callback.best_model_path


@pytest.mark.parametrize(("given", "epoch"), [("best", 1), ("last", 2), (Path("out/epoch=0.ckpt"), 0)])
def test_the_file_that_is_asked_for_is_used(fitted, method, given, epoch):
    getattr(fitted, method)(module := Scored(), ckpt_path=given)
    assert weights(module) == weights(f"out/epoch={epoch}.ckpt")
    assert Path(getattr(fitted, USED[method])).samefile(f"out/epoch={epoch}.ckpt")
    assert len(fitted.checkpoint_callback.best_k_models) == 3


def test_a_missing_file_is_an_error(fitted, method):
    with pytest.raises(FileNotFoundError, match="nowhere"):
        getattr(fitted, method)(ckpt_path="nowhere.ckpt")


@pytest.mark.parametrize(("options", "flags"), [({"save_top_k": 0}, {}), ({}, {"fast_dev_run": True})])
def test_best_is_refused_when_there_is_none(method, options, flags):
    run = trainer(ModelCheckpoint("out", **options), max_epochs=1, **flags)
    run.fit(Scored())
    with pytest.raises(sw.MisconfigurationException, match="best"):
        getattr(run, method)(ckpt_path="best")
