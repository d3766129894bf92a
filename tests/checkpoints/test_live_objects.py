"""What comes back from a checkpoint is what was saved: with its types, and tied to the live objects that it held."""

import collections
import threading
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

import stepwell as sw
from stepwell.callbacks import ModelCheckpoint
from tests.models import Boom, Regressor, boom, fail_at, loader, quiet_trainer


class Seeded(Regressor):
    def __init__(self, configure=None):
        torch.manual_seed(0)
        super().__init__()
        self.configure = configure

    def configure_optimizers(self):
        return super().configure_optimizers() if self.configure is None else self.configure(self)

    def __getstate__(self):
        return {**super().__getstate__(), "configure": None}


def fit(module, epochs, path=None, weights_only=True, datamodule=None, train=None, **flags):
    trainer = quiet_trainer(max_epochs=epochs, enable_checkpointing=False, limit_val_batches=0, **flags)
    trainer.fit(module, train, datamodule=datamodule, ckpt_path=path, weights_only=weights_only)
    return trainer


def assert_resumes_exactly(configure, weights_only=True, edit=None, **flags):
    whole = fit(Seeded(configure), 4, **flags)
    fit(Seeded(configure), 2, **flags).save_checkpoint("half.ckpt")
    if edit:
        torch.save(edit(torch.load("half.ckpt")), "half.ckpt")
    resumed = fit(Seeded(configure), 4, "half.ckpt", weights_only, resume="strict", **flags)
    assert torch.equal(resumed.module.layer.weight, whole.module.layer.weight)
    return resumed


# Optimizers.


