"""Streams with `read_ahead = False`, whose batches and state depend on the model."""

from functools import partial

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

import stepwell as sw
from tests.core.parts import assert_same_bits
from tests.models import Boom, boom, quiet_trainer

BATCHES = 5


class Walk(IterableDataset):
    read_ahead = False

    def __init__(self, layer):
        self.layer, self.state = layer, {"place": torch.ones(3, 2), "given": 0}

    def __iter__(self):
        while self.state["given"] < BATCHES:
            place = self.layer(self.state["place"]).detach().tanh() + torch.randn(3, 2)
            self.state = {"place": place, "given": self.state["given"] + 1}
            yield place
        self.state = {**self.state, "given": 0}

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


class Walker(sw.Module):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__()
        self.layer = torch.nn.Linear(2, 2)

    def training_step(self, batch, batch_idx):
        return (self.layer(batch) - torch.randn(3, 2)).square().mean()

    def validation_step(self, batch, batch_idx):
        pass

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.1)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]

    def train_dataloader(self):
        return Walk(self.layer)

    def val_dataloader(self):
        return [torch.ones(1)]


def by_hand(window):
    module = Walker()
    (optimizer,), (scheduler,) = module.configure_optimizers()
    walk = module.train_dataloader()
    for _ in range(2):
        for count, batch in enumerate(walk, 1):
            (module.training_step(batch, 0) / window).backward()
            if count % window == 0 or count == BATCHES:
                optimizer.step()
                optimizer.zero_grad()
        scheduler.step()
    return module.state_dict()


def trainer_for(window=1):
    return quiet_trainer(enable_checkpointing=False, auto_save=True, resume="strict", accumulate_grad_batches=window)


@pytest.mark.parametrize("window", [1, 2])
def test_a_live_stream_trains_like_a_plain_loop_and_ends_its_windows_and_epochs(window):
    trainer, validated = trainer_for(window), []
    trainer.on("validation.completed", lambda event: validated.append(trainer.global_step))
    trainer.fit(module := Walker())
    assert_same_bits(module.state_dict(), by_hand(window))
    assert validated[-2:] == ([5, 10] if window == 1 else [3, 6])


@pytest.mark.parametrize("window", [1, 2])
@pytest.mark.parametrize(
    "signal", ["fetch.completed", "backward.started", "optimizer_step.completed", "train_batch.processed"]
)
def test_a_save_at_any_time_resumes_exactly(signal, window):
    trainer, paths = trainer_for(window), []

    @trainer.on(signal, when=lambda event: trainer.training, name="save")
    def save(event):
        paths.append(f"{len(paths)}.ckpt")
        trainer.save_checkpoint(paths[-1])

    trainer.fit(Walker())
    assert len(paths) >= 6
    for path in paths[:7]:
        trainer = trainer_for(window)
        trainer.on(signal, lambda event: None, name="save")
        trainer.fit(module := Walker(), ckpt_path=path)
        assert_same_bits(module.state_dict(), by_hand(window))


@pytest.mark.parametrize("step", [0, 2, 5, 7])
def test_a_rewind_plays_the_same_again(step):
    trainer, points, batches = trainer_for(), [], []
    trainer.on("train_batch.started", batches.append)
    end = partial(trainer.on, "train_batch.completed", once=True)
    end(lambda _: points.append(trainer.capture()), when=lambda _: len(batches) == step + 1)
    end(lambda _: trainer.rewind(points[0]), when=lambda _: len(batches) == 9)
    trainer.fit(module := Walker())
    assert len(batches) == 18 - step
    assert_same_bits(module.state_dict(), by_hand(1))


def test_a_resume_between_two_optimizers_says_that_the_batch_is_lost():
    class Two(Walker):
        def training_step(self, batch, batch_idx, optimizer_idx):
            return super().training_step(batch, batch_idx)

        def configure_optimizers(self):
            return [torch.optim.SGD([each], lr=0.1) for each in self.parameters()]

    trainer = trainer_for()
    trainer.on("forward.started", boom, when=lambda event: (event.batch_idx, event.optimizer_idx) == (2, 1))
    with pytest.raises(Boom):
        trainer.fit(Two())
    with pytest.raises(sw.MisconfigurationException, match="model that its batch was made from"):
        trainer_for().fit(Two(), ckpt_path="auto")


def test_a_dataset_speaks_for_its_loader_which_may_have_no_workers():
    module, trainer, given = Walker(), quiet_trainer(max_epochs=1, enable_checkpointing=False), []
    walk = Walk(module.layer)
    trainer.on("train_batch.started", lambda event: given.append(walk.state["given"]))
    trainer.fit(module, DataLoader(walk, batch_size=None))
    assert given == [1, 2, 3, 4, 5]
    with pytest.raises(sw.MisconfigurationException, match="num_workers=0"):
        quiet_trainer().fit(module, DataLoader(walk, num_workers=1))
