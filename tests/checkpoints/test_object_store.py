"""Checkpoints in a real S3 server on loopback."""

import threading
import uuid

import fsspec
import pytest
import torch
from werkzeug.serving import make_server

import stepwell as sw
from stepwell.callbacks import ModelCheckpoint
from tests.models import Boom, Regressor, fail_at, quiet_trainer


class Store:
    """moto's S3, behind a gate that can refuse the parts of an upload."""

    def __init__(self):
        from moto.server import create_backend_app

        self.app, self.refused_part, self.parts = create_backend_app("s3"), None, 0

    def __call__(self, environ, respond):
        query = environ["QUERY_STRING"].split("&")
        if f"partNumber={self.refused_part}" in query:
            environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))
            respond("403 Forbidden", [("Content-Type", "application/xml")])
            return [b"<Error><Code>AccessDenied</Code><Message>quota exceeded</Message></Error>"]
        self.parts += any(each.startswith("partNumber=") for each in query)
        return self.app(environ, respond)


@pytest.fixture
def store(monkeypatch):
    store = Store()
    server = make_server("127.0.0.1", 0, store, threaded=True)
    thread = threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True)
    thread.start()
    # With keys and a region given, the client looks for none elsewhere.
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    options = {"endpoint_url": f"http://127.0.0.1:{server.port}", "key": "test", "secret": "test"}
    monkeypatch.setitem(fsspec.config.conf, "s3", {**options, "client_kwargs": {"region_name": "eu-west-1"}})
    store.system, store.url = fsspec.filesystem("s3"), f"s3://{uuid.uuid4().hex}"
    store.system.mkdir(store.url)
    store.names = lambda: sorted(each.split("/", 1)[1] for each in store.system.find(store.url))
    yield store
    server.shutdown()
    thread.join()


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


def test_an_upload_that_fails_halfway_leaves_the_earlier_object(store):
    trainer, path = quiet_trainer(enable_checkpointing=False), f"{store.url}/one.ckpt"
    trainer.fit(module := Regressor())
    trainer.save_checkpoint(path)
    module.register_buffer("large", torch.zeros(30_000_000))
    store.refused_part = 2
    with pytest.raises(OSError, match=r"one\.ckpt could not be written.*quota exceeded"):
        trainer.save_checkpoint(path)
    assert store.parts > 0
    assert store.names() == ["one.ckpt"]
    assert "large" not in sw.load_checkpoint(path)["state_dict"]
