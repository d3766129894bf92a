"""What scripts read from and assign to a runtime and its fit loop."""

import copy

import pytest
import torch

import stepwell as sw
from tests.models import Regressor, loader


@pytest.mark.parametrize("form", [lambda one: one, lambda one: [one], lambda one: {"a": one, "b": one}])
def test_evaluation_loaders_read_back_in_the_form_that_they_came_in(form):
    runtime, given = sw.Runtime(), form(loader())
    runtime.validate(Regressor(), given)
    assert runtime.val_dataloaders == given


def test_none_for_a_piece_of_optimization_gives_its_default():
    class Scheduled(Regressor):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1)]

    plain = Scheduled()
    turned_off = copy.deepcopy(plain)
    turned_off.backward = turned_off.optimizer_zero_grad = turned_off.lr_scheduler_step = None
    for module in (plain, turned_off):
        sw.Runtime(max_epochs=2).fit(module)
    assert torch.equal(plain.layer.weight, turned_off.layer.weight)


def test_training_goes_on_from_an_assigned_epoch_and_step():
    runtime, seen = sw.Runtime(max_epochs=4, limit_train_batches=2), []
    loop = runtime.fit_loop
    loop.current_epoch, loop.global_step = 2, 10
    runtime.on("train_batch.ready", lambda _: seen.append((loop.current_epoch, loop.batch_idx, loop.total_batch_idx)))
    runtime.fit(Regressor())
    assert seen == [(2, 0, 0), (2, 1, 1), (3, 0, 2), (3, 1, 3)] and runtime.global_step == 14


def test_setup_data_makes_the_loader_readable_in_configure_optimizers():
    class Reading(Regressor):
        def configure_optimizers(self):
            self.trainer.fit_loop.setup_data()
            self.length = len(self.trainer.train_dataloader)
            return super().configure_optimizers()

    sw.Runtime(max_epochs=1).fit(module := Reading(), loader(3))
    assert module.length == 3
