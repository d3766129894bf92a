"""Checkpoints in a real S3 server on loopback."""

import subprocess
import sys
import uuid
from pathlib import Path
from types import SimpleNamespace

import fsspec
import pytest
import torch

import stepwell as sw
from stepwell.callbacks import ModelCheckpoint
from tests.models import Boom, Regressor, fail_at, quiet_trainer


@pytest.fixture(scope="module")
def server():
    command = [sys.executable, Path(__file__).with_name("s3_server.py")]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as process:
        process.port = int(process.stdout.readline())
        yield process
        process.kill()


@pytest.fixture
def store(server, monkeypatch):
    # With keys and a region given, the client looks for none elsewhere.
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    options = {"endpoint_url": f"http://127.0.0.1:{server.port}", "key": "test", "secret": "test"}
    monkeypatch.setitem(fsspec.config.conf, "s3", {**options, "client_kwargs": {"region_name": "eu-west-1"}})
    system, url = fsspec.filesystem("s3"), f"s3://{uuid.uuid4().hex}"
    system.mkdir(url)
    return SimpleNamespace(url=url, names=lambda: sorted(each.split("/", 1)[1] for each in system.find(url)))


def test_a_run_saves_prunes_fails_and_resumes_in_a_bucket(store):
    def trainer():
        torch.manual_seed(0)
        return quiet_trainer(default_root_dir=store.url, max_epochs=4, callbacks=ModelCheckpoint(f"{store.url}/kept"))

    for step in (1, 9):
        with pytest.raises(Boom):
            fail_at(trainer(), step).fit(Regressor())
    assert store.names() == [".pl_auto_save.1.ckpt", ".pl_auto_save.ckpt", "kept/epoch=1-step=7.ckpt"]
    (resumed := trainer()).fit(Regressor(), ckpt_path="auto")
    assert resumed.ckpt_path == f"{store.url}/.pl_auto_save.ckpt"
    assert store.names()[2:] == ["kept/epoch=3-step=15.ckpt"]
    torch.manual_seed(0)
    quiet_trainer(max_epochs=4).fit(unbroken := Regressor())
    stored = Regressor.load_from_checkpoint(resumed.checkpoint_callback.best_model_path)
    assert torch.equal(stored.layer.weight, unbroken.layer.weight)


def test_an_upload_that_fails_halfway_leaves_the_earlier_object(store, server):
    trainer, path = quiet_trainer(enable_checkpointing=False), f"{store.url}/one.ckpt"
    trainer.fit(module := Regressor())
    trainer.save_checkpoint(path)
    module.register_buffer("large", torch.zeros(30_000_000))
    with pytest.raises(OSError, match=r"one\.ckpt could not be written.*quota exceeded"):
        trainer.save_checkpoint(path)
    assert server.stdout.readline() == "part\n"
    assert store.names() == ["one.ckpt"]
    assert "large" not in sw.load_checkpoint(path)["state_dict"]
