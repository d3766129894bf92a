"""cuDNN's own dropout generator can't be saved, and a resume says so. The GPU is only pretended."""

from contextlib import nullcontext

import pytest
import torch
from torch import nn

import stepwell as sw
from tests.models import Boom, Regressor, fail_at, loader, quiet_trainer


@pytest.mark.parametrize(
    ("dropout", "training", "on_gpu", "enabled", "refused"),
    [
        (0.5, True, True, True, True),
        (0.0, True, True, True, False),
        (0.5, False, True, True, False),
        (0.5, True, False, True, False),
        (0.5, True, True, False, False),
    ],
)
def test_only_an_rnn_whose_dropout_cudnn_draws_is_refused(dropout, training, on_gpu, enabled, refused, monkeypatch):
    class Weight(nn.Parameter):
        is_cuda = on_gpu

    def module():
        made = Regressor()
        made.encoder = nn.LSTM(2, 2, num_layers=2, dropout=dropout).train(training)
        made.encoder.extra = Weight(torch.zeros(1))
        return made

    monkeypatch.setattr(torch.backends.cudnn, "is_available", lambda: True)
    monkeypatch.setattr(torch.backends.cudnn, "enabled", enabled)
    with pytest.raises(Boom):
        fail_at(quiet_trainer(), 2).fit(module(), loader())
    trainer = quiet_trainer(resume="strict")
    with pytest.raises(sw.MisconfigurationException, match=r"cuDNN.*LSTM 'encoder'") if refused else nullcontext():
        trainer.fit(module(), loader(), ckpt_path=".pl_auto_save.ckpt")
    assert trainer.state.finished != refused
