import copy
import pickle
import subprocess
import sys
from argparse import Namespace
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.optim import SGD, Adam
from torch.optim.lr_scheduler import ReduceLROnPlateau, StepLR

import stepwell as sw
from stepwell.callbacks import ModelSummary, WeightAveraging
from stepwell.checkpoints import CheckpointError
from stepwell.testing import check_resume
from tests.core.parts import assert_same_bits
from tests.model.plain import by_hand, network, step, wrapped
from tests.models import Boom, Regressor, fail_at, loader, quiet_trainer
from tests.torch_versions import needs_fsdp_on_the_cpu, needs_simulated_device

both_forms = pytest.mark.parametrize("factory", [False, True], ids=["instance", "factory"])


@both_forms
@pytest.mark.parametrize("precision", [32, 64])
def test_it_trains_like_a_loop_written_by_hand(factory, precision):
    model, module = wrapped(factory)
    quiet_trainer(precision=precision).fit(module, loader(), loader(2))
    assert_same_bits(model.state_dict(), by_hand(2, torch.float64 if precision == 64 else torch.float32).state_dict())


def test_an_instance_carries_on_in_a_second_fit_even_in_another_precision():
    model, module = wrapped()
    for _ in range(2):
        quiet_trainer(max_epochs=1).fit(module, loader())
    assert_same_bits(model.state_dict(), by_hand(2).state_dict())
    (trainer := quiet_trainer(max_epochs=1, precision=64)).fit(module, loader())
    states = trainer.optimizers[0].state.values()
    assert {(each["exp_avg"].dtype, int(each["step"])) for each in states} == {(torch.float64, 12)}


@both_forms
def test_a_resume_is_exact(factory):
    assert check_resume(lambda: wrapped(factory, dropout=0.5)[1], lambda: (loader(shuffle=True), loader(2)), places=4)


def test_the_checkpoint_loads_into_the_plain_model_whatever_its_layers_are_called():
    def build():
        model = nn.ModuleDict({"model": network(), "log": nn.Linear(2, 2), "trainer": nn.Linear(2, 2)})
        model["trainer"].weight = model["log"].weight
        return model

    model, fresh = build(), build()
    module = sw.wrap(model, lambda model, batch: model["log"](model["model"](batch[0])).sum(), Adam)
    (trainer := quiet_trainer(callbacks=WeightAveraging())).fit(module, loader())
    trainer.save_checkpoint("a.ckpt")
    fresh.load_state_dict(torch.load("a.ckpt")["state_dict"])
    assert_same_bits(fresh.state_dict(), model.state_dict())
    assert list(dict(module.named_parameters())) == list(dict(model.named_parameters()))
    assert ModelSummary().summarize(module) == ModelSummary().summarize(model)
    nn.Sequential(sw.wrap(inner := build(), step, Adam)).load_state_dict(nn.Sequential(module).state_dict())
    assert_same_bits(inner.state_dict(), model.state_dict())


def test_the_checkpoint_of_another_model_is_refused_before_any_weight_changes():
    (trainer := quiet_trainer()).fit(wrapped()[1], loader())
    trainer.save_checkpoint("a.ckpt")
    model = network().append(nn.Linear(2, 2))
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(CheckpointError, match=r"lacks 4\.weight"):
        quiet_trainer().fit(sw.wrap(model, step, Adam), loader(), ckpt_path="a.ckpt")
    assert_same_bits(model.state_dict(), before)


def test_auto_tells_experiments_apart():
    def continues(optimizer=Adam, dropout=0.0, **options):
        trainer = quiet_trainer(max_epochs=0)
        trainer.fit(sw.wrap(network(dropout), step, optimizer, **options), loader(), ckpt_path="auto")
        return trainer.global_step == 2

    model, schedule = network(), partial(StepLR, step_size=1)
    with pytest.raises(Boom):
        fail_at(quiet_trainer(), 2).fit(sw.wrap(model, step, Adam(model.parameters()), scheduler=schedule), loader())
    assert continues(scheduler=schedule)
    assert not continues()
    assert not continues(scheduler=partial(StepLR, step_size=2))
    assert not continues(scheduler=schedule, dropout=0.1)
    assert not continues(scheduler=schedule, hparams={"seed": 1})
    for other in (SGD, partial(Adam, lr=0.5), partial(Adam, weight_decay=0.1)):
        assert not continues(other, scheduler=schedule)


def test_the_loss_and_the_other_numbers_are_logged_for_each_stage():
    def detailed(model, batch):
        return {"loss": step(model, batch), "rows": len(batch[0]), "top": batch[0].max(), "inputs": batch[0], "id": "a"}

    model, trainer = nn.Linear(4, 2), quiet_trainer()
    trainer.fit(module := sw.wrap(model, detailed, SGD), loader(), loader(2))
    names = {f"{stage}_{name}" for stage in ("train", "val") for name in ("loss", "rows", "top")}
    assert set(trainer.callback_metrics) == names
    inputs, targets = loader().dataset.tensors
    (result,) = trainer.test(module, iter([(inputs[:7], targets[:7]), (inputs[7:], targets[7:])]), verbose=False)
    assert result["test_loss"] == pytest.approx(step(model, (inputs, targets)).item())


