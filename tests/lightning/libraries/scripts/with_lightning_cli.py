import lightning.pytorch as pl
import torch
import witness
from lightning.pytorch.cli import LightningCLI, OptimizerCallable
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split


class Regressor(pl.LightningModule):
    def __init__(self, activation: nn.Module, width: int = 4, optimizer: OptimizerCallable = torch.optim.Adam):
        super().__init__()
        self.save_hyperparameters()
        self.layers = nn.Sequential(nn.Linear(3, width), activation, nn.Dropout(0.1), nn.Linear(width, 1))
        self.make_optimizer = optimizer

    def forward(self, batch):
        return self.layers(batch[0])

    def training_step(self, batch):
        return nn.functional.mse_loss(self(batch), batch[1])

    def validation_step(self, batch):
        self.log("val_loss", nn.functional.mse_loss(self(batch), batch[1]))

    def configure_optimizers(self):
        return self.make_optimizer(self.parameters())


class Points(pl.LightningDataModule):
    def __init__(self, batch_size: int = 4):
        super().__init__()
        self.save_hyperparameters()
        inputs = torch.randn(40, 3)
        self.train, self.val = random_split(TensorDataset(inputs, inputs.sum(1, keepdim=True)), [32, 8])

    def train_dataloader(self):
        return DataLoader(self.train, batch_size=self.hparams.batch_size, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.val, batch_size=self.hparams.batch_size)

    predict_dataloader = val_dataloader


if __name__ == "__main__":
    cli = LightningCLI(Regressor, Points)
    best = Regressor.load_from_checkpoint(cli.trainer.checkpoint_callback.best_model_path)
    witness.report(
        model=cli.model,
        best=best,
        predictions=torch.cat(cli.trainer.predict(cli.model, cli.datamodule)),
        loaded=torch.cat(cli.trainer.predict(datamodule=cli.datamodule, ckpt_path="best")),
    )
