import copy
import pickle
import re
from pathlib import Path

import pytest
import torch

import stepwell as sw
from stepwell.hooks import Hooks
from stepwell.hooks.table import HOOKS, REFUSED
from stepwell_runtime.signatures import overridden
from tests.hooks.helpers import STAGES, listen, quiet
from tests.models import Boom, Regressor, boom, loader

ONE_BATCH = {f"limit_{stage}_batches": 1 for stage in ("train", "val", "test", "predict")}


def evaluation(stage, epoch_end=()):
    general = stage != "predict"
    return [
        f"on_{stage}_start",
        *["on_epoch_start"] * general,
        f"on_{stage}_epoch_start",
        f"on_{stage}_batch_start",
        f"on_{stage}_batch_end",
        *epoch_end,
        f"on_{stage}_epoch_end",
        *["on_epoch_end"] * general,
        f"on_{stage}_end",
    ]


def test_a_callback_hears_a_fit_in_lightnings_order():
    heard = []
    callback = listen(sw.Callback(), heard)
    listen(callback, heard, only=["on_init_start", "on_init_end"])
    quiet(callbacks=callback, num_sanity_val_steps=1, **ONE_BATCH).fit(Regressor())
    assert heard == [
        *["on_init_start", "on_init_end", "on_before_accelerator_backend_setup", "setup", "on_fit_start"],
        *["on_pretrain_routine_start", "on_pretrain_routine_end"],
        *["on_sanity_check_start", *evaluation("validation"), "on_sanity_check_end"],
        *["on_train_start", "on_epoch_start", "on_train_epoch_start", "on_batch_start", "on_train_batch_start"],
        *["on_before_zero_grad", "on_before_backward", "on_after_backward", "on_before_optimizer_step"],
        *["on_train_batch_end", "on_batch_end", *evaluation("validation")],
        *["on_train_epoch_end", "on_epoch_end", "on_train_end", "on_fit_end", "teardown"],
    ]


@pytest.mark.parametrize("call", ["validate", "test", "predict"])
def test_a_module_hears_an_evaluation_in_lightnings_order(call):
    heard, stage = [], STAGES[call]
    module = listen(Regressor(), heard)
    listen(module, heard, only=["prepare_data", "setup", "configure_model", "teardown", f"on_{stage}_model_train"])
    getattr(quiet(**ONE_BATCH), call)(module)
    assert heard == [
        *["prepare_data", "setup", "configure_model", "on_post_move_to_device"],
        f"on_{stage.replace('validation', 'val')}_dataloader",
        *evaluation(stage, [f"{stage}_epoch_end"] * (call != "predict")),
        *[f"on_{stage}_model_train", "teardown"],
    ]


def test_each_hook_is_heard_by_the_callbacks_in_their_order_and_then_by_the_module():
    heard, names = [], ["on_validation_epoch_end", "on_validation_end"]
    callbacks = [listen(sw.Callback(), heard, label, names) for label in ("first", "second")]
    quiet(callbacks=callbacks).validate(listen(Regressor(), heard, "module", names))
    assert heard == [(label, name) for name in names for label in ("first", "second", "module")]


@pytest.mark.parametrize("call", STAGES)
def test_setup_and_teardown_get_the_stage_on_data_callbacks_and_module_before_placement(call):
    heard, data, callback, module = [], sw.DataModule(), sw.Callback(), Regressor()
    for label, owner in {"data": data, "callback": callback, "module": module}.items():
        owner.setup = owner.teardown = lambda *args, label=label: heard.append((label, args[-1]))
    module.on_post_move_to_device = lambda: heard.append(module.dtype)
    trainer = quiet(callbacks=callback, precision=64)
    trainer.on("setup.completed", lambda event: heard.append(module.dtype), order=0)
    getattr(trainer, call)(module, datamodule=data)
    each = [(label, call) for label in ("data", "callback", "module")]
    assert heard == [*each, torch.float32, torch.float64, *each]


def test_on_fit_start_finds_the_module_placed_its_optimizers_and_the_data_pipeline():
    seen, data, module = [], sw.DataModule(), Regressor()
    data.data_pipeline = pipeline = object()
    module.on_fit_start = lambda: seen.extend([module.dtype, len(module.trainer.optimizers), module.data_pipeline])
    quiet(precision=64).fit(module, datamodule=data)
    assert seen == [torch.float64, 1, pipeline]


