import itertools
import os
import random

import pytest
import torch
from torch.utils.data import DataLoader

import stepwell as sw
from stepwell.testing import ResumeMismatch, check_resume
from tests.models import Regressor, quiet_trainer
from tests.recovery.runs import Net, Samples


def test_a_sound_model_passes_at_a_spread_of_places_and_nothing_is_left():
    def data():
        return DataLoader(Samples(), 2, shuffle=True), DataLoader(Samples(4), 2)

    before = torch.get_rng_state()
    tried = check_resume(Net, data, lambda folder: quiet_trainer(default_root_dir=folder, accumulate_grad_batches=2))
    assert len(tried) == 12 and len({place.partition(".")[0] for place in tried}) >= 8
    assert os.listdir() == [] and torch.equal(torch.get_rng_state(), before)


def test_state_outside_the_state_dict_is_found():
    class Warming(Regressor):
        seen = 0

        def training_step(self, batch, batch_idx):
            self.seen += 1
            return self.loss(batch) * self.seen / 10

    with pytest.raises(
        ResumeMismatch, match=r"After an interruption at \w+\.\w+ in epoch.*state_dict\['layer.weight'\]"
    ):
        check_resume(Warming)


@pytest.mark.filterwarnings("ignore:.*didn't give the batch")
def test_data_that_differs_is_named_before_the_weights():
    class Private:
        def __init__(self):
            generator, batches = random.Random(0), list(Regressor().train_dataloader())
            self.shuffled = lambda: generator.sample(batches, 4)  # As an attribute, it would be found and saved.

        def __iter__(self):
            return iter(self.shuffled())

    with pytest.raises(ResumeMismatch, match=r"the training data\['epoch 1, batch \d'\]"):
        check_resume(Regressor, Private)


def test_a_run_that_is_not_deterministic_is_told_apart():
    scales = itertools.count(1)

    class Erratic(Regressor):
        def training_step(self, batch, batch_idx):
            return self.loss(batch) / next(scales)

    with pytest.raises(ResumeMismatch, match="Two unbroken runs already differ"):
        check_resume(Erratic)


def test_an_object_in_the_place_of_a_factory_is_refused():
    with pytest.raises(sw.MisconfigurationException, match="given a Regressor as module"):
        check_resume(Regressor())
