"""A plain model, wrapped and trained by hand. As a script, it compares the two under the strategy that it's given."""

import sys
from functools import partial
from pathlib import Path

import torch
from torch import nn

import stepwell as sw

ADAM = partial(torch.optim.Adam, lr=0.01)
HALVING = partial(torch.optim.lr_scheduler.StepLR, step_size=1, gamma=0.5)


def network(dropout=0.0):
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(dropout), nn.Linear(8, 2))


def step(model, batch):
    return nn.functional.mse_loss(model(batch[0]), batch[1])


def wrapped(factory=False, dropout=0.0):
    torch.manual_seed(0)
    model = network(dropout)
    optimizer = ADAM if factory else ADAM(model.parameters())
    return model, sw.wrap(model, step, optimizer, scheduler=HALVING if factory else HALVING(optimizer))


def by_hand(epochs, dtype=torch.float32):
    from tests.models import loader

    torch.manual_seed(0)
    model = network().to(dtype)
    scheduler = HALVING(optimizer := ADAM(model.parameters()))
    for _ in range(epochs):
        for batch in loader():
            optimizer.zero_grad()
            step(model, [each.to(dtype) for each in batch]).backward()
            optimizer.step()
        scheduler.step()
    return model


def main(strategy):
    from tests.models import loader, quiet_trainer

    # Every rank gets all the data, so their mean gradient is that of one process.
    flags = {"accelerator": "cpu", "devices": 2, "strategy": strategy, "use_distributed_sampler": False}
    if strategy == "simulated":
        import tests.simulated_device  # noqa: F401

        flags = {"accelerator": torch.device("sim:0")}
    model, module = wrapped()
    trainer = quiet_trainer(max_epochs=1, precision=64, **flags)
    trainer.fit(module, loader(), loader(2))
    trainer.fit_loop.max_epochs = 2
    trainer.fit(module, loader(), loader(2))
    weights = model.state_dict()
    if strategy == "fsdp":
        weights = sw.load_checkpoint(trainer.checkpoint_callback.best_model_path)["state_dict"]
    torch.testing.assert_close(weights, by_hand(2, torch.float64).state_dict())
    print("as by hand")


if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).parents[2]))
    main(sys.argv[1])
