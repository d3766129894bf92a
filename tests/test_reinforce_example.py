import os
import sys
from unittest import mock

import pytest

import stepwell as sw
from tests.core.parts import assert_same_bits
from tests.models import Boom, fail_at, quiet_trainer
from tests.test_examples import example, figure


@mock.patch.dict(os.environ)
@pytest.mark.parametrize("signal", ["backward.started", "train_batch.processed"])
def test_it_resumes_exactly(signal):
    def fit(root, seed=0, failing=False):
        sw.seed_everything(seed)
        trainer = quiet_trainer(limit_train_batches=3, default_root_dir=root, resume="strict")
        (fail_at(trainer, 4, signal) if failing else trainer).fit(policy := Policy(), ckpt_path="auto")
        return policy.state_dict()

    Policy = example("reinforce").Policy
    with pytest.raises(Boom):
        fit("broken", failing=True)
    assert_same_bits(fit("broken", seed=1), fit("unbroken"))


@mock.patch.dict(os.environ)
def test_it_learns(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["reinforce", "--epochs=3"])
    example("reinforce").main()
    assert figure("ends # from", capsys.readouterr().out) < 0.2
