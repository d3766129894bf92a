"""A script for either trainer: two folds, with a time-stamped folder. It sends itself SIGNAL after step AT."""

import importlib
import json
import os
import signal
import sys
import time

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

package = importlib.import_module(sys.argv[1])
IS_OURS = sys.argv[1] == "stepwell"
callbacks, loggers = (importlib.import_module(f"{sys.argv[1]}.{name}") for name in ("callbacks", "loggers"))
SCALE = 1.0


class Model(package.Module if IS_OURS else package.LightningModule):
    def __init__(self, fold):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 1))
        self.fold, self.losses = fold, []

    def loss(self, batch):
        return SCALE * nn.functional.mse_loss(self.layers(batch[0]), batch[1])

    def training_step(self, batch, batch_idx):
        step = 12 * self.fold + self.global_step
        if self.trainer.is_global_zero:
            print("step", step, flush=True)
            if str(step) == os.environ.get("AT"):
                if os.environ["SIGNAL"] == "SIGKILL":
                    time.sleep(0.5)  # For the save in the background.
                signal.raise_signal(getattr(signal, os.environ["SIGNAL"]))
        self.losses.append((loss := self.loss(batch)).item())
        self.log("loss", loss)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val", self.loss(batch), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.02)


class History(package.Callback):
    def __init__(self):
        self.scores = []

    def on_train_epoch_end(self, trainer, module):
        self.scores.append(float(trainer.callback_metrics["val"]))


def fold(number, strategy, devices):
    data = TensorDataset(torch.randn(16 * devices, 4), torch.randn(16 * devices, 1))
    folder = f"runs/{time.time_ns()}"
    model, history = Model(number), History()
    saver = callbacks.ModelCheckpoint(monitor="val", save_top_k=2)
    # Under ddp_spawn, Lightning's main process doesn't learn which version its workers chose.
    logger = loggers.CSVLogger(folder, version=0 if strategy == "ddp_spawn" else None)
    flags = {"enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu", "devices": devices}
    trainer = package.Trainer(
        max_epochs=3, callbacks=[saver, history], logger=logger, log_every_n_steps=1, strategy=strategy, **flags
    )
    trainer.fit(model, DataLoader(data, batch_size=4, shuffle=True), DataLoader(data, batch_size=8))
    if not trainer.is_global_zero:
        return None
    with open(os.path.join(logger.log_dir, "metrics.csv")) as file:
        rows = file.read()
    return {
        "weights": [each.tolist() for each in model.state_dict().values()],
        "best": [each.tolist() for each in torch.load(saver.best_model_path)["state_dict"].values()],
        "files": (os.path.basename(saver.best_model_path), sorted(os.listdir(os.path.dirname(saver.best_model_path)))),
        "collected": (model.losses, history.scores, rows),
        "trainer": (trainer.global_step, trainer.current_epoch, float(trainer.callback_metrics["val"])),
        "drawn": torch.rand(1).item(),
    }


if __name__ == "__main__":
    package.seed_everything(0)
    strategy = sys.argv[2] if sys.argv[2:] else "auto"
    results = [fold(number, strategy, 1 if strategy == "auto" else 2) for number in range(2)]
    if results[0]:
        print("result", json.dumps(results))
