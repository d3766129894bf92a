"""Lightning's `StochasticWeightAveraging` swaps the scheduler in mid-fit, and adds an epoch for BatchNorm."""

import lightning.pytorch as pl
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from stepwell.lightning import Trainer
from tests.models import Boom

pytestmark = pytest.mark.filterwarnings("ignore")


class Net(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))

    def training_step(self, batch, batch_idx):
        return self.layers(batch).square().mean()

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.1, momentum=0.9)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)]


def fit(make=Trainer, after_batch=None):
    torch.manual_seed(0)
    averaging = pl.callbacks.StochasticWeightAveraging(0.01, swa_epoch_start=2, annealing_epochs=2)
    trainer = make(max_epochs=4, accelerator="cpu", barebones=True, callbacks=[averaging])
    if after_batch:
        trainer.on(
            "train_batch.completed", lambda event: after_batch(trainer, (trainer.current_epoch, event.batch_idx))
        )
    trainer.fit(net := Net(), DataLoader(torch.randn(16, 4), 4, shuffle=True))
    return [each.tolist() for each in net.state_dict().values()], net.layers[1].momentum


@pytest.mark.parametrize("place", [(0, 1), (2, 1), (4, 1), None], ids=["before", "averaging", "BatchNorm", "finished"])
def test_it_goes_on_as_under_lightning(started, place):
    with started(), pytest.raises(Boom):
        fit(after_batch=lambda trainer, now: now == place and trainer.suspend(Boom()))
        raise Boom
    trained = []
    with started():
        assert fit(after_batch=lambda trainer, now: trained.append(now)) == fit(pl.Trainer)
    assert all(each >= (place or (5, 0)) for each in trained)


@pytest.mark.parametrize(("to", "at"), [((0, 1), (2, 1)), ((1, 1), (3, 1)), ((3, 1), (4, 1))])
def test_it_goes_back_with_a_rewind(to, at):
    points = []

    def go_back(trainer, now):
        if now == to and not points:
            points.append(trainer.capture())
        elif now == at and len(points) == 1:
            points.append(trainer.rewind(points[0]))

    assert fit(after_batch=go_back) == fit(pl.Trainer) and len(points) == 2
