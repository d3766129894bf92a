"""Search for a learning rate and a width with Optuna, and prune poor trials from a handler.

Needs: pip install optuna scikit-learn
"""

import argparse

import optuna
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset, random_split

import stepwell as sw


def step(model, batch):
    images, labels = batch
    logits = model(images)
    return {"loss": F.cross_entropy(logits, labels), "accuracy": (logits.argmax(1) == labels).float().mean()}


def objective(trial, train, val, epochs, **flags):
    width, lr = trial.suggest_int("width", 8, 128, log=True), trial.suggest_float("lr", 1e-5, 1e-1, log=True)
    model = nn.Sequential(nn.Linear(64, width), nn.ReLU(), nn.Linear(width, 10))
    trainer = sw.Trainer(max_epochs=epochs, devices=1, enable_progress_bar=False, enable_model_summary=False, **flags)
    pruned = False

    @trainer.on("train_epoch.completed")
    def report(event):
        nonlocal pruned
        trial.report(trainer.callback_metrics["val_accuracy"].item(), trainer.current_epoch)
        # Raising TrialPruned here would be a failure of the run, which is saved for a resume. A stop is an orderly end.
        if trainer.current_epoch < epochs - 1 and trial.should_prune():
            pruned = trainer.should_stop = True

    trainer.fit(sw.wrap(model, step, torch.optim.AdamW(model.parameters(), lr=lr)), train, val)
    if pruned:
        raise optuna.TrialPruned(f"Stopped after epoch {trainer.current_epoch}.")
    return trainer.callback_metrics["val_accuracy"].item()


def search(trials, epochs, **flags):
    sw.seed_everything(0)
    images, labels = load_digits(return_X_y=True)
    train, val = random_split(TensorDataset(torch.tensor(images / 16).float(), torch.tensor(labels)), [0.8, 0.2])
    loaders = DataLoader(train, 128, shuffle=True), DataLoader(val, 512)
    study = optuna.create_study(
        direction="maximize",
        sampler=optuna.samplers.TPESampler(seed=0),
        pruner=optuna.pruners.MedianPruner(n_startup_trials=2),
    )
    study.optimize(lambda trial: objective(trial, *loaders, epochs, **flags), n_trials=trials)
    return study


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=30)
    parser.add_argument("--epochs", type=int, default=10, help="of a trial that isn't pruned")
    args = parser.parse_args()

    study = search(args.trials, args.epochs, logger=False, enable_checkpointing=False)
    pruned = study.get_trials(states=[optuna.trial.TrialState.PRUNED])
    print(f"{len(pruned)} of {args.trials} trials pruned; best accuracy {study.best_value:.3f}, {study.best_params}")


if __name__ == "__main__":
    main()
