"""The examples as plain PyTorch loops: the same models and data, with validation, and checkpoints by `torch.save`.

A module's `log` is replaced by one that keeps the values. With `save_every`, a loop saves and flushes a checkpoint
every so many updates instead of when it validates. Each returns the seconds that those saves took.
"""

import os
import time
from collections import defaultdict
from itertools import islice

import torch


def keep_logs(model):
    logged = defaultdict(list)
    model.log = lambda name, value, **options: logged[name].append(value.item())
    return logged


def validate(model, loader, logged, name):
    logged.clear()
    model.eval()
    # A loader draws a seed, and Stepwell keeps validation from changing what training draws.
    with torch.inference_mode(), torch.random.fork_rng([]):
        for index, batch in enumerate(loader):
            model.validation_step(batch, index)
    model.train()
    return sum(logged[name]) / len(logged[name])


def save(parts, path, flush=False):
    began = time.perf_counter()
    with open(path, "wb") as file:
        torch.save([part.state_dict() for part in parts], file)
        if flush:
            file.flush()
            os.fsync(file.fileno())
    return time.perf_counter() - began


def digits(model, data, epochs, folder, save_every=None):
    logged, best, updates, pauses = keep_logs(model), float("inf"), 0, []
    data.setup("fit")
    training, validation = data.train_dataloader(), data.val_dataloader()
    (optimizer,), (scheduler,) = model.configure_optimizers()
    parts = model, optimizer, scheduler
    for _ in range(epochs):
        for index, batch in enumerate(training):
            loss = model.training_step(batch, index)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            updates += 1
            if save_every and updates % save_every == 0:
                pauses.append(save(parts, f"{folder}/last.pt", flush=True))
        scheduler.step()
        loss = validate(model, validation, logged, "val_loss")
        if not save_every:
            save(parts, f"{folder}/last.pt")
            if loss < best:
                best = loss
                save(parts, f"{folder}/best.pt")
    return pauses


def transformer(model, training, validation, updates, folder, save_every=None):
    logged, pauses, batches = keep_logs(model), [], iter(training)
    optimizer = torch.optim.AdamW(model.parameters(), lr=model.hparams.lr)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, updates)
    parts = model, optimizer, scheduler
    for update in range(1, updates + 1):
        optimizer.zero_grad()
        for index, batch in enumerate(islice(batches, 2)):
            (model.training_step(batch, index) / 2).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        if save_every and update % save_every == 0:
            pauses.append(save(parts, f"{folder}/last.pt", flush=True))
    validate(model, validation, logged, "val_bits")
    if not save_every:
        save(parts, f"{folder}/last.pt")
    return pauses
