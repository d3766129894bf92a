"""A search reads a summary at the end of each file, and unpickles only the file that it takes."""

import zipfile
from pathlib import Path

import pytest
import torch

from stepwell.callbacks import ModelCheckpoint
from stepwell.checkpoints.format import files
from tests.models import Regressor, quiet_trainer


def fit(steps):
    saver = ModelCheckpoint("kept", "{step}", save_top_k=-1, every_n_train_steps=1)
    trainer = quiet_trainer(max_steps=steps, callbacks=saver)
    trainer.fit(Regressor(), ckpt_path="auto")
    return Path(trainer.ckpt_path or "").name


@pytest.fixture
def unpickled(monkeypatch):
    fit(4)
    names, read = [], files._read

    def noting(file, name, *others, **more):
        names.append(Path(name).name)
        return read(file, name, *others, **more)

    monkeypatch.setattr(files, "_read", noting)
    return names


def test_only_the_chosen_file_is_unpickled(unpickled):
    assert fit(4) == "step=3.ckpt"
    assert unpickled == ["step=3.ckpt"]


def test_the_summary_is_the_comment_of_an_ordinary_archive(unpickled):
    with zipfile.ZipFile("kept/step=3.ckpt") as archive:
        assert archive.testzip() is None
        assert archive.comment.startswith(b"\nstepwell-summary ")
    whole, summary = torch.load("kept/step=3.ckpt", mmap=True), files.skim("kept/step=3.ckpt")
    assert summary["global_step"] == whole["global_step"] == 4
    for key in ("progress", "saved_at", "experiment", "data", "torn"):
        assert summary["stepwell"][key] == whole["stepwell"][key]


@pytest.mark.parametrize("name", ["step=2.ckpt", "step=3.ckpt"])
def test_files_without_a_summary_are_ranked_among_the_others(unpickled, name):
    torch.save(torch.load(f"kept/{name}"), f"kept/{name}")
    assert fit(4) == "step=3.ckpt"
    assert unpickled == [name, "step=3.ckpt"]


def test_a_damaged_summary_is_not_believed(unpickled):
    path = Path("kept/step=0.ckpt")
    start, key, end = path.read_bytes().rpartition(b'"progress":[')
    path.write_bytes(start + key + b"9" + end[1:])
    assert fit(4) == "step=3.ckpt"
    assert unpickled == [path.name, "step=3.ckpt"]


def test_the_summary_has_whatever_is_added_to_the_header():
    trainer = quiet_trainer(max_steps=1)
    trainer.on("checkpoint.processed", lambda event: event.checkpoint["stepwell"].update(lora_scaling="2.0"))
    trainer.fit(Regressor())
    trainer.save_checkpoint("saved.ckpt")
    summary = files.skim("saved.ckpt")
    assert "state_dict" not in summary and summary["stepwell"]["lora_scaling"] == "2.0"
