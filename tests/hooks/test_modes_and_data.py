import multiprocessing
from contextlib import nullcontext
from unittest.mock import Mock

import pytest
import torch
from torch import nn

import stepwell as sw
from tests.hooks.helpers import STAGES, quiet
from tests.models import Boom, Regressor, boom, loader


def with_frozen_backbone():
    module = Regressor()
    module.backbone = nn.Dropout().eval()
    return module


def test_training_leaves_each_submodule_in_the_mode_it_came_in():
    module, modes = with_frozen_backbone(), set()
    module.on_train_batch_start = lambda: modes.add((module.layer.training, module.backbone.training))
    quiet(max_epochs=2, num_sanity_val_steps=1).fit(module)
    assert modes == {(True, False)}


def test_a_module_wholly_in_evaluation_mode_gets_one_warning():
    with pytest.warns(UserWarning, match="evaluation mode") as warned:
        quiet(max_epochs=2).fit(Regressor().eval())
    assert len(warned) == 1


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize("gradients", [False, True])
@pytest.mark.parametrize(("call", "stage"), [("fit", "validation"), *list(STAGES.items())[1:]])
def test_other_stages_evaluate_without_gradients_and_put_the_modes_back(call, stage, gradients, fails):
    module, trainer, seen = with_frozen_backbone(), quiet(), []

    def look():
        seen.append(any(each.training for each in (*module.modules(), trainer.model)) or torch.is_grad_enabled())

    setattr(module, f"on_{stage}_start", look)
    setattr(module, f"on_{stage}_end", boom if fails else look)
    with torch.set_grad_enabled(gradients):
        with pytest.raises(Boom) if fails else nullcontext():
            getattr(trainer, call)(module)
        assert torch.is_grad_enabled() == gradients
    assert seen == [False] * (2 - fails)
    assert (module.training, module.layer.training, module.backbone.training) == (True, True, False)


def test_on_model_eval_decides_the_modes():
    class MonteCarlo(Regressor):
        def on_predict_model_eval(self):
            super().on_predict_model_eval()
            self.layer.train()

        def predict_step(self, batch):
            return self.training, self.layer.training

    assert quiet().predict(MonteCarlo()) == [(False, True)] * 2


def test_freeze_and_unfreeze():
    module = Regressor()
    module.freeze()
    assert not (module.training or module.layer.weight.requires_grad)
    module.unfreeze()
    assert module.training and module.layer.weight.requires_grad


@pytest.mark.parametrize("source", ["call", "data module", "module"])
def test_loaders_come_from_the_call_the_data_module_or_the_module(source):
    module, data = Regressor(), sw.DataModule()
    module.predict_step = lambda batch: batch
    module.predict_dataloader, data.predict_dataloader = lambda: iter(["module"]), lambda: iter(["data module"])
    arguments = {"call": {"dataloaders": iter(["call"])}, "data module": {"datamodule": data}, "module": {}}
    assert quiet().predict(module, **arguments[source]) == [source]


class Letters:
    def __iter__(self):
        yield from "ab"


@pytest.mark.parametrize(
    ("loaders", "expected"),
    [
        (range(2), [0, 1]),
        (Letters(), ["a", "b"]),
        ([range(3), Letters()], [[0, "a"], [1, "b"], [2, "a"]]),
        ({"x": range(1), "y": range(2)}, [{"x": 0, "y": 0}, {"x": 0, "y": 1}]),
    ],
)
def test_any_iterable_trains_and_several_are_combined_cycling_the_shorter(loaders, expected):
    module, batches = Regressor(), []
    module.training_step = lambda batch: batches.append(batch)
    quiet(max_epochs=2).fit(module, loaders)
    assert batches == expected * 2


def test_evaluation_loaders_run_one_after_another():
    module, seen = Regressor(), []
    module.validation_step = lambda *args: seen.append(args)
    quiet().validate(module, [Letters(), range(1)])
    assert seen == [("a", 0, 0), ("b", 1, 0), (0, 0, 1)]


@pytest.mark.parametrize(("every", "epochs"), [(0, [0]), (1, [0, 1, 2, 3]), (2, [0, 2])])
def test_loaders_are_asked_for_once_at_the_start_unless_they_are_reloaded(every, epochs):
    module, asked, at_start = Regressor(), {"train": [], "val": []}, []
    for stage, calls in asked.items():
        setattr(module, f"{stage}_dataloader", lambda calls=calls: calls.append(module.current_epoch) or loader(1))
    module.on_sanity_check_start = lambda: at_start.extend(map(len, asked.values()))
    quiet(max_epochs=4, num_sanity_val_steps=1, reload_dataloaders_every_n_epochs=every).fit(module)
    assert (asked, at_start) == ({"train": epochs, "val": epochs}, [1, 1])


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("way_out", ["end", "limit", "exception", "suspension"])
def test_workers_are_shut_down_on_every_way_out(way_out, persistent):
    loaders = [loader(num_workers=1, persistent_workers=persistent) for _ in range(2)]
    trainer = quiet(val_check_interval=1, **({"max_steps": 2} if way_out == "limit" else {}), limit_val_batches=1)
    others, workers = set(multiprocessing.active_children()), set()
    trainer.on("validation_batch.ready", lambda _: workers.update(set(multiprocessing.active_children()) - others))
    actions = {"exception": boom, "suspension": lambda _: trainer.suspend()}
    if way_out in actions:
        trainer.on("validation_batch.processed", actions[way_out])
    with pytest.raises(Boom) if way_out == "exception" else nullcontext():
        trainer.fit(Regressor(), *loaders)
    assert len(workers) >= 2 and not any(each.is_alive() for each in workers)
    assert [each._iterator for each in loaders] == [None, None]


@pytest.mark.parametrize("call", ["validate", "test", "predict"])
def test_evaluating_without_any_module_is_refused(call):
    with pytest.raises(sw.MisconfigurationException, match="no module"):
        getattr(quiet(), call)()


def test_trainer_module_is_the_users_module():
    trainer, module = quiet(), Regressor()
    trainer.fit(module)
    assert trainer.module is module is trainer.lightning_module


def test_the_batch_transfer_hooks_run_in_order_before_the_batch_hooks_and_may_call_super():
    class Transferring(Regressor):
        def on_before_batch_transfer(self, batch, dataloader_idx):
            return super().on_before_batch_transfer(batch + 1, dataloader_idx)

        def transfer_batch_to_device(self, batch, device, dataloader_idx):
            return super().transfer_batch_to_device(torch.tensor(batch), device, dataloader_idx)

        def on_after_batch_transfer(self, batch):
            return super().on_after_batch_transfer(batch.mul(10))

        def predict_step(self, batch):
            return batch.item()

    module = Transferring()
    module.on_predict_batch_start = Mock()
    assert quiet().predict(module, range(2)) == [10, 20]
    assert module.on_predict_batch_start.call_args.args[0] == 20