def test_on_before_optimizer_step_is_heard_only_before_an_update_and_before_clipping():
    module, seen = Regressor(), []

    def hook(optimizer, optimizer_idx):
        norm = torch.nn.utils.get_total_norm([each.grad for each in module.parameters()])
        seen.append((optimizer is module.trainer.optimizers[0], optimizer_idx, module.global_step, bool(norm > 0.01)))

    module.on_before_optimizer_step = hook
    quiet(accumulate_grad_batches=2, gradient_clip_val=0.001).fit(module)
    assert seen == [(True, 0, 0, True), (True, 0, 1, True)]


def test_manual_optimization_is_heard_too():
    class Manual(Regressor):
        automatic_optimization = False

        def training_step(self, batch):
            self.manual_backward(self.loss(batch))
            self.optimizers().step()

    heard, names = [], ["on_before_backward", "on_after_backward", "on_before_optimizer_step"]
    quiet(**ONE_BATCH).fit(listen(Manual(), heard, only=names))
    assert heard == names


def test_on_validation_model_zero_grad_spares_an_open_accumulation_window():
    module, steps = Regressor(), []
    module.on_validation_model_zero_grad = lambda: steps.append(module.global_step)
    quiet(accumulate_grad_batches=2, val_check_interval=1, num_sanity_val_steps=1).fit(module)
    assert steps == [1, 2]


@pytest.mark.parametrize("call", STAGES)
def test_an_exception_in_any_stage_reaches_on_exception_and_is_raised_again(call):
    heard, module = [], Regressor()
    setattr(module, f"{STAGES[call].replace('train', 'training')}_step", boom)
    callback = listen(sw.Callback(), heard, only=["teardown", "on_fit_end", "on_keyboard_interrupt"])
    callback.on_exception = lambda trainer, module, exception: heard.append((exception, trainer.interrupted))
    trainer = quiet(callbacks=callback)
    with pytest.raises(Boom) as caught:
        getattr(trainer, call)(module)
    assert heard == ["teardown", (caught.value, True)]
    assert trainer.interrupted


def test_a_suspended_fit_hears_no_end_hook_and_no_exception():
    heard = []
    names = ["on_train_epoch_end", "on_train_end", "on_fit_end", "on_exception", "teardown"]
    trainer = quiet(callbacks=listen(sw.Callback(), heard, only=names))
    trainer.on("train_batch.completed", lambda event: trainer.suspend())
    trainer.fit(Regressor())
    assert heard == ["teardown"]


def test_minus_one_from_on_train_batch_start_ends_the_epoch_without_training_on_that_batch():
    class Skipping(Regressor):
        def on_train_batch_start(self, batch, batch_idx):
            return -1 if batch_idx == 2 else None

    skipping, ended = Skipping(), []
    skipping.on_train_batch_end = lambda outputs, batch, batch_idx: ended.append(batch_idx)
    plain = Regressor()
    plain.load_state_dict(skipping.state_dict())
    trainer = quiet(max_epochs=2)
    trainer.fit(skipping)
    quiet(max_epochs=2, limit_train_batches=2).fit(plain)
    assert (ended, trainer.global_step) == ([0, 1, 0, 1], 4)
    assert torch.equal(skipping.layer.weight, plain.layer.weight)


def test_only_overridden_hooks_are_subscribed_by_name_and_only_for_the_run():
    class Counter(sw.Callback):
        def on_train_batch_end(self, trainer, module):
            pass

    def names():
        signals = [name for name in runtime.bus.namespace if "batch" in name or "validation" in name]
        return [(signal, each.name) for signal in signals for each in runtime.bus.subscribers(signal)]

    module, during = listen(Regressor(), [], only=["on_train_batch_end"]), []
    runtime = sw.Runtime(plugins=[Hooks([Counter(), sw.Callback()])], max_epochs=1)
    runtime.on("train.ready", lambda event: during.extend(names()))
    runtime.fit(module)
    owners = [Counter.__qualname__, "module"]
    assert during == [("train_batch.processed", f"{owner}.on_train_batch_end") for owner in owners]
    assert names() == []


