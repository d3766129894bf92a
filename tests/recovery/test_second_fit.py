"""A second `fit` says when it can't be exact, and takes up what has been changed since the first."""

import pytest
import torch

from tests.models import Boom, Regressor, boom, fail_at, loader, quiet_trainer


class Net(Regressor):
    rate = 0.1

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=self.rate)


def trainer_for(epochs, **flags):
    return quiet_trainer(max_epochs=epochs, limit_val_batches=0, enable_checkpointing=False, **flags)


def test_after_a_torn_state_it_warns():
    trainer, module, failures = trainer_for(1), Net(), iter([False, True])
    trainer.bus.around("optimizer_step", lambda _, work: (work(), next(failures, False) and boom()))
    with pytest.raises(Boom):
        trainer.fit(module)
    with pytest.warns(UserWarning, match="the state in memory.*an optimizer was in the middle"):
        trainer.fit(module)
    assert trainer.global_step == 4


@pytest.mark.parametrize(("rate", "batch_size"), [(0.01, 2), (0.1, 1)])
def test_another_rate_or_loader_applies_without_a_warning(rate, batch_size):
    first = list(loader(4))
    second = first if batch_size == 2 else list(loader(4, batch_size))
    trainer, module, expected = fail_at(trainer_for(2), 4), Net(), Net()
    expected.load_state_dict(module.state_dict())
    with pytest.raises(Boom):
        trainer.fit(module, first)
    module.rate = rate
    trainer.fit(module, second)
    for batches, lr in ((first, 0.1), (second, rate)):
        optimizer = torch.optim.SGD(expected.parameters(), lr=lr)
        for batch in batches:
            optimizer.zero_grad()
            expected.loss(batch).backward()
            optimizer.step()
    assert torch.equal(module.layer.weight, expected.layer.weight)


@pytest.mark.parametrize("epochs", [1, 2])
def test_a_changed_rate_on_a_finished_run_is_told_that_a_reset_alone_trains_nothing(epochs):
    (first := trainer_for(1)).fit(Net())
    first.save_checkpoint("end.ckpt")
    (slower := Net()).rate = 0.01
    with pytest.warns(UserWarning, match="lr was 0.1 and is now 0.01") as heard:
        trainer_for(epochs).fit(slower, ckpt_path="end.ckpt")
    assert ("would train nothing (raise max_epochs" in str(heard[0].message)) == (epochs == 1)
