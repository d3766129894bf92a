"""K-fold cross-validation, as a loop of your own around the built-in `FitLoop`.

Like every `Loop`, it has signals ("k_fold.completed" and so on) and a place in checkpoints. Press Ctrl-C in the
middle of a fold and run it again: it continues within that fold, and ends on the same scores.
"""

import argparse
import copy
import statistics
import sys
from dataclasses import dataclass, field

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Subset, TensorDataset

import stepwell as sw
from stepwell.loops import BaseProgress, Loop


class Folds(sw.DataModule):
    """The digits in `count` parts. The part numbered `fold` is for validation, and the others are for training."""

    def __init__(self, count):
        super().__init__()
        digits = load_digits()
        self.dataset = TensorDataset(torch.tensor(digits.data, dtype=torch.float32) / 16, torch.tensor(digits.target))
        self.parts = torch.randperm(len(self.dataset), generator=torch.Generator().manual_seed(0)) % count
        self.count, self.fold = count, 0

    def train_dataloader(self):
        return DataLoader(self.rows(self.parts != self.fold), batch_size=32, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.rows(self.parts == self.fold), batch_size=128)

    def rows(self, mask):
        return Subset(self.dataset, mask.nonzero().flatten().tolist())

    # A resumed run gets this back before it asks for the loaders.
    def state_dict(self):
        return {"fold": self.fold}

    def load_state_dict(self, state_dict):
        self.fold = state_dict["fold"]


@dataclass
class FoldProgress(BaseProgress):
    """As an attribute of a loop, this is saved and restored with it."""

    scores: list[float] = field(default_factory=list)


class KFold(Loop):
    """One `advance` is one fold: a whole run of `fit_loop`, from the same first weights."""

    def __init__(self, fit_loop, monitor):
        super().__init__()
        self.fit_loop = fit_loop  # An attribute that is a loop is a child.
        self.monitor = monitor
        self.progress = FoldProgress()
        self.first_weights = None

    @property
    def done(self):
        return len(self.progress.scores) >= self.trainer.datamodule.count

    def reset(self):
        if not self.restarting:
            self.progress.scores = []
            self.first_weights = copy.deepcopy(self.trainer.module.state_dict())

    def advance(self):
        # An interrupted `advance` is called again. If the fold's training had begun, the child knows where it was.
        if not self.fit_loop.restarting:
            self.begin_fold(len(self.progress.scores))
        self.fit_loop.run()
        self.progress.scores.append(float(self.trainer.callback_metrics[self.monitor]))

    def begin_fold(self, fold):
        trainer = self.trainer
        trainer.datamodule.fold = fold
        trainer.data.reload()
        trainer.module.load_state_dict(self.first_weights)
        trainer.optimization.configure()
        self.fit_loop.start_over()

    def on_save_checkpoint(self):
        return {"first_weights": self.first_weights}

    def on_load_checkpoint(self, state_dict):
        self.first_weights = state_dict["first_weights"]


class Classifier(sw.Module):
    def __init__(self, width=64):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(64, width), nn.ReLU(), nn.Dropout(0.2), nn.Linear(width, 10))

    def training_step(self, batch, batch_idx):
        images, labels = batch
        return F.cross_entropy(self.net(images), labels)

    def validation_step(self, batch, batch_idx):
        images, labels = batch
        self.log("val_accuracy", (self.net(images).argmax(1) == labels).float().mean(), prog_bar=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=5e-3)


def make_trainer(epochs, root):
    # No fold's model is worth keeping, so the only checkpoint is the one that an interruption writes.
    trainer = sw.Trainer(
        max_epochs=epochs, default_root_dir=root, logger=False, enable_checkpointing=False, auto_save=True
    )
    trainer.fit_loop = KFold(trainer.fit_loop, monitor="val_accuracy")
    return trainer


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folds", type=int, default=5, choices=range(2, 21), metavar="2..20")
    parser.add_argument("--epochs", type=int, default=20, help="for each fold")
    parser.add_argument("--root", default="runs/kfold", help="the folder for the checkpoint")
    args = parser.parse_args()

    sw.seed_everything(0)
    trainer = make_trainer(args.epochs, args.root)
    trainer.fit(Classifier(), datamodule=Folds(args.folds), ckpt_path="auto")

    scores = trainer.fit_loop.progress.scores
    for fold, score in enumerate(scores):
        print(f"fold {fold}: {score:.3f}")
    print(f"accuracy {statistics.mean(scores):.3f} ± {statistics.stdev(scores):.3f}")


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        print("Interrupted. Run the same command again to continue.")
        sys.exit(130)