def test_subscribe_is_called_for_each_run():
    class Direct(sw.Callback):
        fetched = 0

        def subscribe(self, trainer):
            trainer.on("fetch.completed", lambda _: setattr(self, "fetched", self.fetched + 1), this_run=True)

    callback = Direct()
    trainer = quiet(callbacks=callback)
    trainer.test(Regressor(), loader(3))
    trainer.test(Regressor(), loader(2))
    assert callback.fetched == 5


@pytest.mark.parametrize("with_adapter", [False, True])
def test_callbacks_are_plugins_of_a_bare_runtime_and_the_module_is_heard_once(with_adapter):
    heard, names = [], ["on_train_start"]
    plugins = [listen(sw.Callback(), heard, label, names) for label in "ab"] + [Hooks()] * with_adapter
    sw.Runtime(plugins=plugins, max_epochs=1).fit(listen(Regressor(), heard, "module", names))
    assert [label for label, _ in heard] == ["a", "b", "module"]


class Counting(sw.Callback):
    batches = 0

    def on_train_batch_end(self, trainer, module, outputs):
        self.batches += 1


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_a_copied_runtime_calls_its_own_callbacks(clone):
    original = Counting()
    runtime = sw.Runtime(plugins=[original], max_epochs=1)
    runtime.fit(Regressor())
    copied = clone(runtime)
    copied.fit_loop.max_epochs = 2
    copied.fit(copied.module)
    assert (original.batches, copied.plugins[0].callbacks[0].batches) == (4, 8)


def test_a_callback_logs_through_the_running_module_and_lets_go_of_it():
    class Logging(sw.Callback):
        def on_test_epoch_end(self, trainer, module):
            self.log("one", 1.0)
            self.log_dict({"two": 2.0})

    callback = Logging()
    assert quiet(callbacks=callback).test(Regressor(), verbose=False) == [{"one": 1.0, "two": 2.0}]
    with pytest.raises(sw.MisconfigurationException, match="outside a run"):
        callback.log("late", 1.0)


def test_configure_callbacks_replaces_the_trainers_of_the_same_class():
    class Special(Counting):
        pass

    replaced, other, module = Counting(), sw.Callback(), Regressor()
    module.configure_callbacks = Special
    trainer = quiet(callbacks=[replaced, other])
    trainer.fit(module)
    assert [each.batches for each in trainer.callbacks if isinstance(each, Counting)] == [4]
    trainer.test(module)
    assert [type(each) for each in trainer.callbacks] == [sw.Callback, Special]
    assert replaced.batches == 0


def test_the_best_checkpoint_of_a_configured_callback_is_still_known_after_fit():
    module = Regressor()
    module.configure_callbacks = lambda: [sw.callbacks.ModelCheckpoint("kept")]
    trainer = quiet(enable_checkpointing=True)
    trainer.fit(module)
    trainer.test(module, ckpt_path="best")
    assert Path(trainer.tested_ckpt_path).parent.name == "kept"


def test_every_hook_of_the_table_is_a_placeholder_of_its_base_classes_and_none_is_left_over():
    elsewhere = re.compile(r"on_(init_|hpc_|(save|load)_checkpoint|\w+_model_(eval|train)|\w+_batch_transfer|gpu)")
    for kind, base, other in (("callback", sw.Callback(), "module"), ("module", sw.Module(), "callback")):
        listed = {hook.name for hook in HOOKS if hook.owner != other}
        assert all(hasattr(base, name) and not overridden(base, name) for name in listed), kind
        assert {name for name in dir(base) if name.startswith("on_") and not elsewhere.match(name)} <= listed


def test_the_manual_lists_each_hook_with_its_signals_and_each_refused_one():
    page = (Path(__file__).parents[2] / "docs" / "hooks.md").read_text()
    rows = re.findall(r"^\| `(\w+)\((.*)\)` \| (.+) \| (callback|module|both) \|$", page, re.MULTILINE)
    assert rows == [
        (hook.name, ", ".join(hook.arguments), ", ".join(f"`{each}`" for each in hook.signals), hook.owner)
        for hook in HOOKS
    ]
    assert [name for name in REFUSED if f"`{name}`" not in page] == []
