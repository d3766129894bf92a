"""The examples have no incident, and `heal=True` leaves their bits as they are."""

import functools
import os
import shutil
import sys
from unittest import mock

import pytest

import stepwell as sw
from tests.core.parts import assert_same_bits
from tests.test_examples import example

SIZES = {
    "digits": "--epochs=8 --width=8",
    "char_transformer": "--steps=100 --width=32 --layers=1 --context=16",
    "gan": "--epochs=12 --width=32",
    "finetune_gpt2": "--steps=10 --context=16 --batch-size=1",
}


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.filterwarnings("ignore:ckpt_path=.auto. continues from checkpoints")  # GPT-2 is told to save none.
@pytest.mark.parametrize("seed", [1, 2, 3])
@pytest.mark.parametrize("name", SIZES)
def test_an_example_has_no_incident_and_the_same_bits(name, seed, monkeypatch):
    trainers, build = [], sw.Trainer
    flags = {"enable_checkpointing": False} if name == "finetune_gpt2" else {}  # Each would be a gigabyte.

    def trainer(heal, **own):
        trainers.append(build(heal=heal, **own, **flags))
        return trainers[-1]

    monkeypatch.setattr(sw, "seed_everything", lambda _, seed_all=sw.seed_everything: seed_all(seed))
    monkeypatch.setattr(sys, "argv", [name, *SIZES[name].split(), "--root=run"])
    for heal in (False, True):
        with mock.patch.dict(os.environ), mock.patch.object(sw, "Trainer", functools.partial(trainer, heal)):
            example(name).main()
        shutil.rmtree("run")
    plain, healing = trainers
    assert healing.heal and healing.global_step >= 10 and healing.incidents == []
    assert_same_bits(healing.module.state_dict(), plain.module.state_dict())
