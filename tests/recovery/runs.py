"""A small run with everything that can go wrong on resume, and ways to interrupt it and compare the outcome."""

import random
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, Dataset, IterableDataset

import stepwell as sw
from stepwell.callbacks import EarlyStopping
from tests.models import Boom


def noise():
    """Draws from all three global generators."""
    return 0.1 * (torch.rand(()).item() + random.gauss(0, 1) + float(np.random.randn()))


class Samples(Dataset):
    def __init__(self, size=10, augmented=True):
        self.inputs = torch.randn(size, 4, generator=torch.Generator().manual_seed(size))
        self.augmented = augmented
        self.loaded = []

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        self.loaded.append(index)
        return self.inputs[index] + (noise() if self.augmented else 0)


class Stream(IterableDataset):
    def __init__(self, size=10):
        self.samples = Samples(size)

    def __iter__(self):
        for index in torch.randperm(len(self.samples)).tolist():
            yield self.samples[index]


class Counting:
    """A loader that keeps its own place, and whose order depends on the passes it has made."""

    def __init__(self):
        self.samples, self.passes, self.place = Samples(), 0, 0

    def __iter__(self):
        while self.place < 5:
            self.place += 1
            yield torch.stack([self.samples[(self.passes + 2 * self.place + at) % 10] for at in (0, 1)])
        self.passes, self.place = self.passes + 1, 0

    def state_dict(self):
        return {"passes": self.passes, "place": self.place}

    def load_state_dict(self, state):
        self.passes, self.place = state["passes"], state["place"]


def stateful(dataset, **options):
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader(dataset, batch_size=2, shuffle=True, **options)


def seeded(**options):
    return sw.data.SeededLoader(DataLoader(Samples(), 2, shuffle=True, **options), seed=3)


DATA = {
    "shuffled": lambda: DataLoader(Samples(), 2, shuffle=True),
    "own generator": lambda: DataLoader(Samples(), 2, shuffle=True, generator=torch.Generator().manual_seed(5)),
    "stream": lambda: DataLoader(Stream(), 2),
    "list": lambda: list(Samples().inputs.split(2)),
    "combined": lambda: {"a": DataLoader(Samples(), 2, shuffle=True), "b": DataLoader(Samples(4), 2, shuffle=True)},
    "combined stream": lambda: {"a": DataLoader(Samples(4), 2, shuffle=True), "b": DataLoader(Stream(), 2)},
    "own state": Counting,
    "torchdata": lambda: stateful(Samples()),
    "seeded": seeded,
}
DATA_IN_WORKERS = {
    "workers": lambda: DataLoader(Samples(), 2, shuffle=True, num_workers=2),
    "persistent": lambda: DataLoader(Samples(augmented=False), 2, shuffle=True, num_workers=1, persistent_workers=True),
    "torchdata workers": lambda: stateful(Samples(), num_workers=1),
    "torchdata plain workers": lambda: stateful(Samples(augmented=False), num_workers=1),
    "seeded persistent": lambda: seeded(num_workers=2, persistent_workers=True),
}


class Net(sw.Module):
    """Dropout, BatchNorm, Adam, a scheduler of each kind, logged values, and hooks that draw random numbers."""

    def __init__(self, optimizers=1):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Dropout(0.3))
        self.head = nn.Linear(6, 1)
        self.register_buffer("trail", torch.zeros((), dtype=torch.float64))
        self.parts = [self] if optimizers == 1 else [self.body, self.head]
        self.parts = [list(part.parameters()) for part in self.parts]

    def loss(self, batch):
        inputs = batch["a"] + batch["b"] if isinstance(batch, dict) else batch
        return (self.head(self.body(inputs)).squeeze(1) - inputs.sum(1) - noise()).square().mean()

    def training_step(self, batch, batch_idx, optimizer_idx=0):
        loss = self.loss(batch)
        self.log("loss", loss, on_epoch=True, batch_size=2)
        return loss

    def on_train_batch_start(self, batch, batch_idx):
        noise()

    def on_train_batch_end(self, outputs, batch, batch_idx):
        inputs = batch["a"] if isinstance(batch, dict) else batch
        loss = (outputs[0] if isinstance(outputs, list) else outputs)["loss"]
        self.trail = self.trail * 0.9 + inputs.sum() + loss + batch_idx + noise()

    def on_train_epoch_start(self):
        noise()

    def on_train_epoch_end(self):
        self.trail = self.trail + self.trainer.callback_metrics["loss_epoch"] + noise()

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log(f"val{dataloader_idx}", self.loss(batch), add_dataloader_idx=False, batch_size=2)

    def configure_optimizers(self):
        optimizers = [torch.optim.Adam(parameters, lr=0.05) for parameters in self.parts]
        plateau = lr_scheduler.ReduceLROnPlateau(optimizers[0], patience=0, threshold=0.9)
        return optimizers, [
            {"scheduler": lr_scheduler.ExponentialLR(optimizers[-1], 0.9), "interval": "step"},
            lr_scheduler.StepLR(optimizers[0], 1, 0.8),
            {"scheduler": plateau, "monitor": "loss_epoch"},
        ]


