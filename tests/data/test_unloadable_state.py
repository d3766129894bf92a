"""A loader that can't load its own state is replayed from the start of its pass."""

import pytest
import torch
from torch.utils.data import IterableDataset, get_worker_info
from torchdata.stateful_dataloader import StatefulDataLoader

from tests.models import Boom, Regressor, fail_at, loader, quiet_trainer


class Sharded(IterableDataset):
    """As a shuffled Hugging Face stream does, it applies a state when it is iterated, and a worker raises then."""

    def __init__(self):
        self.samples, self.done, self.given = list(loader(6).dataset), 0, None

    def __iter__(self):
        worker, (given, self.given) = get_worker_info().id, (self.given, None)
        self.done = given["done"] if given else 0
        if self.done and worker == 1:
            raise IndexError("list index out of range")
        for sample in self.samples[worker::2][self.done :]:
            self.done += 1
            yield sample

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.given = state


def fit(trainer, **options):
    torch.manual_seed(0)
    trainer.fit(module := Regressor(), StatefulDataLoader(Sharded(), 2, num_workers=2), **options)
    return module.layer.weight


@pytest.mark.slow
@pytest.mark.parametrize("step", [3, 5])
def test_a_stream_whose_worker_refuses_its_state_resumes_exactly(step):
    flags = {"max_epochs": 1, "limit_val_batches": 0, "enable_checkpointing": False, "auto_save": True}
    with pytest.raises(Boom):
        fit(fail_at(quiet_trainer(**flags), step))
    assert torch.equal(fit(quiet_trainer(**flags), ckpt_path="auto"), fit(quiet_trainer(**flags)))
