"""A generative adversarial network that draws digits: two optimizers, which take turns on each batch.

During an optimizer's turn only its own parameters get gradients, so neither network needs detaching or freezing.
"""

import argparse

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

import stepwell as sw

PIXELS = 8 * 8
SHADES = " .:+#@"


def perceptron(inputs, width, outputs):
    return nn.Sequential(
        nn.Linear(inputs, width),
        nn.LeakyReLU(0.2),
        nn.Linear(width, width),
        nn.LeakyReLU(0.2),
        nn.Linear(width, outputs),
    )


class GAN(sw.Module):
    def __init__(self, width=128, noise=16, lr=1e-3):
        super().__init__()
        self.save_hyperparameters()
        self.generator = nn.Sequential(perceptron(noise, width, PIXELS), nn.Sigmoid())
        self.discriminator = perceptron(PIXELS, width, 1)

    def draw(self, count):
        return self.generator(torch.randn(count, self.hparams.noise, device=self.device))

    def verdict_loss(self, images, real):
        """How far the discriminator is from calling all `images` real, or all of them fake."""
        logits = self.discriminator(images)
        return F.binary_cross_entropy_with_logits(logits, torch.full_like(logits, real))

    def training_step(self, images, batch_idx, optimizer_idx):
        fakes = self.draw(len(images))
        if optimizer_idx == 0:
            loss = self.verdict_loss(images, real=True) + self.verdict_loss(fakes, real=False)
            self.log("discriminator_loss", loss, prog_bar=True)
        else:
            loss = self.verdict_loss(fakes, real=True)
            self.log("generator_loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self):
        networks = self.discriminator, self.generator
        return [torch.optim.Adam(each.parameters(), lr=self.hparams.lr, betas=(0.5, 0.999)) for each in networks]


def as_text(images):
    """The images side by side, two characters to a pixel."""
    rows = (images.view(-1, 8, 8).transpose(0, 1) * (len(SHADES) - 1)).round().int().tolist()
    return "\n".join("".join(2 * SHADES[pixel] for image in row for pixel in image) for row in rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=150)
    parser.add_argument("--width", type=int, default=128, help="units in each hidden layer")
    parser.add_argument("--root", default="runs/gan", help="the folder for logs and checkpoints")
    args = parser.parse_args()

    sw.seed_everything(0)
    images = torch.tensor(load_digits().data, dtype=torch.float32) / 16
    model = GAN(args.width)
    trainer = sw.Trainer(max_epochs=args.epochs, default_root_dir=args.root)
    trainer.fit(model, DataLoader(images, batch_size=64, shuffle=True), ckpt_path="auto")

    with torch.no_grad():
        print(as_text(model.draw(5)))
        error = (model.draw(len(images)).mean(0) - images.mean(0)).abs().mean()
    print(f"the mean drawing is off the mean digit by {error:.3f} a pixel")


if __name__ == "__main__":
    main()
