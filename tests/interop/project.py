"""A project written for Lightning, which knows nothing of Stepwell."""

import lightning.pytorch as pl
import torch
import torchmetrics
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

CALLBACK_HOOKS = [name for name in vars(pl.Callback) if name.startswith("on_") and "checkpoint" not in name]
MODULE_HOOKS = [name for name in vars(pl.core.hooks.ModelHooks) if name.startswith("on_")]


def loader(size=16, seed=0, **options):
    x = torch.randn(size, 4, generator=torch.Generator().manual_seed(seed))
    return DataLoader(TensorDataset(x, (x.sum(1) > 0).long()), batch_size=4, **options)


class Data(pl.LightningDataModule):
    def __init__(self, size=16, shuffle=False):
        super().__init__()
        self.save_hyperparameters()
        self.stages = []

    def setup(self, stage):
        self.stages.append(str(getattr(stage, "value", stage)))

    def train_dataloader(self):
        return loader(self.hparams.size, shuffle=self.hparams.shuffle)

    def val_dataloader(self):
        return loader(10, 1)

    def test_dataloader(self):
        return [loader(6, 2), loader(4, 3)]

    def predict_dataloader(self):
        return loader(6, 4)

    def state_dict(self):
        return {"size": self.hparams.size}

    def load_state_dict(self, state_dict):
        self.loaded = state_dict


class Model(pl.LightningModule):
    def __init__(self, lr=0.05, dropout=0.0, interval="epoch", norm=True, extra=None):
        super().__init__()
        self.save_hyperparameters()
        self.backbone = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6) if norm else nn.Identity(), nn.Tanh())
        self.head = nn.Sequential(nn.Dropout(dropout), nn.Linear(6, 2))
        self.accuracy = torchmetrics.classification.MulticlassAccuracy(2)
        self.example_input_array = torch.zeros(2, 4)

    def forward(self, x):
        return self.head(self.backbone(x))

    def loss(self, batch):
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.log("loss", loss, on_epoch=True, prog_bar=True)
        return loss

    def validation_step(self, batch, batch_idx):
        self.accuracy.update(self(batch[0]).float(), batch[1])
        self.log_dict({"val_loss": self.loss(batch), "accuracy": self.accuracy}, sync_dist=True)

    def test_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("test_loss", self.loss(batch))

    def predict_step(self, batch, batch_idx):
        return self(batch[0])

    def configure_optimizers(self):
        optimizer = torch.optim.Adam([each for each in self.parameters() if each.requires_grad], self.hparams.lr)
        if self.hparams.interval == "plateau":
            plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", patience=0)
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": plateau, "monitor": "val_loss"}}
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return [optimizer], [{"scheduler": scheduler, "interval": self.hparams.interval}]


class Manual(Model):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        for optimizer in self.optimizers():
            self.toggle_optimizer(optimizer)
            loss = self.loss(batch)
            optimizer.zero_grad()
            self.manual_backward(loss)
            self.clip_gradients(optimizer, 0.1, "norm")
            optimizer.step()
            self.untoggle_optimizer(optimizer)
        self.log("loss", self.all_gather(loss).mean())
        if self.trainer.is_last_batch:
            self.lr_schedulers().step()

    def configure_optimizers(self):
        optimizers = [torch.optim.Adam(part.parameters(), 0.05) for part in (self.backbone, self.head)]
        return optimizers, [torch.optim.lr_scheduler.ExponentialLR(optimizers[0], 0.5)]


class Overriding(Model):
    """Each override ends in `super()`."""

    def log(self, name, *args, **kwargs):
        super().log(name.replace("accuracy", "hits"), *args, **kwargs)

    def optimizer_step(self, epoch, batch_idx, optimizer, optimizer_closure):
        optimizer.param_groups[0]["lr"] = 0.01 * (self.global_step + 1)
        super().optimizer_step(epoch, batch_idx, optimizer, optimizer_closure)

    def backward(self, loss, *args, **kwargs):
        super().backward(2 * loss, *args, **kwargs)

    def configure_gradient_clipping(self, optimizer, gradient_clip_val=None, gradient_clip_algorithm=None):
        super().configure_gradient_clipping(optimizer, 0.05, "value")

    def lr_scheduler_step(self, scheduler, metric):
        super().lr_scheduler_step(scheduler, metric)

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return super().on_after_batch_transfer([2 * batch[0], batch[1]], dataloader_idx)

    def on_epoch_end(self):
        raise AssertionError("Lightning 2 has no such hook")


class Lines(pl.loggers.Logger):
    name, version = "lines", 0

    def __init__(self):
        super().__init__()
        self.lines, self.hparams = [], {}

    def log_metrics(self, metrics, step=None):
        self.lines += [(name, step, float(value)) for name, value in metrics.items() if name != "epoch"]

    def log_hyperparams(self, params):
        self.hparams.update(params)


def listening(module, heard):
    """Notes in `heard` each hook of `module` and of the callback that is returned, with its number of arguments."""

    def note(label, original=None):
        def hook(*args, **kwargs):
            heard.append((label, len(args) + len(kwargs)) if "batch_" in label and "train" in label else label)
            return original and original(*args, **kwargs)

        return hook

    for name in (*MODULE_HOOKS, "setup", "teardown", "prepare_data"):
        setattr(module, name, note(name, getattr(module, name)))
    callback = pl.Callback()
    vars(callback).update({name: note(f"callback.{name}") for name in (*CALLBACK_HOOKS, "setup", "teardown")})
    return callback


QUIET = {"enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}


def fitted(trainer_class, module=Model, data=Data, ckpt_path=None, **flags):
    torch.manual_seed(0)
    flags = {"max_epochs": 3, "logger": Lines(), "log_every_n_steps": 1, **QUIET, **flags}
    trainer = trainer_class(**{"default_root_dir": trainer_class.__module__.partition(".")[0], **flags})
    trainer.fit(module(), data(), ckpt_path=ckpt_path)
    return trainer


def assert_same_weights(first, second, **tolerance):
    states = [getattr(each, "lightning_module", each).state_dict() for each in (first, second)]
    torch.testing.assert_close(*states, **{"rtol": 0, "atol": 0, **tolerance})