class Mastered(torch.optim.Optimizer):
    """Keeps float32 weights, a count that bfloat16 can't hold, and values that aren't tensors."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.01})

    def step(self, closure):
        closure()
        for each in self.param_groups[0]["params"]:
            state = self.state[each]
            if not state:
                state.update(master=each.detach().float(), nested={"count": [torch.tensor(1001)]}, mode="plain")
                state.update(mask=each.detach() > 0, array=np.arange(2), recent=collections.deque(maxlen=2))
            state["recent"].append(each.grad.float().norm())
            state["master"] -= 0.01 * each.grad.float() * int(state["nested"]["count"][0].add_(1) % 3)
            each.data.copy_(state["master"])


def test_an_optimizers_state_keeps_its_types():
    resumed = assert_resumes_exactly(lambda module: Mastered(module.parameters()), precision="bf16-true")
    state = resumed.optimizers[0].state[resumed.module.layer.weight]
    assert (state["master"].dtype, state["mask"].dtype, state["mode"]) == (torch.float32, torch.bool, "plain")
    assert state["array"].tolist() == [0, 1] and state["recent"].maxlen == 2


def test_nadam_resumes_exactly_in_double_precision():
    assert_resumes_exactly(lambda module: torch.optim.NAdam(module.parameters()), precision=64)


def test_an_optimizers_state_follows_a_changed_precision():
    def adam(module):
        return torch.optim.Adam(module.parameters())

    fit(Seeded(adam), 1).save_checkpoint("single.ckpt")
    with pytest.warns(UserWarning, match="precision was"):
        trainer = fit(Seeded(adam), 2, "single.ckpt", precision=64)
    assert trainer.optimizers[0].state[trainer.module.layer.weight]["exp_avg"].dtype == torch.float64


def test_a_wrapped_models_optimizer_keeps_its_types_between_fits():
    model = nn.Linear(4, 2).double()
    optimizer = torch.optim.NAdam(model.parameters())
    module = sw.wrap(model, lambda model, batch: model(batch[0]).square().mean(), optimizer)
    for _ in range(2):
        quiet_trainer(max_epochs=1, precision=64, enable_checkpointing=False).fit(module, loader())
    assert optimizer.state[model.weight]["mu_product"].dtype == torch.float32


# States that hold live objects.


class Phases(lr_scheduler.LRScheduler):
    def __init__(self, optimizer):
        self.phases = [lr_scheduler.ExponentialLR(optimizer, 1.1), lr_scheduler.StepLR(optimizer, 2, 0.5)]
        super().__init__(optimizer)

    def step(self):
        self.last_epoch += 1
        if self.last_epoch:
            self.phases[self.last_epoch > 1].step()


class ByFunctions(lr_scheduler.LRScheduler):
    """Holds a lambda, a method of its own, a layer and a parameter."""

    def __init__(self, optimizer, module):
        self.factors = [lambda epoch: 0.9**epoch, self.by_weights]
        self.layer, self.bias = module.layer, module.layer.bias
        super().__init__(optimizer)

    def by_weights(self, epoch):
        return 1 / (self.last_epoch + 1 + self.layer.weight.norm().item() + self.bias.norm().item())

    def get_lr(self):
        return [0.1 * self.factors[0](self.last_epoch) * self.factors[1](self.last_epoch)]


def scheduled(make):
    def configure(module):
        optimizer = torch.optim.SGD(module.parameters(), 0.1)
        return [optimizer], [make(optimizer, module)]

    return configure


PHASES = scheduled(lambda optimizer, _: Phases(optimizer))


@pytest.mark.parametrize("weights_only", [True, False])
@pytest.mark.parametrize("configure", [PHASES, scheduled(ByFunctions)], ids=["nested", "functions"])
def test_a_scheduler_stays_tied_to_the_live_objects_that_it_holds(configure, weights_only):
    assert_resumes_exactly(configure, weights_only)


def test_nested_schedulers_in_a_file_of_the_first_release_are_tied_too():
    def as_released(checkpoint):
        for entry in checkpoint["lr_schedulers"][0]["phases"]:
            del entry["kind"], entry["state"]
        return checkpoint

    resumed = assert_resumes_exactly(PHASES, weights_only=False, edit=as_released)
    assert all(each.optimizer is resumed.optimizers[0] for each in resumed.lr_scheduler_configs[0].scheduler.phases)


class Late(lr_scheduler.LRScheduler):
    decay = None

    def step(self):
        self.last_epoch += 1
        if self.last_epoch:
            self.decay = self.decay or lr_scheduler.StepLR(self.optimizer, 3, 0.5)
            self.decay.step()


def test_a_scheduler_that_training_has_made_needs_trust_and_is_then_tied():
    configure = scheduled(lambda optimizer, _: Late(optimizer))
    assert_resumes_exactly(configure, weights_only=False)
    with pytest.raises(sw.MisconfigurationException, match=r"\['decay'\] was a StepLR.*weights_only=False"):
        fit(Seeded(configure), 4, "half.ckpt", resume="strict")


def test_a_nested_schedulers_step_that_was_cut_short_is_repeated_once():
    whole, trainer = fit(Seeded(PHASES), 4), quiet_trainer(max_epochs=4, limit_val_batches=0)
    trainer.bus.around("scheduler_step", lambda _, work: (work(), trainer.current_epoch == 1 and boom()))
    with pytest.raises(Boom):
        trainer.fit(Seeded(PHASES))
    resumed = quiet_trainer(max_epochs=4, limit_val_batches=0, resume="strict")
    resumed.fit(Seeded(PHASES), ckpt_path=".pl_auto_save.ckpt")
    assert torch.equal(resumed.module.layer.weight, whole.module.layer.weight)


class Shrinking(sw.Callback):
    def setup(self, trainer, module, stage):
        self.layer, self.weights, self.count = module.layer, [module.layer.bias], 0

    def on_train_epoch_start(self):
        self.count += 1

    def on_train_batch_end(self):
        self.layer.weight.data.mul_(1 - 0.01 * self.count)
        self.weights[0].data.mul_(0.9)

    def state_dict(self):
        return {"layer": self.layer, "weights": self.weights, "count": self.count}

    def load_state_dict(self, state):
        vars(self).update(state)


@pytest.mark.parametrize("weights_only", [True, False])
def test_a_callback_stays_tied_to_the_modules_layers_and_parameters(weights_only):
    whole = fit(Seeded(), 2, callbacks=[Shrinking()])
    with pytest.raises(Boom):
        fail_at(quiet_trainer(enable_checkpointing=False, auto_save=True, callbacks=[Shrinking()]), 2).fit(Seeded())
    flags = {"enable_checkpointing": False, "callbacks": [Shrinking()], "resume": "strict"}
    quiet_trainer(**flags).fit(module := Seeded(), ckpt_path=".pl_auto_save.ckpt", weights_only=weights_only)
    assert all(map(torch.equal, module.parameters(), whole.module.parameters()))


class Decaying(sw.Callback):
    """Has its optimizer, and a scheduler of its own, only once training starts."""

    optimizer = scheduler = None

    def on_train_start(self, trainer, module):
        self.optimizer = trainer.optimizers[0]
        self.scheduler = lr_scheduler.StepLR(self.optimizer, 3, 0.5)

    def on_train_batch_end(self):
        self.scheduler.step()

    def state_dict(self):
        return {"optimizer": self.optimizer, "scheduler": self.scheduler}

    def load_state_dict(self, state):
        vars(self).update(state)


@pytest.mark.parametrize("weights_only", [True, False])
def test_what_a_callback_makes_when_training_starts_is_tied_then(weights_only):
    whole, callback = fit(Seeded(), 3, callbacks=[Decaying()]), Decaying()
    fit(Seeded(), 1, callbacks=[Decaying()]).save_checkpoint("one.ckpt")
    resumed = fit(Seeded(), 3, "one.ckpt", weights_only, callbacks=[callback], resume="strict")
    assert torch.equal(resumed.module.layer.weight, whole.module.layer.weight)
    assert callback.optimizer is callback.scheduler.optimizer is resumed.optimizers[0]


# Values that can't be loaded.


@dataclass
class Scaler:
    mean: float = 0.0


class Keeps:
    def __init__(self, mean):
        super().__init__()
        self.kept = {"columns": mean, "scaler": Scaler(mean), "steps": [1, Scaler(mean)]}

    def take(self, state):
        self.kept = state


class HasState(Keeps):
    def state_dict(self):
        return dict(self.kept)

    load_state_dict = Keeps.take


class HasHooks(Keeps):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["prepared"] = dict(self.kept)

    def on_load_checkpoint(self, checkpoint):
        self.take(checkpoint["prepared"])


class Data(sw.DataModule):
    def train_dataloader(self):
        return loader()


class Plugin(HasState):
    def attach(self, runtime):
        pass


class Batches(HasState):
    def __iter__(self):
        return iter(loader())


class ExtraState(Keeps, Regressor):
    get_extra_state, set_extra_state = HasState.state_dict, Keeps.take


class HookedModule(HasHooks, Regressor):
    pass


OWNERS = {
    "module hooks": (HookedModule, "module"),
    "extra state": (ExtraState, "module"),
    "data module": (type("Stateful", (HasState, Data), {}), "datamodule"),
    "data module hooks": (type("Hooked", (HasHooks, Data), {}), "datamodule"),
    "callback": (type("Stateful", (HasState, sw.Callback), {}), "callbacks"),
    "callback hooks": (type("Hooked", (HasHooks, sw.Callback), {}), "callbacks"),
    "plugin": (Plugin, "plugins"),
    "loader": (Batches, "train"),
}


def fit_with(owner, role, epochs, path=None, **flags):
    return fit(**{"module": Regressor(), role: owner}, epochs=epochs, path=path, **flags)


@pytest.mark.parametrize("name", OWNERS)
def test_a_value_that_cant_be_loaded_leaves_the_live_one(name):
    kind, role = OWNERS[name]
    with pytest.warns(UserWarning, match="aren't plain data"):
        fit_with(kind(1), role, 1).save_checkpoint("one.ckpt")
    with pytest.warns(UserWarning, match="without running code") as caught:
        fit_with(owner := kind(2), role, 2, "one.ckpt")
    assert owner.kept == {"columns": 1, "scaler": Scaler(2), "steps": [1, Scaler(2)]} and len(caught) == 1


@pytest.mark.parametrize("name", OWNERS)
def test_classes_that_torch_was_told_to_allow_are_loaded_without_a_warning(name):
    kind, role = OWNERS[name]
    with torch.serialization.safe_globals([Scaler]):
        fit_with(kind(1), role, 1).save_checkpoint("one.ckpt")
        fit_with(owner := kind(2), role, 2, "one.ckpt", resume="strict")
    assert owner.kept == kind(1).kept


@pytest.mark.parametrize("kind", [HookedModule, ExtraState])
def test_load_from_checkpoint_leaves_the_live_value_too(kind):
    with pytest.warns(UserWarning, match="aren't plain data"):
        fit(kind(1), 1).save_checkpoint("one.ckpt")
    with pytest.warns(UserWarning, match="without running code"):
        kept = kind.load_from_checkpoint("one.ckpt", mean=2).kept
    assert kept == {"columns": 1, "scaler": Scaler(2), "steps": [1, Scaler(2)]}
    assert kind.load_from_checkpoint("one.ckpt", weights_only=False, mean=2).kept == kind(1).kept


def test_a_value_that_couldnt_be_saved_leaves_the_live_one_and_is_named():
    first, second = Plugin(1), Plugin(2)
    first.kept, second.kept = {"locks": [threading.Lock()]}, {"locks": [lock := threading.Lock()]}
    with pytest.warns(UserWarning, match="can't be saved"):
        fit_with(first, "plugins", 1).save_checkpoint("one.ckpt")
    with pytest.warns(UserWarning, match=r"\['locks'\]\[0\] couldn't be saved"):
        fit_with(second, "plugins", 2, "one.ckpt")
    assert second.kept == {"locks": [lock]}
    assert sw.load_checkpoint("one.ckpt")["plugins"]["Plugin"] == {"locks": [None]}


def test_an_allowed_class_does_not_let_in_what_it_holds():
    with torch.serialization.safe_globals([Scaler]):
        module = HookedModule(1)
        module.kept = {"scaler": Scaler(Boom())}
        with pytest.warns(UserWarning, match="aren't plain data"):
            fit(module, 1).save_checkpoint("one.ckpt")
        with pytest.warns(UserWarning, match="without running code"):
            assert sw.load_checkpoint("one.ckpt")["prepared"] == {}


class Configured(Regressor):
    def __init__(self, scaler=None):
        super().__init__()
        self.save_hyperparameters()


def test_an_allowed_hyperparameter_comes_back_and_is_otherwise_asked_for():
    with torch.serialization.safe_globals([Scaler]):
        fit(Configured(Scaler(3)), 1).save_checkpoint("one.ckpt")
        assert Configured.load_from_checkpoint("one.ckpt").hparams.scaler == Scaler(3)
    with pytest.raises(sw.MisconfigurationException, match=r"scaler=\.\.\."):
        Configured.load_from_checkpoint("one.ckpt")
    assert fit(Configured(Scaler(3)), 2, "one.ckpt", resume="strict").global_step == 8


# Files without training state.


@pytest.mark.parametrize("route", ["path", "flag", "restore", "last", "best"])
def test_training_state_cant_be_restored_from_a_weights_only_file(route):
    saver = ModelCheckpoint("kept", save_weights_only=True, save_last=True)
    trainer = quiet_trainer(max_epochs=1, callbacks=[saver])
    trainer.fit(module := Regressor())
    before = module.layer.weight.detach().add_(1).clone()
    with pytest.raises(KeyError, match="holds only the weights"):
        if route == "restore":
            trainer.checkpoint_connector.restore(saver.best_model_path)
        elif route == "flag":
            quiet_trainer(resume_from_checkpoint=saver.best_model_path).fit(module)
        else:
            trainer.fit(module, ckpt_path=saver.best_model_path if route == "path" else route)
    assert torch.equal(module.layer.weight, before)


def test_auto_says_that_it_passes_over_the_only_file_for_holding_only_weights():
    quiet_trainer(callbacks=[ModelCheckpoint("kept", save_weights_only=True)]).fit(Regressor())
    with pytest.warns(UserWarning, match="passed over: it holds only the weights"):
        quiet_trainer(callbacks=[ModelCheckpoint("kept", save_weights_only=True)]).fit(Regressor(), ckpt_path="auto")
