"""What a test learns of a script, taken from torch so that no trainer is given anything of the test's."""

import os
import signal

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

_updates = 0


def _count(optimizer, args, kwargs):
    global _updates
    _updates += 1
    with open("updates.txt", "a") as file:
        file.write(".")
    if str(_updates) == os.environ.get("TERMINATE_AT_UPDATE"):
        os.kill(os.getpid(), signal.SIGTERM)


register_optimizer_step_post_hook(_count)


def _tensors(name, value):
    if isinstance(value, torch.nn.Module):
        return {f"{name}.{key}": each for key, each in value.state_dict().items()}
    return {name: value if isinstance(value, torch.Tensor) else torch.tensor(value)}


def report(**values):
    """Each value is a module or numbers."""
    torch.save({key: each for item in values.items() for key, each in _tensors(*item).items()}, "results.pt")
