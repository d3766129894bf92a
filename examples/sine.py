"""Learns sin(x), and leaves its weights in model.ckpt. examples/service.py runs it as a job.

python examples/sine.py EPOCHS
"""

import sys

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import stepwell as sw


class Sine(sw.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(1, 32), nn.Tanh(), nn.Linear(32, 1))

    def forward(self, inputs):
        return self.layers(inputs[:, None])[:, 0]

    def training_step(self, batch, batch_idx):
        return nn.functional.mse_loss(self(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.02)

    def train_dataloader(self):
        inputs = torch.linspace(-3, 3, 512)
        return DataLoader(TensorDataset(inputs, inputs.sin()), batch_size=32, shuffle=True)


if __name__ == "__main__":
    sw.seed_everything(0)
    trainer = sw.Trainer(max_epochs=int(sys.argv[1]), logger=False, enable_progress_bar=False)
    try:
        trainer.fit(Sine())
    finally:
        trainer.save_checkpoint("model.ckpt")
