"""Layers that override `train` hear of each change of their mode."""

import pytest
import torch
from torch import nn

import stepwell as sw
from tests.core.test_odd_optimization import trainer

ROWS = [torch.ones(2, 2)] * 2


class Listening(nn.Sequential):
    def __init__(self, *layers):
        super().__init__(*layers)
        self.heard = []

    def train(self, mode=True):
        self.heard.append(mode)
        return super().train(mode)


class Net(sw.Module):
    def __init__(self):
        super().__init__()
        self.example_input_array = ROWS[0]
        self.live = Listening(nn.Linear(2, 2), nn.Dropout().eval())
        self.frozen = Listening(nn.Linear(2, 2), nn.Dropout()).eval()
        self.frozen[1].train()

    def forward(self, rows):
        return self.frozen(self.live(rows)).sum()

    def training_step(self, batch, batch_idx):
        assert self.live.heard[-1:] != [False]
        return self(batch)

    def validation_step(self, batch, batch_idx):
        assert not any(each.training for each in self.modules())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


@pytest.mark.parametrize(
    "run",
    [
        lambda net: trainer(max_epochs=2).fit(net, ROWS, ROWS),
        lambda net: trainer().validate(net, ROWS, verbose=False),
        lambda net: trainer().predict(net, ROWS),
        lambda net: trainer(enable_model_summary=True, limit_val_batches=0).fit(net, ROWS),
    ],
    ids=["fit", "validate", "predict", "summary"],
)
def test_modes_come_back_through_train_and_each_layer_keeps_its_own(run):
    net = Net()
    before = [each.training for each in net.modules()]
    run(net)
    assert [each.training for each in net.modules()] == before
    assert net.live.heard[-2:] == [False, True]
    assert True not in net.frozen.heard


def test_a_train_method_that_leaves_its_own_flag_alone_is_called_too():
    class Forwarding(nn.Sequential):
        def train(self, mode=True):
            self.dropping = mode
            return self

    net = Net()
    net.extra = Forwarding()
    trainer().predict(net, ROWS)
    assert net.extra.dropping


def test_a_wrapped_models_train_method_is_called():
    model = Listening(nn.Linear(2, 2))
    wrapped = sw.wrap(
        model, lambda model, batch: model(batch).sum(), optimizer=torch.optim.SGD(model.parameters(), 0.1)
    )
    trainer(num_sanity_val_steps=0).fit(wrapped, ROWS, ROWS)
    assert model.heard == [False, True]


def test_a_resume_brings_a_changed_mode_back_through_train(tmp_path):
    class Thawing(Net):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            if self.global_step == 1:
                self.frozen.train()

    first, resumed = trainer(limit_val_batches=0), Thawing()
    first.fit(Thawing(), ROWS)
    first.save_checkpoint(tmp_path / "a.ckpt")
    trainer(max_epochs=2, limit_val_batches=0).fit(resumed, ROWS, ckpt_path=tmp_path / "a.ckpt")
    assert resumed.frozen.heard == [False, True]
    assert resumed.frozen[0].training and not resumed.live[1].training
