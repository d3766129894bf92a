"""A run's folder can be moved or copied."""

import shutil
from pathlib import Path

import lightning.pytorch as pl
import pytest

import stepwell as sw
from stepwell.callbacks import ModelCheckpoint
from stepwell.cli.train import record
from stepwell.loggers import CSVLogger
from tests.callbacks.helpers import Scored, names, trainer


def fit(root, stop_at=None, ckpt_path="auto", kind=ModelCheckpoint, logs=True, **options):
    saver = kind(**{"filename": "{epoch}", "monitor": "score", "save_top_k": 2, "save_last": True, **options})
    flags = {"logger": logs and CSVLogger(root), "default_root_dir": root, "enable_checkpointing": True}
    run = trainer(saver, max_epochs=5, resume="strict", log_every_n_steps=1, **flags)
    run.on("train_batch.completed", lambda _: run.suspend(), when=lambda _: run.global_step == stop_at)
    run.fit(Scored([5, 1, 4, 3, 6]), ckpt_path=ckpt_path)
    return saver


def contents(root):
    kept = [path for path in Path(root).rglob("*") if path.is_file() and not path.name.startswith(".pl_auto_save")]
    return {
        str(path.relative_to(root)): sw.load_checkpoint(path)["global_step"]
        if path.suffix == ".ckpt"
        else path.read_text()
        for path in kept
        if path.suffix != ".history"  # It has times and an id. tests/history moves one.
    }


@pytest.mark.parametrize("move", [shutil.move, shutil.copytree])
@pytest.mark.parametrize(
    "options",
    [{}, {"logs": False, "filename": "best"}, {"save_weights_only": True}, {"kind": pl.callbacks.ModelCheckpoint}],
    ids=["logs", "fixed name", "weights only", "Lightning's"],
)
def test_it_keeps_its_ranking_its_last_and_its_logs_and_leaves_the_old_place_alone(move, options):
    whole = fit("whole", **options)
    fit("old", stop_at=14, **options)
    move("old", "mounted/new")
    left = contents("old")
    moved = fit("mounted/new", **options)
    assert contents("mounted/new") == contents("whole")
    assert contents("old") == left
    for name in ("best_model_path", "kth_best_model_path", "last_model_path"):
        assert getattr(moved, name) == getattr(whole, name).replace("/whole/", "/mounted/new/")


def test_a_named_file_in_the_moved_folder_does_as_well():
    fit("root", stop_at=14, dirpath="old")
    shutil.move("old", "new")
    saver = fit("root", ckpt_path="new/last.ckpt", dirpath="new")
    assert names("new") == ["epoch=1.ckpt", "epoch=3.ckpt", "last.ckpt"]
    assert saver.best_model_path == str(Path("new/epoch=1.ckpt").resolve())


def test_another_runs_file_of_the_same_name_is_not_taken_for_a_moved_one():
    fit("a", stop_at=14, dirpath="old")
    fit("b", stop_at=14, dirpath="other")
    theirs = {name: Path("other", name).read_bytes() for name in names("other")}
    fit("a", ckpt_path="a/.pl_auto_save.ckpt", dirpath="other")
    assert {name: Path("other", name).read_bytes() for name in theirs} == theirs


def test_the_command_line_finds_the_best_of_an_unfinished_run_that_was_moved(monkeypatch):
    monkeypatch.setattr(record, "traits_of", lambda settings: {})
    fit("old", stop_at=14, logs=False)
    shutil.move("old", new := str(Path("new").resolve()))
    assert record.Record({}, [f"{new}/checkpoints"]).best_checkpoint(new) == f"{new}/checkpoints/epoch=1.ckpt"
