"""Train a small convolutional net on handwritten digits, and test its best checkpoint.

Press Ctrl-C at any time and run it again: it continues where it was, and ends on the same figure.
To start afresh, delete runs/digits.
"""

import argparse
import sys

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset, random_split

import stepwell as sw
from stepwell.callbacks import EarlyStopping, ModelCheckpoint


class Digits(sw.DataModule):
    """scikit-learn's 1,797 images of 8×8 pixels: 50% to train on, 20% to validate, and 30% held out for the test."""

    def setup(self, stage):
        digits = load_digits()
        images = torch.tensor(digits.images, dtype=torch.float32).unsqueeze(1) / 16
        dataset = TensorDataset(images, torch.tensor(digits.target))
        # A generator of its own gives the same split in every stage and with every seed.
        self.train, self.val, self.test = random_split(dataset, [0.5, 0.2, 0.3], torch.Generator().manual_seed(0))

    def train_dataloader(self):
        return DataLoader(self.train, batch_size=32, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.val, batch_size=128)

    def test_dataloader(self):
        return DataLoader(self.test, batch_size=128)


def distort(images, strength=0.08):
    """Shifts, turns and stretches each image a little, at random."""
    transforms = torch.eye(2, 3) + strength * torch.randn(len(images), 2, 3)
    return F.grid_sample(images, F.affine_grid(transforms, images.shape, align_corners=False), align_corners=False)


def convolution(inputs, outputs):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU())


class Classifier(sw.Module):
    def __init__(self, width=24, lr=3e-3):
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(
            convolution(1, width),
            convolution(width, 2 * width),
            nn.MaxPool2d(2),
            nn.Flatten(),
            nn.Dropout(0.3),
            nn.Linear(2 * width * 4 * 4, 10),
        )

    def training_step(self, batch, batch_idx):
        images, labels = batch
        loss = F.cross_entropy(self.net(distort(images)), labels)
        self.log("train_loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch, batch_idx):
        self.evaluate(batch, "val")

    def test_step(self, batch, batch_idx):
        self.evaluate(batch, "test")

    def evaluate(self, batch, split):
        images, labels = batch
        logits = self.net(images)
        self.log(f"{split}_loss", F.cross_entropy(logits, labels))
        self.log(f"{split}_accuracy", (logits.argmax(1) == labels).float().mean(), prog_bar=True)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=self.hparams.lr)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, gamma=0.93)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=45, help="at most this many; it stops early if it stalls")
    parser.add_argument("--width", type=int, default=24, help="channels of the first convolution")
    parser.add_argument("--root", default="runs/digits", help="the folder for logs and checkpoints")
    args = parser.parse_args()

    sw.seed_everything(0)
    torch.set_num_threads(1)  # The last bits of a sum depend on the number of threads.
    model, data = Classifier(args.width), Digits()
    trainer = sw.Trainer(
        max_epochs=args.epochs,
        accelerator="cpu",
        default_root_dir=args.root,
        callbacks=[EarlyStopping("val_loss", patience=15), ModelCheckpoint(monitor="val_loss", save_last=True)],
    )

    # Any function can listen to any signal.
    @trainer.on("train_epoch.completed", every=5)
    def report(event):
        accuracy = trainer.callback_metrics["val_accuracy"]
        trainer.print(f"after {trainer.current_epoch + 1} epochs: validation accuracy {accuracy:.3f}")

    trainer.fit(model, datamodule=data, ckpt_path="auto")
    (metrics,) = trainer.test(model, datamodule=data, ckpt_path="best", verbose=False)
    print(f"test accuracy {metrics['test_accuracy']:.3f}")


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        print("Interrupted. Run the same command again to continue.")
        sys.exit(130)
