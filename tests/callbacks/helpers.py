"""What the tests of the built-in callbacks share."""

import os

import torch

import stepwell as sw
from tests.models import Boom, Regressor


def trainer(*callbacks, **flags):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    saving = any(isinstance(each, sw.callbacks.ModelCheckpoint) for each in callbacks)
    return sw.Trainer(callbacks=list(callbacks), **{**quiet, "enable_checkpointing": saving, **flags})


class Scored(Regressor):
    """Its validations get the given scores, one for each `every` steps. It always starts from the same weights."""

    def __init__(self, scores=(1.0,) * 20, name="score", every=4):
        torch.manual_seed(0)
        super().__init__()
        self.scores, self.name, self.every = scores, name, every

    def validation_step(self, batch, batch_idx):
        score = -99.0 if self.trainer.sanity_checking else self.scores[(self.global_step - 1) // self.every]
        self.log(self.name, float(score))


def names(folder):
    return sorted(os.listdir(folder)) if os.path.isdir(folder) else []


def weights(source):
    state = source.state_dict() if isinstance(source, torch.nn.Module) else sw.load_checkpoint(source)["state_dict"]
    return {name: tensor.tolist() for name, tensor in state.items()}


def fail_at(trainer, pattern, count, **options):
    """Raises `Boom` at the `count`th signal that matches, outside the sanity check."""
    heard = []

    def hear(event):
        if not event.trainer.sanity_checking:
            heard.append(event.name)
            if len(heard) == count:
                raise Boom

    trainer.on(pattern, hear, **options)
    return trainer
