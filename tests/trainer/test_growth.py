"""Work is counted in calls, so none of this depends on the clock."""

import sys
import zipfile
from collections import Counter
from itertools import pairwise

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torchmetrics import CatMetric

from stepwell.callbacks import ModelCheckpoint
from stepwell.metrics.torchmetric import MetricObjects
from stepwell.recovery.buffers import Buffers
from tests.models import Regressor, loader, quiet_trainer


class Logging(Regressor):
    def __init__(self, metrics=1, norms=0):
        super().__init__()
        self.metrics, self.norms = metrics, nn.ModuleList(nn.BatchNorm1d(2) for _ in range(norms))

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        for index in range(self.metrics):
            self.log(f"loss{index}", loss, on_step=True, on_epoch=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.layer.parameters(), lr=0.1)


def calls_between(signal, trainer, module, batches):
    """The calls of Python and C functions on the training thread, from each `signal` to the next."""
    calls, seen, data = 0, [], list(loader(batches))

    def count(frame, event, argument):
        nonlocal calls
        calls += event in ("call", "c_call")

    trainer.on(signal, lambda _: (seen.append(calls), sys.setprofile(count)))
    try:
        trainer.fit(module, data)
    finally:
        sys.setprofile(None)
    return [after - before for before, after in pairwise(seen)]


def late_step(module, batches=6, listeners=0):
    trainer = quiet_trainer(max_epochs=1, logger=True, limit_val_batches=0, enable_checkpointing=False)
    for _ in range(listeners):
        trainer.on("test_batch.completed", print)
    return min(calls_between("train_batch.completed", trainer, module, batches)[-4:])


def test_a_step_costs_the_same_whatever_the_steps_done_the_layers_and_the_subscribers_to_other_signals():
    usual = late_step(Logging(norms=1))
    assert late_step(Logging(norms=1), batches=120) == usual
    assert late_step(Logging(norms=1), listeners=100) == usual
    assert late_step(Logging(norms=100)) == usual


def test_each_logged_metric_costs_the_same():
    one, two, many = (late_step(Logging(metrics)) for metrics in (1, 2, 50))
    assert many - one == 49 * (two - one)


def test_a_late_epoch_costs_no_more_than_an_early_one():
    trainer = quiet_trainer(max_epochs=30, logger=True, enable_checkpointing=False)
    calls = calls_between("train_epoch.completed", trainer, Logging(), 2)
    assert min(calls[-5:]) <= min(calls[2:7])


def test_a_validation_is_linear_in_the_layers():
    def calls(norms):
        trainer = quiet_trainer(max_epochs=4, enable_checkpointing=False)
        return min(calls_between("validation.completed", trainer, Logging(norms=norms), 1))

    few, more, most = map(calls, (20, 40, 60))
    assert most - more == more - few


def test_kept_files_cost_a_step_nothing_and_add_no_records_to_a_checkpoint():
    saver = ModelCheckpoint("kept", monitor="loss0", save_top_k=-1, every_n_train_steps=2)
    trainer = quiet_trainer(max_epochs=1, callbacks=saver, accumulate_grad_batches=2, limit_val_batches=0)
    calls = calls_between("train_batch.completed", trainer, Logging(), 4 * 30)
    assert min(calls[-10::4]) == min(calls[-38:-28:4])  # Batches that begin a window, with no save before them.

    paths = list(saver.best_k_models)
    with zipfile.ZipFile(paths[20]) as earlier, zipfile.ZipFile(paths[28]) as later:
        assert len(later.namelist()) <= len(earlier.namelist()) + 1  # The latest score may be the best one too.
    loaded = ModelCheckpoint()
    loaded.load_state_dict(torch.load(paths[-1])["callbacks"][saver.state_key])
    assert list(loaded.best_k_models) == paths and len(paths) == 30
    torch.testing.assert_close(loaded.best_k_models, saver.best_k_models, rtol=0, atol=0)


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.calls.append((operator, args))
        return operator(*args, **kwargs or {})


def test_the_restore_point_copies_each_buffer_once_in_one_call_for_each_type():
    layers, mask = nn.Sequential(*(nn.BatchNorm1d(2) for _ in range(50))), torch.ones(4, 4, dtype=torch.bool)
    for layer in layers:
        layer.register_buffer("mask", mask)
        layer.register_buffer("constant", torch.ones(3), persistent=False)
    buffers = Buffers(layers)
    buffers.keep()
    layers(torch.randn(4, 2))
    mask.data.tril_()
    with Operators() as seen:
        buffers.keep()
    copied = [Counter(each.dtype for each in args[1]) for _, args in seen.calls]
    assert copied == [{torch.float32: 100}, {torch.int64: 50}, {torch.bool: 1}]
    state = {key: each for key, each in layers.state_dict().items() if not key.endswith(("weight", "bias"))}
    torch.testing.assert_close(buffers.kept(), state, rtol=0, atol=0)


@pytest.mark.parametrize("method", ["update", "forward"])
def test_the_restore_point_copies_no_item_of_a_metrics_list(method):
    metric, objects = CatMetric(), MetricObjects()
    objects.name(metric, "all")
    for index in range(5):
        getattr(metric, method)(torch.tensor([float(index)]))
        with Operators() as seen:
            snapshot = objects.snapshot()
        assert not seen.calls
    metric.reset()
    objects.restore(snapshot)
    assert metric.compute().tolist() == [0, 1, 2, 3, 4]
