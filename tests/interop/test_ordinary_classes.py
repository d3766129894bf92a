"""Lightning's objects as people write them: with other bases first, and with a `Timer` that has run out."""

from abc import ABC
from typing import Generic, Protocol, TypeVar

import lightning.pytorch as pl
import pytest
import torch

from tests.core.test_odd_optimization import trainer

T = TypeVar("T")
ROWS = [torch.ones(2, 3)] * 4


class Net(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(3, 1)

    def training_step(self, batch, batch_idx):
        self.log("loss", loss := self.layer(batch).square().mean())
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class Mixin(ABC):  # noqa: B024
    pass


class Slotted:
    __slots__ = ()


class Shaped(Protocol):
    pass


@pytest.mark.parametrize("first", [ABC, Generic[T], Mixin, Slotted, Shaped])
def test_any_base_may_come_before_lightnings(first, tmp_path):
    subclasses = []

    class Task(first, Net):
        def __init__(self):
            Net.__init__(self)

        def __init_subclass__(cls):
            subclasses.append(cls)

    class Data(first, pl.LightningDataModule):
        def __init__(self):
            pl.LightningDataModule.__init__(self)

        def train_dataloader(self):
            return ROWS

    class Counter(first, pl.Callback):
        count = 0

        def on_train_batch_end(self, *args):
            self.count += 1

    class Saver(first, pl.callbacks.ModelCheckpoint):
        def __init__(self):
            pl.callbacks.ModelCheckpoint.__init__(self, tmp_path, monitor="loss")

    task, data, counter, saver = Task(), Data(), Counter(), Saver()
    trainer(callbacks=[counter, saver], enable_checkpointing=True).fit(task, data)
    assert counter.count == 4 and saver.best_model_path
    assert [type(each) for each in (task, data, counter, saver)] == [Task, Data, Counter, Saver]
    assert "__init_subclass__" not in vars(Data)

    class Later(Task):
        pass

    assert subclasses == [Later]


@pytest.mark.parametrize(("seconds", "steps"), [(0, 1), (3600, 8)])
def test_a_run_whose_timer_had_run_out_goes_on_only_with_more_time(tmp_path, seconds, steps):
    first = trainer(max_epochs=2, callbacks=pl.callbacks.Timer({"seconds": 3600}), max_steps=1)
    first.fit(Net(), ROWS)
    first.save_checkpoint(tmp_path / "a.ckpt")
    second = trainer(max_epochs=2, callbacks=pl.callbacks.Timer({"seconds": seconds}))
    second.fit(Net(), ROWS, ckpt_path=tmp_path / "a.ckpt")
    assert second.global_step == steps
