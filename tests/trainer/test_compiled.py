import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters
from torchmetrics import MeanSquaredError

from tests.distributed.ranks import ddp_flags, results_of
from tests.models import Boom, Regressor, fail_at, quiet_trainer
from tests.torch_versions import VARIES_COUNTERS


class Counting:
    """A backend that runs the graphs as they are."""

    def __init__(self):
        self.graphs = self.calls = 0

    def __call__(self, graph, inputs):
        def run(*args):
            self.calls += 1
            return graph(*args)

        self.graphs += 1
        return run


class Net(Regressor):
    def __init__(self):
        super().__init__()
        self.layer = nn.Sequential(nn.Sequential(nn.Linear(4, 2), nn.BatchNorm1d(2)), nn.Dropout(0.2))

    def training_step(self, batch, batch_idx):
        counters = self.global_step + self.trainer.current_epoch if VARIES_COUNTERS else 0
        loss = self.loss(batch) * (1 + counters) / 16
        self.log("loss", loss, on_epoch=True)
        self.log_dict({"twice": loss * 2}, prog_bar=True)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch))


def in_place(module, backend):
    module.compile(backend=backend)
    return module


def submodules(module, backend):
    module.layer[0] = torch.compile(module.layer[0], backend=backend)
    module.layer = torch.compile(module.layer, backend=backend)
    return module


def assigned(module, backend):
    module.training_step = torch.compile(module.training_step, backend=backend)
    return module


def decorated(module, backend):
    class Decorated(Net):
        training_step = torch.compile(backend=backend)(Net.training_step)

    module.__class__ = Decorated
    return module


def wrapped(module, backend):
    return torch.compile(module, backend=backend)


def plain(module, backend):
    return module


@pytest.fixture(autouse=True)
def _nothing_compiled():
    torch.compiler.reset()


def built(way, backend="eager", kind=Net):
    torch.manual_seed(0)
    return way(kind(), backend)


def outcome(trainer):
    return [*trainer.module.state_dict().values()], dict(trainer.callback_metrics)


def fitted(module, **flags):
    """The outcome of three epochs, and how many frames had been compiled after each batch."""
    trainer, frames = quiet_trainer(max_epochs=3, **flags), []
    trainer.on("train_batch.completed", lambda _: frames.append(counters["frames"]["total"]))
    trainer.fit(module)
    return outcome(trainer), frames


