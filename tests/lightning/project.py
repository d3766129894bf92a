"""A Lightning project in which everything draws random numbers, so that any change of order shows in the weights."""

import inspect
import random

import lightning.pytorch as pl
import torch
import torchmetrics
from lightning.pytorch.utilities import CombinedLoader
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset

QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "enable_checkpointing": False}
IGNORE_ADVICE = "ignore::UserWarning"


class Noisy(Dataset):
    def __init__(self, size):
        self.rows = torch.arange(size * 3.0).view(size, 3).sin()

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index] + torch.randn(3) / 10 + random.random() / 10


class Stream(IterableDataset):
    def __iter__(self):
        return (torch.randn(3) for _ in range(8))


def loader(size=8):
    return DataLoader(Noisy(size), batch_size=2, shuffle=True)


class Net(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(0.3), nn.Linear(4, 1))
        self.mean = torchmetrics.MeanMetric()

    def forward(self, batch):
        return self.layers(batch if isinstance(batch, torch.Tensor) else sum(batch.values()))

    def loss(self, batch):
        loss = (self(batch) - 1).square().mean()
        self.log("loss", loss, on_epoch=True, prog_bar=True, batch_size=2)
        self.log("noise", random.random(), on_step=False, on_epoch=True, reduce_fx="max", batch_size=2)
        self.mean(loss.detach())
        self.log("mean", self.mean, on_step=False, on_epoch=True, batch_size=2)
        return loss

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("val_loss", self(batch).square().mean() + torch.rand(()), batch_size=2)

    def test_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("test_loss", self(batch).square().mean())

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), 0.05)
        schedulers = torch.optim.lr_scheduler
        return [optimizer], [
            {"scheduler": schedulers.ExponentialLR(optimizer, 0.95), "interval": "step"},
            {"scheduler": schedulers.ExponentialLR(optimizer, 0.9)},
            {"scheduler": schedulers.ReduceLROnPlateau(optimizer, "max", patience=0), "monitor": "loss_epoch"},
        ]

    def train_dataloader(self):
        return loader()

    def val_dataloader(self):
        return loader(4)

    def test_dataloader(self):
        return [loader(4), loader(2)]

    def predict_dataloader(self):
        return loader(4)


class Manual(Net):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.manual_backward(self.loss(batch))
        if batch_idx % 2:
            self.optimizers().step()
            self.optimizers().zero_grad()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.05)


class Streaming(Net):
    def train_dataloader(self):
        return DataLoader(Stream(), batch_size=2)


class Cycling(Net):
    def train_dataloader(self):
        return {"long": loader(10), "short": loader(4)}


class Shortest(Net):
    def train_dataloader(self):
        return CombinedLoader({"long": loader(10), "short": loader(6)}, "min_size")


class Growing(Net):
    def train_dataloader(self):
        return loader(6 + 2 * self.current_epoch)


class Fetching(Net):
    def training_step(self, dataloader_iter):
        batch = next(dataloader_iter)
        return self.loss(batch if isinstance(batch, torch.Tensor) else batch[0])


class Declining(Net):
    def on_train_batch_start(self, batch, batch_idx):
        return -1 if (self.current_epoch, batch_idx) == (1, 2) else None


class OwnSteps(Net):
    def optimizer_step(self, *args, **kwargs):
        super().optimizer_step(*args, **kwargs)

    def backward(self, loss):
        (2 * loss).backward()

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch + torch.rand(())


#: Each module, with the trainer's flags.
SETTINGS = {
    "plain": (Net, {}),
    "accumulating": (Net, {"accumulate_grad_batches": 3, "gradient_clip_val": 0.1}),
    "validating often": (Net, {"val_check_interval": 3, "check_val_every_n_epoch": None, "max_steps": 7}),
    "limited": (Net, {"limit_train_batches": 3, "precision": "bf16-mixed"}),
    "manual": (Manual, {}),
    "stream": (Streaming, {}),
    "cycling": (Cycling, {}),
    "shortest": (Shortest, {}),
    "reloading": (Growing, {"reload_dataloaders_every_n_epochs": 1}),
    "dataloader_iter": (Fetching, {}),
    "declining": (Declining, {}),
    "own steps": (OwnSteps, {"precision": "64-true"}),
}


class Recorder(pl.Callback):
    """Notes each hook, with the counters that it sees and the state of torch's generator."""

    def __init__(self):
        self.heard = []
        for name, _ in inspect.getmembers(pl.Callback, inspect.isfunction):
            if name.startswith("on_") or name in ("setup", "teardown"):
                setattr(self, name, lambda trainer, *args, name=name, **kwargs: self.note(name, trainer, args))

    def note(self, name, trainer, args):
        numbers = [each for each in args if isinstance(each, int)]
        drawn = hash(torch.get_rng_state().numpy().tobytes())
        self.heard.append((name, numbers, trainer.state.stage, repr(trainer.fit_loop.state_dict()), drawn))


class Rows(pl.loggers.Logger):
    name, version = "rows", 0

    def __init__(self):
        super().__init__()
        self.rows = []

    def log_metrics(self, metrics, step=None):
        self.rows.append((step, dict(metrics)))

    def log_hyperparams(self, params):
        pass


def build(kind, setting, **flags):
    module, own = SETTINGS[setting]
    random.seed(0)
    torch.manual_seed(0)
    return kind(**{**QUIET, "max_epochs": 3, "log_every_n_steps": 1, **own, **flags}), module()


def outcome(trainer, module):
    metrics = {name: value.tolist() for name, value in trainer.callback_metrics.items()}
    weights = {name: value.tolist() for name, value in module.state_dict().items()}
    return weights, metrics, trainer.fit_loop.state_dict(), torch.rand(()).item(), random.random()
