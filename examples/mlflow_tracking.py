"""Log to a local MLflow store, and go on in the same MLflow run after an interruption.

Needs: pip install mlflow scikit-learn
To look at it: mlflow ui --backend-store-uri sqlite:///runs/mlflow/mlflow.db
"""

import argparse
import os
import sys
import time
from pathlib import Path

os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")  # MLflow reads it on import.

import torch
from mlflow import MlflowClient
from mlflow.entities import Metric, Param
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset, random_split

import stepwell as sw
from stepwell.loggers import Logger


class MLflowLogger(Logger):
    """A logger, and also a plugin, whose state in each checkpoint is the id of its MLflow run."""

    def __init__(self, uri, experiment):
        self.client, self.experiment_name = MlflowClient(uri), experiment
        self.run_id, self.params, self.is_open = None, {}, False

    def attach(self, trainer):
        # By now a checkpoint has said which run this is, if there was one.
        trainer.on("restore.completed", lambda event: self.open(), when=lambda event: event.trainer.is_global_zero)

    def state_dict(self):
        return {"run_id": self.run_id}

    def load_state_dict(self, state):
        self.run_id = state["run_id"]

    def open(self):
        if self.run_id is None:
            found = self.client.get_experiment_by_name(self.experiment_name)
            experiment_id = found.experiment_id if found else self.client.create_experiment(self.experiment_name)
            self.run_id = self.client.create_run(experiment_id).info.run_id
        self.is_open = True
        self.client.update_run(self.run_id, status="RUNNING")
        self.client.log_batch(self.run_id, params=[Param(key, str(value)) for key, value in self.params.items()])

    def log_hyperparams(self, params):
        self.params.update(params)

    def log_metrics(self, metrics, step=None):
        now = int(1000 * time.time())
        self.client.log_batch(self.run_id, [Metric(key, value, now, step or 0) for key, value in metrics.items()])

    def finalize(self, status):
        if self.is_open:
            self.is_open = False
            self.client.set_terminated(self.run_id, {"success": "FINISHED", "failed": "FAILED"}.get(status, "KILLED"))


def step(model, batch):
    images, labels = batch
    logits = model(images)
    return {"loss": F.cross_entropy(logits, labels), "accuracy": (logits.argmax(1) == labels).float().mean()}


def build(root, epochs):
    """The trainer, and the arguments of its `fit`."""
    sw.seed_everything(0)
    images, labels = load_digits(return_X_y=True)
    train, val = random_split(TensorDataset(torch.tensor(images / 16).float(), torch.tensor(labels)), [0.8, 0.2])
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 10))
    module = sw.wrap(model, step, torch.optim.AdamW(model.parameters(), lr=0.01))
    Path(root).mkdir(parents=True, exist_ok=True)
    logger = MLflowLogger(f"sqlite:///{Path(root, 'mlflow.db').resolve()}", "digits")
    trainer = sw.Trainer(max_epochs=epochs, logger=logger, plugins=logger, log_every_n_steps=10, default_root_dir=root)
    return trainer, (module, DataLoader(train, 64, shuffle=True), DataLoader(val, 128))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=30)
    parser.add_argument("--root", default="runs/mlflow", help="the folder for the store and the checkpoints")
    args = parser.parse_args()

    trainer, arguments = build(args.root, args.epochs)
    trainer.fit(*arguments, ckpt_path="auto")
    if trainer.is_global_zero:
        run = trainer.logger.client.get_run(trainer.logger.run_id)
        print(f"MLflow run {run.info.run_id}: validation accuracy {run.data.metrics['val_accuracy']:.3f}")


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        print("Interrupted. Run the same command again to continue.")
        sys.exit(130)
