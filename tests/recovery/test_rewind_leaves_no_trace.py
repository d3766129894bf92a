"""The files of a run that went back are an unbroken run's, and a second `fit` goes on as a resume would."""

from pathlib import Path

import pytest
import torch

import stepwell as sw
from stepwell.callbacks import ModelCheckpoint
from stepwell.loggers import CSVLogger
from tests.models import Boom, boom
from tests.recovery.runs import Setup, differences
from tests.recovery.test_rewind import SETUPS, SMALL, at_signal, unbroken

KINDS = {
    "latest": {"save_last": True},
    "best": {"monitor": "val0", "save_top_k": 2},
    "fixed name": {"monitor": "val0", "filename": "best"},
    "all": {"save_top_k": -1, "every_n_train_steps": 2},
}


def build(folder, **kind):
    flags = {**SMALL, "max_epochs": 3, "enable_checkpointing": True, "logger": CSVLogger(folder)}
    flags["log_every_n_steps"] = 1
    return Setup(flags=flags, callbacks=lambda: [ModelCheckpoint(f"{folder}/kept", **kind)]).build(folder)


def go_back(trainer, times, to=4):
    points, left = [], [None] * times

    def rewind(event):
        left.pop()
        trainer.skip_batch(1, 2)
        trainer.rewind(points[0])

    trainer.on("train_batch.completed", lambda _: points.append(trainer.capture()), every=to, once=True)
    trainer.on("train.processed", rewind, when=lambda _: left)


def left_in(folder, trainer):
    kept = {path.name: sw.load_checkpoint(path)["state_dict"] for path in Path(folder, "kept").iterdir()}
    logs = {path.name: path.read_text() for path in Path(folder).rglob("metrics.csv*")}
    return {"kept": kept, "logs": logs, "best": Path(trainer.checkpoint_callback.best_model_path).name}


@pytest.mark.parametrize("kind", KINDS)
def test_checkpoints_and_rows_are_those_of_a_run_that_skipped_from_the_start(kind):
    whole, fit = build("whole", **KINDS[kind])
    whole.skip_batch(1, 2)
    fit()
    trainer, fit = build("run", **KINDS[kind])
    go_back(trainer, times=2)
    fit()
    assert differences(left_in("whole", whole), left_in("run", trainer)) == []


def test_auto_goes_on_from_the_point_with_its_skips_and_not_from_a_further_file():
    whole, fit = build("whole")
    whole.skip_batch(1, 2)
    expected = fit()
    trainer, fit = build("run")
    go_back(trainer, times=1, to=2)
    trainer.on("train_epoch.completed", lambda _: trainer.save_checkpoint("run/kept/own.ckpt"), every=2, once=True)
    trainer.on("rewound", lambda _: trainer.on("train_batch.ready", lambda _: boom()))
    with pytest.raises(Boom):
        fit()
    Path("run/.pl_auto_save.ckpt").unlink()  # A kill leaves none.
    assert differences(expected, build("run")[1](ckpt_path="auto")) == []
    assert not list(Path("run/kept").glob("rewound*"))


@pytest.mark.parametrize("name", ["accumulating", pytest.param("averaging", marks=pytest.mark.slow)])
def test_a_second_fit_ends_as_an_unbroken_run(name):
    expected, signals = unbroken(SETUPS[name])
    for place in range(20, len(signals), 47):
        trainer, fit = SETUPS[name].build(f"run{place}")
        at_signal(trainer, place, boom)
        with pytest.raises(Boom):
            fit()
        assert differences(expected, fit()) == [], (place, signals[place])
        assert trainer.ckpt_path is None


def test_another_optimizer_between_two_fits_is_used():
    trainer, fit = Setup(flags={**SMALL, "auto_save": False}).build("run")
    trainer.on("train_batch.started", lambda _: boom(), every=2, once=True)
    with pytest.raises(Boom):
        fit()
    trainer.module.configure_optimizers = lambda: torch.optim.SGD(trainer.module.parameters(), lr=0.003)
    assert fit()["optimizers"][0]["param_groups"][0]["lr"] == 0.003
    assert trainer.global_step == 6
    assert not list(Path("run").rglob("*"))
