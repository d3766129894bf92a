import functools
from unittest.mock import ANY, MagicMock, Mock, call

import pytest
import torch

import stepwell as sw
from stepwell.hooks.table import HOOKS, REFUSED
from tests.hooks.helpers import quiet
from tests.models import Regressor, loader


@pytest.mark.parametrize(
    ("hook", "expected"),
    [
        (lambda seen: lambda outputs, batch: seen.append(()), [(), ()]),
        (lambda seen: lambda outputs, batch, batch_idx: seen.append(batch_idx), [0, 0]),
        (lambda seen: lambda outputs, batch, batch_idx, dataloader_idx: seen.append(dataloader_idx), [0, 1]),
        (lambda seen: lambda outputs, batch, batch_idx, dataloader_idx=7: seen.append(dataloader_idx), [0, 1]),
        (lambda seen: lambda outputs, *, dataloader_idx: seen.append(dataloader_idx), [0, 1]),
        (lambda seen: lambda *args: seen.append(args[2:]), [(0, 0), (0, 1)]),
        (lambda seen: lambda outputs, batch, batch_idx, dataloader_idx, own=5: seen.append(own), [5, 5]),
    ],
)
def test_a_hook_gets_as_many_arguments_as_it_takes(hook, expected):
    module, seen = Regressor(), []
    module.on_test_batch_end = hook(seen)
    quiet().test(module, [loader(1), loader(1)])
    assert seen == expected


def test_the_base_classes_accept_all_arguments_so_an_override_can_pass_them_on():
    def forwarding(base, other):
        def forward(name):
            return lambda self, *args: heard.add(name) or getattr(base, name)(self, *args)

        return type("Forwarding", (base,), {hook.name: forward(hook.name) for hook in HOOKS if hook.owner != other})

    heard = set()
    module = forwarding(Regressor, "callback")()
    trainer = quiet(callbacks=forwarding(sw.Callback, "module")(), num_sanity_val_steps=1)
    for run in (trainer.fit, trainer.test, trainer.predict):
        run(module)
    assert {hook.name for hook in HOOKS} - heard == {"on_exception", "on_keyboard_interrupt"}


def test_a_mock_is_a_hook_and_none_turns_one_off():
    class Noisy(Regressor):
        def on_train_start(self):
            raise AssertionError

    module = Noisy()
    module.on_train_start = module.validation_step = module.val_dataloader = None
    module.on_train_batch_start, module.training_step_end, module.on_validation_start = Mock(), Mock(), Mock()
    quiet(limit_train_batches=2).fit(module)
    assert module.on_train_batch_start.call_args_list == [call(ANY, 0, 0), call(ANY, 1, 0)]
    assert (module.training_step_end.call_count, module.on_validation_start.call_count) == (2, 0)


@pytest.mark.parametrize("make", [Mock, lambda: MagicMock(spec=sw.Callback)])
def test_a_mock_is_a_callback(make):
    callback, module = make(), Regressor()
    trainer = quiet(callbacks=[callback])
    trainer.fit(module)
    trainer.save_checkpoint("saved.ckpt")
    callback.setup.assert_called_once_with(trainer, module, "fit")
    callback.on_save_checkpoint.assert_called_once()
    assert sw.load_checkpoint("saved.ckpt")["callbacks"] == {}


def test_a_decorated_hook_is_fitted_to_the_function_inside():
    def passing_on(function):
        return functools.wraps(function)(lambda *args: function(*args))

    class Decorated(sw.Callback):
        @passing_on
        def on_train_batch_start(self, trainer, module, batch, batch_idx):
            seen.append(batch_idx)

    seen = []
    quiet(callbacks=Decorated()).fit(Regressor())
    assert seen == [0, 1, 2, 3]


def test_a_step_gets_an_index_only_when_there_are_several_and_may_leave_out_batch_idx():
    class Spying(Regressor):
        optimizer_count = 1

        def training_step(self, *args):
            seen.append(args[1:])

        def test_step(self, *args):
            seen.append(args[1:])

        def predict_step(self, batch):
            return len(batch)

        def configure_optimizers(self):
            return [torch.optim.SGD([each]) for each in list(self.parameters())[: self.optimizer_count]]

    seen, module = [], Spying()
    for module.optimizer_count in (1, 2):
        quiet().fit(module, loader(1))
        quiet().test(module, [loader(1)] * module.optimizer_count)
    assert seen == [(0,), (0,), (0, 0), (0, 1), (0, 0), (0, 1)]
    assert quiet().predict(module) == [2, 2]


async def coroutine():
    pass


def generator():
    yield


@pytest.mark.parametrize(
    ("owner", "name", "hook"),
    [
        ("module", "on_train_end", lambda extra: None),
        ("module", "on_train_end", lambda *, extra: None),
        ("module", "on_train_end", coroutine),
        ("module", "on_train_end", generator),
        ("module", "on_save_checkpoint", lambda trainer, module, checkpoint: None),
        ("module", "training_step_end", lambda output, extra: None),
        ("callback", "on_train_epoch_end", lambda trainer, module, outputs: None),
        ("callback", "on_train_batch_end", lambda outputs, batch, batch_idx: None),
        ("callback", "on_load_checkpoint", lambda trainer, module, checkpoint, extra: None),
        *[("module", name, lambda *args: None) for name in REFUSED],
        ("callback", "on_configure_sharded_model", lambda *args: None),
        ("module", "truncated_bptt_steps", 2),
        ("module", "training_step", lambda dataloader_iter: None),
    ],
)
def test_a_hook_that_cant_be_called_is_refused_by_name_before_training(owner, name, hook):
    owners = {"module": Regressor(), "callback": sw.Callback()}
    setattr(owners[owner], name, hook)
    trainer = quiet(callbacks=owners["callback"])
    with pytest.raises(sw.MisconfigurationException, match=name):
        trainer.fit(owners["module"])
    assert trainer.global_step == 0


@pytest.mark.parametrize(("given", "message"), [(sw.Callback, r"Callback\(\.\.\.\)"), ([print], "isn't a callback")])
def test_what_isnt_a_callback_is_refused(given, message):
    with pytest.raises(sw.MisconfigurationException, match=message):
        quiet(callbacks=given)
