"""A wrong argument is refused before any training, with the value and the fix."""

import re

import pytest
import torch

import stepwell as sw
from tests.core.parts import Manual, Scheduled, Several, bare, listen, stream, validating
from tests.models import Regressor, loader


def refusal(call, *args, **kwargs):
    with pytest.raises(sw.MisconfigurationException) as caught:
        call(*args, **kwargs)
    message = str(caught.value)
    assert re.search(r"\b(Give|Add|Pass|Use|Make|Take|Return|Call|Leave|Did you mean|name a state)\b", message)
    return message


def refused_fit(module, *loaders, **flags):
    runtime = validating(**flags)
    heard = listen(runtime, "forward.ready")
    message = refusal(runtime.fit, module, *loaders)
    assert heard == []
    return message


@pytest.mark.parametrize(
    ("flag", "value"),
    [
        *((flag, value) for flag in ("max_epochs", "max_steps") for value in (-2, 2.5, "3", True)),
        *((f"limit_{stage}_batches", -1) for stage in ("train", "val", "test", "predict")),
        *(("limit_train_batches", value) for value in (1.5, -0.5, float("nan"), "all")),
        ("min_epochs", -3),
        ("min_steps", 1.5),
        ("val_check_interval", 0),
        ("val_check_interval", 1.5),
        ("check_val_every_n_epoch", 2.0),
        ("check_val_every_n_epoch", 0),
        ("num_sanity_val_steps", -2),
        ("fast_dev_run", -1),
        ("accumulate_grad_batches", 0),
        ("accumulate_grad_batches", 2.5),
        ("gradient_clip_val", -1),
        ("gradient_clip_algorithm", "norms"),
        ("terminate_on_nan", "yes"),
        ("reload_dataloaders_every_n_epochs", -1),
    ],
)
def test_a_flag(flag, value):
    assert f"{flag}={value!r}" in refusal(sw.Runtime, **{flag: value})


@pytest.mark.parametrize("limit", ["max_epochs", "max_steps"])
def test_a_limit_that_is_assigned_later(limit):
    assert f"{limit}=-5" in refusal(setattr, bare().fit_loop, limit, -5)


@pytest.mark.parametrize("value", [7, "data.csv", loader, torch.utils.data.DataLoader], ids=type)
def test_a_loader_that_is_not_iterable(value):
    assert repr(value) in refused_fit(Regressor(), value)
    assert repr(value) in refused_fit(Regressor(), loader(), value)


@pytest.mark.parametrize("method", ["training_step", "configure_optimizers", "train_dataloader"])
def test_a_missing_method(method):
    methods = {name: getattr(Regressor, name) for name in ("training_step", "configure_optimizers", "train_dataloader")}
    del methods[method]
    assert method in refused_fit(type("Incomplete", (sw.Module,), methods)())


@pytest.mark.parametrize(
    ("kind", "method", "function", "mentioned"),
    [
        (Regressor, "training_step", lambda batch, batch_idx, extra: None, "extra"),
        (Regressor, "validation_step", lambda: None, "validation_step"),
        (Several, "training_step", lambda batch, batch_idx: None, "optimizer_idx"),
        (Regressor, "optimizer_step", lambda epoch, batch_idx, optimizer: None, "closure"),
        (Regressor, "configure_optimizers", lambda: "adam", "'adam'"),
        (Regressor, "configure_optimizers", list, "[]"),
    ],
)
def test_a_method_that_cannot_work(kind, method, function, mentioned):
    module = kind()
    setattr(module, method, function)
    assert mentioned in refused_fit(module)


def test_a_module_of_the_wrong_kind():
    assert "Linear" in refused_fit(torch.nn.Linear(1, 1))


def test_a_schedulers_interval():
    assert "'batch'" in refused_fit(Scheduled(interval="batch"))


@pytest.mark.parametrize(
    ("kind", "data", "flag", "value"),
    [
        (Regressor, stream, "val_check_interval", 0.5),
        (Regressor, stream, "limit_train_batches", 0.5),
        (Regressor, loader, "val_check_interval", 5),
        (Manual, loader, "accumulate_grad_batches", 2),
    ],
)
def test_a_flag_that_does_not_fit_the_run(kind, data, flag, value):
    assert f"{flag}={value}" in refused_fit(kind(), data(4), **{flag: value})


def test_a_checkpoint_that_no_plugin_would_load():
    assert "saved.ckpt" in refusal(bare().fit, Regressor(), ckpt_path="saved.ckpt")


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("train_batch.complete", "train_batch.completed"),
        ("trian_epoch.ready", "train_epoch.ready"),
        ("*.faild", "*.failed"),
        ("backward", "backward.completed"),
    ],
)
def test_a_mistyped_signal(typed, meant):
    message = refusal(bare().on, typed, print)
    assert repr(typed) in message and repr(meant) in message


def test_a_mistyped_name_elsewhere_on_the_bus():
    bus = bare().bus
    assert "'forward'" in refusal(bus.around, "froward", lambda event, work: work())
    assert "'run.ready'" in refusal(bus.signal, "run.raedy")
    assert "'run.ready'" in refusal(bus.subscribers, "run.raedy")


async def yielding(event):
    yield


@pytest.mark.parametrize("handler", [lambda: None, lambda trainer, module: None, lambda *, event: None, yielding, 5])
def test_a_handler_that_cannot_take_one_event(handler):
    runtime = bare()
    assert "(event)" in refusal(runtime.on, "run.ready", handler)
    assert runtime.bus.subscribers("run.ready") == []


def test_a_wrapper_that_cannot_take_the_work():
    assert "(event, work)" in refusal(bare().bus.around, "forward", lambda event: None)


@pytest.mark.parametrize(("option", "value"), [("every", 0), ("every", 1.5), ("order", "last"), ("when", True)])
def test_an_option_of_on(option, value):
    assert repr(value) in refusal(bare().on, "run.ready", print, **{option: value})


def test_a_plugin_without_attach():
    assert "attach" in refusal(sw.Runtime, plugins=[object()])


def test_a_refused_fit_leaves_the_runtime_usable():
    runtime = bare()
    refusal(runtime.fit, Regressor(), 7)
    runtime.fit(Regressor())
    assert (runtime.global_step, runtime.state.finished) == (4, True)
