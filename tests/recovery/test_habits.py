"""Hooks, models and data as people write them, with no thought of a resume."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, random_split

import stepwell as sw
from stepwell.callbacks import WeightAveraging
from tests.models import Boom, Regressor, fail_at, loader, quiet_trainer
from tests.recovery.runs import differences


def fit(module, callbacks=(), failure=None, folder="broken", **flags):
    torch.manual_seed(0)
    module, callbacks = module(), [each() for each in callbacks]
    trainer = quiet_trainer(max_epochs=3, default_root_dir=folder, callbacks=callbacks, **flags)
    if failure is not None:
        step, signal = failure
        trainer.on(signal, fail, when=lambda _: trainer.global_step == step and not trainer.sanity_checking)
    trainer.fit(module, loader(2), loader(1), ckpt_path="auto")
    states = [each.state_dict() for each in callbacks if isinstance(each, Counter)]
    return [module.state_dict(), trainer.optimizers[0].state_dict(), states], trainer


def fail(event):
    raise Boom


def resume_exactly(module, failure, callbacks=(), **flags):
    """Returns the checkpoint that the resume took."""
    with pytest.raises(Boom):
        fit(module, callbacks, failure, **flags)
    resumed, trainer = fit(module, callbacks, **flags)
    assert differences(fit(module, callbacks, folder="unbroken", **flags)[0], resumed) == []
    return trainer.checkpoint_connector.used_paths["fit"]


class Unfreezing(Regressor):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 4), nn.Dropout()).requires_grad_(False).eval()

    def forward(self, inputs):
        return self.layer(self.body(inputs))

    def configure_optimizers(self):
        return torch.optim.Adam(self.layer.parameters(), 0.1)

    def on_train_epoch_start(self):
        self.trainer.optimizers[0].param_groups[0]["lr"] *= 0.5
        if self.current_epoch == 1:
            self.body.requires_grad_(True).train()
            self.trainer.optimizers[0].add_param_group({"params": self.body.parameters(), "lr": 0.01})


@pytest.mark.parametrize("failure", [(3, "backward.ready"), (4, "validation_batch.ready"), (5, "backward.ready")])
def test_a_backbone_that_was_unfrozen_and_added_to_the_optimizer_goes_on_training(failure):
    assert resume_exactly(Unfreezing, failure).endswith("auto_save.ckpt")


class Freezing(Regressor):
    def __init__(self):
        super().__init__()
        self.dropout = nn.Dropout()

    def forward(self, inputs):
        return self.layer(self.dropout(inputs))

    def on_train_batch_end(self, outputs, batch, batch_idx):
        if self.global_step == 3:
            self.layer.bias.requires_grad_(False)
        if self.global_step == 4:
            self.dropout.eval()


@pytest.mark.parametrize(
    "failure", [(3, "backward.ready"), (3, "train_batch.completed"), (4, "validation_batch.ready")]
)
def test_a_layer_that_was_frozen_in_the_middle_of_an_epoch_stays_frozen(failure):
    assert resume_exactly(Freezing, failure).endswith("auto_save.ckpt")


def test_a_checkpoint_from_inside_a_validation_does_not_resume_in_evaluation_mode():
    trainer, module = quiet_trainer(num_sanity_val_steps=0), Regressor()
    trainer.on("validation_batch.ready", lambda _: trainer.save_checkpoint("inside.ckpt"), once=True)
    trainer.fit(Regressor(), loader())
    quiet_trainer().fit(module, loader(), ckpt_path="inside.ckpt")
    assert all(each.training for each in module.modules())


def test_what_the_script_freezes_before_a_resume_stays_frozen():
    with pytest.raises(Boom):
        fail_at(quiet_trainer(), 2).fit(Regressor(), loader())
    module = Regressor()
    module.layer.bias.requires_grad_(False)
    quiet_trainer().fit(module, loader(), ckpt_path="auto")
    assert torch.equal(module.layer.bias, sw.load_checkpoint(".pl_auto_save.ckpt")["state_dict"]["layer.bias"])


class Counter(sw.Callback):
    def on_fit_start(self, trainer, module):
        self.counts = {"epochs": 0, "batches": 0, "validations": 0}

    def on_train_epoch_start(self, trainer, module):
        self.counts["epochs"] += 1

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        self.counts["batches"] += 1

    def on_validation_start(self, trainer, module):
        self.counts["validations"] += 1

    def state_dict(self):
        return self.counts

    def load_state_dict(self, state):
        self.counts = state


@pytest.mark.parametrize("failure", [(2, "train_epoch.ready"), (3, "backward.ready"), (4, "validation_batch.ready")])
def test_a_callback_that_resets_and_counts_in_start_hooks_ends_with_the_same_state(failure):
    assert resume_exactly(Regressor, failure, [Counter]).endswith("auto_save.ckpt")


class Swapping(sw.Callback):
    def on_validation_start(self, trainer, module):
        self.trained = module.layer.weight.data
        module.layer.weight.data = self.trained / 2

    def on_validation_end(self, trainer, module):
        module.layer.weight.data = self.trained


def test_weights_that_a_hook_swapped_in_for_validation_are_never_trained_on():
    assert resume_exactly(Regressor, (4, "validation_batch.ready"), [Swapping]).endswith("epoch=0-step=1.ckpt")


def test_the_swap_of_weight_averaging_tears_nothing():
    taken = resume_exactly(Regressor, (4, "validation_batch.ready"), [WeightAveraging, Counter])
    assert taken.endswith("auto_save.ckpt")


class Lazy(Regressor):
    def __init__(self):
        super().__init__()
        self.layer = nn.Sequential(nn.LazyLinear(2), nn.Dropout())


@pytest.mark.parametrize(("signal", "saved"), [("train_batch.ready", True), ("backward.ready", False)])
def test_lazy_layers_survive_a_failure_in_the_first_batch(signal, saved):
    assert (resume_exactly(Lazy, (0, signal), num_sanity_val_steps=0) is not None) == saved


def test_auto_finds_the_checkpoint_of_lazy_layers_that_have_their_shapes_by_now():
    module = Lazy()
    with pytest.raises(Boom):
        fail_at(quiet_trainer(), 2).fit(module, loader())
    for each, expected in ((module, "auto_save.ckpt"), (Lazy(), "step=7.ckpt")):
        trainer = quiet_trainer()
        trainer.fit(each, loader(), ckpt_path="auto")
        assert trainer.checkpoint_connector.used_paths["fit"].endswith(expected)


def test_a_split_that_was_drawn_anew_is_warned_about():
    def split(seed):
        return DataLoader(random_split(loader().dataset, [6, 2], torch.Generator().manual_seed(seed))[0], 2)

    with pytest.raises(Boom):
        fail_at(quiet_trainer(), 2).fit(Regressor(), split(0))
    quiet_trainer(resume="strict").fit(Regressor(), split(0), ckpt_path=".pl_auto_save.ckpt")
    with pytest.warns(UserWarning, match="training split.*seeded generator"):
        quiet_trainer().fit(Regressor(), split(1), ckpt_path=".pl_auto_save.ckpt")
