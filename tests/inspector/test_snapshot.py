import copy
import logging
import os
import pickle
import random
import stat
import threading

import pytest
import torch
import torchmetrics

import stepwell as sw
from stepwell.inspector import Inspector
from stepwell.remote import RemoteError, ask, live_runs
from tests.inspector.live import Stuck, address_of, paused, stuck, trainer_for
from tests.models import Boom, Regressor


def test_a_run_that_hangs_in_backward_says_where_it_is():
    with stuck() as (_, handle, run):
        snapshot = ask(run, "snapshot", 5)
        assert snapshot["metrics"] == {"loss": handle.trainer.callback_metrics["loss"].item()}
    assert snapshot["active"][-1] == "backward"
    expected = {"pid": os.getpid(), "module": "Stuck", "global_step": 2, "max_epochs": 2, "max_steps": None}
    expected |= {"batches_per_epoch": 4, "learning_rates": [0.1], "paused": False, "exception": None, "changes": []}
    assert {key: snapshot[key] for key in expected} == expected
    assert [each["code"] for each in snapshot["stack"] if each["function"] == "hang"] == ["self.free.wait(30)"]


def test_the_socket_is_private_and_lasts_as_long_as_the_run():
    threads = set(threading.enumerate())
    with paused() as (handle, run):
        assert live_runs() == [run]
        assert stat.S_IMODE(os.stat(run.path).st_mode) == 0o600
    assert os.listdir(os.environ["STEPWELL_RUNTIME_DIR"]) == []
    assert address_of(handle.trainer) is None
    assert set(threading.enumerate()) <= threads
    with pytest.raises(RemoteError, match="has ended"):
        ask(run, "snapshot")


def test_a_failing_run_shows_its_exception_and_leaves_no_socket():
    trainer, seen = trainer_for(), []

    def fail(event):
        raise Boom("out of \udc80 luck")

    trainer.on("backward.started", fail)
    trainer.on("teardown.started", lambda _: seen.append(ask(address_of(trainer), "snapshot", 5)))
    with pytest.raises(Boom):
        trainer.fit(Regressor())
    assert "Boom: out of \\udc80 luck" in seen[0]["exception"]
    assert "lambda" in seen[0]["handler"]
    assert os.listdir(os.environ["STEPWELL_RUNTIME_DIR"]) == []


def test_looking_adds_no_subscriber_to_a_batch_and_draws_no_random_number():
    def listeners(runtime):
        signals = [name for name in runtime.bus.namespace if name.startswith(("train_batch", "fetch", "backward"))]
        return {name: len(runtime.bus.subscribers(name)) for name in signals}

    seen = []
    for plugins in ([], [Inspector()]):
        runtime, module = sw.Runtime(max_steps=1, plugins=plugins), Regressor()
        for each in plugins:
            runtime.on("train.started", lambda _, each=each: ask(each.address, "snapshot", 5))
        runtime.on("train.processed", lambda event: seen.append(listeners(event.trainer)))
        before = random.getstate()
        runtime.fit(module)
        assert random.getstate() == before
    assert seen[0] == seen[1]


def test_a_snapshot_asks_no_device_and_computes_no_metric():
    touched = set()

    class Far(torch.Tensor):
        is_cpu = False

        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            touched.add(threading.current_thread().name)
            return super().__torch_function__(function, types, args, kwargs)

    class Watched(torchmetrics.MeanMetric):
        def compute(self):
            touched.add(threading.current_thread().name)
            return super().compute()

    class Model(Stuck):
        def __init__(self):
            super().__init__()
            self.mean = Watched()

        def training_step(self, batch, batch_idx):
            self.log("far", torch.tensor(float(batch_idx)).as_subclass(Far), on_epoch=True)
            self.log("near", float(batch_idx), on_step=False, on_epoch=True)
            self.mean.update(1.0)
            self.log("object", self.mean, on_step=False, on_epoch=True)
            return super().training_step(batch, batch_idx)

    trainer = trainer_for(logger=sw.loggers.CSVLogger("logs"), log_every_n_steps=1)
    with stuck(Model(), trainer) as (_, _, run):
        metrics = ask(run, "snapshot", 5)["metrics"]
    del metrics["loss"]
    assert metrics == {"far_step": 1.0, "near": 1.0}
    assert touched == {"stepwell-run"}


def test_a_copy_made_during_a_run_has_no_socket_until_it_runs():
    runtime, copies = sw.Runtime(max_steps=1, plugins=[inspector := Inspector()]), []
    runtime.on("train.started", lambda _: copies.append(copy.copy(inspector)), this_run=True)
    runtime.fit(Regressor())
    assert copies[0].address is None
    twin, seen = pickle.loads(pickle.dumps(runtime)), []
    twin.on("validation.started", lambda _: seen.append(ask(address_of(twin), "snapshot", 5)["fn"]))
    twin.validate(Regressor())
    assert seen == ["validate"]


def test_training_goes_on_with_a_warning_if_the_folder_is_open_to_others(caplog):
    os.chmod(os.environ["STEPWELL_RUNTIME_DIR"], 0o755)
    trainer = trainer_for()
    trainer.fit(Regressor())
    assert trainer.global_step == 8
    (warning,) = (each.getMessage() for each in caplog.records if each.levelno == logging.WARNING)
    assert "inspector could not start" in warning and "chmod 700" in warning


def test_a_folder_with_a_very_long_name_works(tmp_path, monkeypatch):
    monkeypatch.setenv("STEPWELL_RUNTIME_DIR", str(tmp_path / ("long" * 40)))
    with paused() as (_, run):
        assert live_runs() == [run]
        assert ask(run, "snapshot", 5)["paused"]