def test_prediction_calls_the_model_or_the_given_function():
    model, inputs = nn.Linear(4, 2), torch.randn(3, 4)
    batches = [inputs, (inputs, None), {"input": inputs}]
    outputs = quiet_trainer().predict(sw.wrap(model, step, SGD), iter(batches))
    assert [torch.equal(each, model(inputs)) for each in outputs] == [True] * 3
    assert quiet_trainer().predict(sw.wrap(model, step, SGD, predict=lambda _, batch: len(batch)), iter([inputs])) == [
        3
    ]


@pytest.mark.parametrize(
    ("scheduler", "halvings"),
    [
        ({"scheduler": partial(StepLR, step_size=1, gamma=0.5), "interval": "step"}, 8),
        (partial(ReduceLROnPlateau, factor=0.5, patience=0, threshold=0.99), 1),
    ],
)
def test_a_scheduler_can_follow_the_steps_or_the_validation_loss(scheduler, halvings):
    optimizer = SGD((model := network()).parameters(), lr=0.01)
    quiet_trainer().fit(sw.wrap(model, step, optimizer, scheduler=scheduler), loader(), loader(2))
    assert optimizer.param_groups[0]["lr"] == 0.01 / 2**halvings


def test_a_model_in_evaluation_mode_is_warned_of_and_left_so():
    model, module = wrapped()
    model.eval()
    with pytest.warns(UserWarning, match="evaluation mode"):
        quiet_trainer().fit(module, loader(), loader(2))
    assert not any(each.training for each in model.modules())


@pytest.mark.filterwarnings("error")
def test_neither_a_copy_nor_a_finder_touches_the_users_optimizer():
    model, module = wrapped()
    quiet_trainer().fit(twin := pickle.loads(pickle.dumps(module)), loader())
    quiet_trainer().tuner.lr_find(module, loader(), num_training=20, early_stop_threshold=None, update_attr=False)
    quiet_trainer().fit(module, loader())
    for trained in (model, twin):
        assert_same_bits(trained.state_dict(), by_hand(2).state_dict())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: quiet_trainer().fit(model, loader()), r"stepwell\.wrap\(model, step, optimizer\)"),
        (lambda model: sw.wrap(Regressor(), step, SGD), "as it is"),
        (lambda model: sw.wrap(model, lambda batch: 0, SGD), r"step\(model, batch\)"),
        (lambda model: sw.wrap(model, SGD(model.parameters()), step), r"step\(model, batch\)"),
        (lambda model: sw.wrap(model, step, [SGD(model.parameters())]), "For several"),
        (lambda model: sw.wrap(model, step, SGD(network().parameters())), "6 of the optimizer's parameters"),
        (lambda model: sw.wrap(model, step, SGD, scheduler=StepLR(SGD(model.parameters()), 1)), "its scheduler"),
        (lambda model: sw.wrap(model, step, SGD, scheduler={"interval": "step"}), "under 'scheduler'"),
        (lambda model: sw.wrap(model, step, SGD).load_from_checkpoint("a.ckpt"), "load_state_dict"),
    ],
)
def test_a_mistake_is_refused_with_the_way_out(call, message):
    with pytest.raises(sw.MisconfigurationException, match=message):
        call(network())


@pytest.mark.slow
@pytest.mark.parametrize(
    "strategy",
    [
        "ddp",
        "ddp_spawn",
        pytest.param("fsdp", marks=needs_fsdp_on_the_cpu),
        pytest.param("simulated", marks=needs_simulated_device),
    ],
)
def test_on_other_devices_and_in_several_processes(strategy):
    script = Path(__file__).with_name("plain.py")
    result = subprocess.run([sys.executable, script, strategy], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    assert "as by hand" in result.stdout and "Warning" not in result.stderr


def test_a_rate_that_would_not_reach_the_optimizer_is_refused():
    _, module = wrapped()
    module.hparams.lr = 0.5
    with pytest.raises(sw.MisconfigurationException, match="wrap the model again"):
        quiet_trainer().fit(module, loader())


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_scripted_model_resumes_with_its_buffers():
    def module():
        return sw.wrap(torch.jit.script(network()), step, Adam)

    assert check_resume(module, loader, places=3)


@pytest.mark.parametrize(
    ("step", "found"),
    [(lambda model, batch: (model(batch).sum(), 1), "a tuple"), (nn.Linear.forward, r"shape \(4, 1\)")],
)
@pytest.mark.parametrize("call", ["fit", "validate"])
def test_a_step_that_returns_no_single_loss_is_refused(step, found, call):
    module = sw.wrap(nn.Linear(2, 1), step, torch.optim.Adam)
    with pytest.raises(sw.MisconfigurationException, match=found):
        getattr(sw.Trainer(max_epochs=1, barebones=True), call)(module, [torch.ones(4, 2)])


def test_habits_from_a_hand_written_loop_are_met():
    model = nn.Linear(2, 1)
    with pytest.raises(sw.MisconfigurationException, match="The order is"):
        sw.wrap(model, torch.optim.Adam(model.parameters()), lambda model, batch: None)
    arguments = Namespace(fold=3)
    module = sw.wrap(model, lambda model, batch: model(batch).sum().backward(), torch.optim.Adam, hparams=arguments)
    assert module.hparams.fold == 3
    with pytest.warns(UserWarning, match="return the loss"):
        sw.Trainer(max_epochs=1, barebones=True).fit(module, [torch.ones(4, 2)])