class Collecting(Net):
    """Keeps its validation outputs in a list that no checkpoint holds."""

    def on_validation_start(self):
        self.losses = []

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.losses.append(self.loss(batch))

    def on_validation_epoch_end(self):
        self.log("val0", torch.stack(self.losses).median())


class Manual(Net):
    """Accumulates over two batches by hand."""

    automatic_optimization = False

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        self.manual_backward(loss)
        if batch_idx % 2:
            self.optimizers().step()
            self.optimizers().zero_grad()
            self.lr_schedulers()[0].step()
        return loss


class Tally:
    """A user's plugin with a state."""

    def __init__(self):
        self.heard = []

    def attach(self, runtime):
        runtime.on("train_batch.completed", self.note)
        runtime.on("train_epoch.completed", self.note)

    def note(self, event):
        self.heard.append(event.batch.sum().item() if isinstance(getattr(event, "batch", 0), torch.Tensor) else None)

    def state_dict(self):
        return {"heard": self.heard}

    def load_state_dict(self, state):
        self.heard = list(state["heard"])


@dataclass
class Setup:
    module: type = Net
    optimizers: int = 1
    data: str = "shuffled"
    flags: dict = field(default_factory=dict)
    callbacks: object = list

    def build(self, folder, seed=0):
        """A new trainer and its `fit`. Another `seed` shows that nothing rests on the seed of the first process."""
        sw.seed_everything(0)
        module, train = self.module(self.optimizers), {**DATA, **DATA_IN_WORKERS}[self.data]()
        validation = [DataLoader(Samples(4), 2, shuffle=True), DataLoader(Samples(2), 2)]
        flags = {
            "max_epochs": 2,
            "num_sanity_val_steps": 1,
            "logger": False,
            "enable_progress_bar": False,
            "enable_model_summary": False,
            "enable_checkpointing": False,
            "auto_save": True,
            "default_root_dir": folder,
            **self.flags,
        }
        callbacks = [EarlyStopping("val0", patience=9), *self.callbacks()]
        trainer = sw.Trainer(callbacks=callbacks, plugins=[Tally()], **flags)

        def fit(**options):
            sw.seed_everything(seed)
            trainer.fit(module, train, validation, **options)
            return outcome(trainer)

        return trainer, fit

    def unbroken(self):
        """The outcome of a run that nothing interrupts, and the signals that it sends once it can be saved."""
        trainer, fit = self.build(tempfile.mkdtemp(dir="."))
        signals = []
        trainer.on("restore.completed", lambda _: trainer.on("*", lambda e: signals.append(e.name), durable=True))
        return fit(), [name for name in signals if not name.startswith(("teardown", "run"))]

    def interrupted(self, *places, action="raise"):
        """The outcome after an interruption at each place, counted in signals from the start of each attempt."""
        folder, path = Path(tempfile.mkdtemp(dir=".")), None
        for attempt, place in enumerate(places):
            trainer, fit = self.build(folder, seed=attempt)
            target = folder / (f"{attempt}.ckpt" if action == "save" else ".pl_auto_save.ckpt")
            interrupt_at(trainer, place, action, target)
            try:
                result = fit(ckpt_path=path)
            except Boom:
                if (folder / ".pl_auto_save.torn.ckpt").exists() or sw.load_checkpoint(target)["stepwell"]["torn"]:
                    return None
            else:
                if action != "suspend" or trainer.state.finished:
                    return result
            path = target
        return self.build(folder, seed=len(places))[1](ckpt_path=path)


def interrupt_at(trainer, place, action, path):
    left = place + 1

    def count(event):
        nonlocal left
        if event.machine in ("checkpoint", "teardown", "run") or event.state in ("failed", "suspended"):
            return
        left -= 1
        if left == 0 and action == "suspend":
            trainer.suspend()
        elif left == 0:
            if action == "save":
                trainer.save_checkpoint(path)
            raise Boom

    # Before the module's hooks on one place, and after them on the next.
    order = sw.Order.USER + (1 if place % 2 else -1)
    trainer.on("restore.completed", lambda _: trainer.on("*", count, durable=True, order=order))


def outcome(trainer):
    return {
        "weights": trainer.module.state_dict(),
        "optimizers": [optimizer.state_dict() for optimizer in trainer.optimizers],
        "schedulers": [config.scheduler.state_dict() for config in trainer.lr_scheduler_configs],
        "step": (trainer.current_epoch, trainer.global_step),
        "metrics": dict(trainer.callback_metrics),
        "early stopping": trainer.early_stopping_callback.state_dict(),
        "plugin": next(plugin.heard for plugin in trainer.plugins if isinstance(plugin, Tally)),
        "next draw": noise(),
    }


def differences(first, second, where=""):
    """The places at which two outcomes differ in any bit."""
    if isinstance(first, dict) and isinstance(second, dict) and first.keys() == second.keys():
        return [each for key in first for each in differences(first[key], second[key], f"{where}/{key}")]
    if isinstance(first, list) and isinstance(second, list) and len(first) == len(second):
        return differences(dict(enumerate(first)), dict(enumerate(second)), where)
    return [] if (torch.equal(first, second) if isinstance(first, torch.Tensor) else first == second) else [where]