def assert_same(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@pytest.mark.parametrize("way", [wrapped, in_place, submodules, assigned, decorated])
def test_it_is_compiled_once_and_resumes_to_the_bits_of_an_uncompiled_run(way):
    expected, backend = fitted(built(plain), enable_checkpointing=False)[0], Counting()
    found, frames = fitted(built(way, backend), enable_checkpointing=False)
    assert_same(found, expected)
    assert len(set(frames)) == 1 and backend.calls >= 12
    assert getattr(torch.compiler.config, "dynamic_sources", "") == ""

    with pytest.raises(Boom):
        fail_at(quiet_trainer(max_epochs=3), 6, "backward.started").fit(built(way, backend))
    trainer, steps = quiet_trainer(max_epochs=3, resume="strict"), []
    trainer.on("train_batch.completed", steps.append)
    trainer.fit(built(way, backend), ckpt_path="auto")
    assert_same(outcome(trainer), expected)
    assert len(steps) == 6


def test_using_the_batch_index_costs_one_more_compilation():
    class Indexed(Regressor):
        def training_step(self, batch, batch_idx):
            return self.loss(batch) / (1 + batch_idx)

    found, frames = fitted(built(assigned, kind=Indexed))
    assert_same(found, fitted(built(plain, kind=Indexed))[0])
    assert set(frames[1:]) == {frames[0] + 1}


class Tuned(Net):
    """Has everything that a checkpoint keeps by a name within the module."""

    def __init__(self):
        super().__init__()
        self.layer[1].error = MeanSquaredError()

    def parts(self):
        return {type(each): each for each in self.modules()}

    def configure_optimizers(self):
        return torch.optim.SGD(self.parts()[nn.Linear].parameters(), lr=0.1, momentum=0.9)

    def on_train_batch_end(self, outputs, batch, batch_idx):
        parts = self.parts()
        parts[MeanSquaredError].update(parts[nn.Linear].bias.detach(), batch[1][0])
        self.log("error", parts[MeanSquaredError], on_step=False, on_epoch=True)
        if self.global_step == 2:
            parts[nn.Linear].bias.requires_grad = False
            self.trainer.optimizers[0].add_param_group({"params": parts[nn.BatchNorm1d].parameters()})


@pytest.mark.parametrize(("saved", "loaded"), [(submodules, plain), (plain, submodules), (wrapped, plain)])
def test_compiled_and_uncompiled_modules_take_each_others_checkpoints(saved, loaded):
    expected = fitted(built(plain, kind=Tuned), enable_checkpointing=False)[0]
    with pytest.raises(Boom):
        fail_at(quiet_trainer(), 6).fit(built(saved, kind=Tuned))
    trainer, steps = quiet_trainer(max_epochs=3, resume="strict"), []
    trainer.on("train_batch.completed", steps.append)
    trainer.fit(built(loaded, kind=Tuned), ckpt_path="auto")
    assert_same(outcome(trainer), expected)
    assert len(steps) == 6

    class Late(Tuned):
        def configure_model(self):
            saved(self, "eager")

    trainer.save_checkpoint("end.ckpt")
    assert_same([*Late.load_from_checkpoint("end.ckpt").state_dict().values()], expected[0])


def _on_a_rank():
    expected = fitted(built(plain), enable_checkpointing=False, **ddp_flags())[0]
    for way in (wrapped, submodules):
        backend = Counting()
        found, frames = fitted(built(way, backend), enable_checkpointing=False, **ddp_flags())
        assert_same(found, expected)
        assert len(set(frames)) == 1 and backend.calls >= 6, frames
    with pytest.raises(Boom):
        fail_at(quiet_trainer(max_epochs=3, **ddp_flags()), 3).fit(built(submodules))
    trainer, steps = quiet_trainer(max_epochs=3, resume="strict", **ddp_flags()), []
    trainer.on("train_batch.completed", steps.append)
    trainer.fit(built(plain), ckpt_path="auto")
    assert_same(outcome(trainer), expected)
    return len(steps)


@pytest.mark.slow
def test_under_ddp():
    assert results_of(_on_a_rank, 2) == [3, 3]


class CompiledLate(Net):
    def configure_model(self):
        assigned(self, "eager")
        self.frames = set()

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.frames.add(counters["frames"]["total"])
        self.log("counts", len(self.frames))


@pytest.mark.slow
def test_a_spawned_worker_compiles_once(monkeypatch, pytestconfig):
    monkeypatch.syspath_prepend(pytestconfig.rootpath)
    trainer = quiet_trainer(accelerator="cpu", devices=2, strategy="ddp_spawn")
    trainer.fit(CompiledLate())
    assert trainer.callback_metrics["counts"] == 1


@pytest.mark.slow
def test_with_inductor():
    found, frames = fitted(built(wrapped, "inductor"), enable_checkpointing=False)
    assert len(set(frames)) == 1
    with pytest.raises(Boom):
        fail_at(quiet_trainer(max_epochs=3), 6).fit(built(wrapped, "inductor"))
    torch.compiler.reset()
    trainer = quiet_trainer(max_epochs=3, resume="strict")
    trainer.fit(built(wrapped, "inductor"), ckpt_path="auto")
    assert_same(outcome(trainer), found)
    loaded = Net.load_from_checkpoint(trainer.checkpoint_callback.best_model_path)
    assert_same([*loaded.state_dict().values()], found[0])


def test_a_manual_step_is_compiled_once():
    class Manual(Regressor):
        automatic_optimization = False

        def training_step(self, batch, batch_idx):
            optimizer, loss = self.optimizers(), self.loss(batch)
            optimizer.zero_grad()
            self.manual_backward(loss)
            optimizer.step()

    found, frames = fitted(built(assigned, kind=Manual))
    assert_same(found, fitted(built(plain, kind=Manual))[0])
    assert len(set(frames)) == 1
