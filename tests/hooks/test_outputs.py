import gc
import weakref

import pytest
import torch

import stepwell as sw
from tests.hooks.helpers import quiet
from tests.models import Boom, Regressor, boom, loader


class Collecting(Regressor):
    def __init__(self):
        super().__init__()
        self.trained, self.validated = [], []

    def training_step(self, batch, batch_idx):
        return {"loss": self.loss(batch), "index": batch_idx, "predicted": self(batch[0])}

    def training_epoch_end(self, outputs):
        self.trained.append([(each["index"], each["loss"].item()) for each in outputs])
        assert not any(each["predicted"].requires_grad or each["loss"].requires_grad for each in outputs)

    def validation_epoch_end(self, outputs):
        self.validated.append([each.item() for each in outputs])


def collecting():
    torch.manual_seed(0)
    return Collecting()


def test_training_epoch_end_gets_each_epochs_detached_outputs():
    module, losses = collecting(), []
    trainer = quiet(max_epochs=2)
    trainer.on("backward.ready", lambda event: losses.append((event.batch_idx, event.loss.item())))
    trainer.fit(module)
    assert module.trained == [losses[:4], losses[4:]]


@pytest.mark.parametrize(
    ("frequencies", "expected"),
    [(None, [[1, 2, 3], [10, 11, 12, 13]]), ((2, 1), [[1, 3], [12]])],
)
def test_with_several_optimizers_there_is_a_list_for_each_without_the_skipped_batches(frequencies, expected):
    class Two(Regressor):
        def training_step(self, batch, batch_idx, optimizer_idx):
            mark = 10 * optimizer_idx + batch_idx
            return {"loss": self.loss(batch), "mark": mark} if mark else None

        def training_epoch_end(self, outputs):
            self.marks = [[each["mark"] for each in own] for own in outputs]

        def configure_optimizers(self):
            optimizers = [torch.optim.SGD([each]) for each in self.parameters()]
            if frequencies is None:
                return optimizers
            return [{"optimizer": each, "frequency": n} for each, n in zip(optimizers, frequencies, strict=True)]

    module = Two()
    quiet().fit(module)
    assert module.marks == expected


@pytest.mark.parametrize(("call", "stage"), [("validate", "validation"), ("test", "test")])
@pytest.mark.parametrize(("loaders", "expected"), [([[1, 0, 2]], [1, 2]), ([[1, 2], [0], [3]], [[1, 2], [], [3]])])
def test_evaluation_outputs_are_a_list_or_a_list_for_each_loader(call, stage, loaders, expected):
    module, seen = Regressor(), []
    setattr(module, f"{stage}_step", lambda batch, *_: batch or None)
    setattr(module, f"{stage}_epoch_end", seen.append)
    getattr(quiet(), call)(module, [iter(each) for each in loaders])
    assert seen == [expected]


def test_on_predict_epoch_end_gets_a_list_for_each_loader_even_if_predict_keeps_none():
    module, callback, seen = Regressor(), sw.Callback(), []
    module.predict_step = lambda batch: batch * 2
    module.on_predict_epoch_end = seen.append
    callback.on_predict_epoch_end = lambda trainer, module, outputs: seen.append(outputs)
    assert quiet(callbacks=callback).predict(module, range(3), return_predictions=False) is None
    assert seen == [[[0, 2, 4]]] * 2


def test_step_end_replaces_the_output_unless_it_returns_none():
    class Split(Regressor):
        def training_step(self, batch, batch_idx):
            return self(batch[0]), batch[1]

        def training_step_end(self, parts):
            return torch.nn.functional.mse_loss(*parts)

        def validation_step_end(self, output):
            seen.append(output)

    split, plain, seen = Split(), Regressor(), []
    plain.load_state_dict(split.state_dict())
    split.on_validation_batch_end = lambda outputs: seen.append(outputs)
    for module in (split, plain):
        quiet(limit_val_batches=1).fit(module)
    assert torch.equal(split.layer.weight, plain.layer.weight)
    assert len(seen) == 2 and seen[0] is seen[1] is not None


@pytest.mark.parametrize("asked", [False, True])
@pytest.mark.parametrize(
    ("call", "step", "hook"),
    [
        ("fit", "training_step", "training_epoch_end"),
        ("test", "test_step", "test_epoch_end"),
        ("predict", "predict_step", "on_predict_epoch_end"),
    ],
)
def test_outputs_are_kept_only_for_a_hook_that_takes_them_and_only_for_the_epoch(call, step, hook, asked):
    class Output:
        pass

    def run_step(batch):
        alive.append(len(outputs))
        outputs.add(output := Output())
        return {"loss": module.loss(batch), "output": output}

    module, outputs, alive = Regressor(), weakref.WeakSet(), []
    setattr(module, step, run_step)
    setattr(module, hook, (lambda outputs: None) if asked else lambda: None)
    trainer = quiet()
    getattr(trainer, call)(module, loader(3), **({"return_predictions": False} if call == "predict" else {}))
    gc.collect(0)
    assert (alive, len(outputs)) == ([0, 1, 2] if asked else [0, 0, 0], 0)


def test_a_dict_from_training_epoch_end_is_an_error():
    module = Regressor()
    module.training_epoch_end = lambda outputs: {"log": 1}
    with pytest.raises(sw.MisconfigurationException, match=r"self\.log"):
        quiet().fit(module)


@pytest.mark.parametrize("accumulate", [1, 3])
@pytest.mark.parametrize("order", [sw.Order.PLACE, sw.Order.REPORT])
@pytest.mark.parametrize(
    ("signal", "passes"),
    [
        ("train_batch.ready", 3),
        ("backward.ready", 6),
        ("train_batch.processed", 2),
        ("train_batch.completed", 7),
        ("validation_batch.processed", 2),
        ("validation.processed", 1),
        ("train_epoch.processed", 1),
        ("train_epoch.completed", 1),
        ("train_epoch.ready", 2),
    ],
)
def test_a_resumed_epoch_ends_with_all_its_outputs(signal, passes, order, accumulate):
    flags = {"max_epochs": 2, "accumulate_grad_batches": accumulate}
    whole, before, after = collecting(), collecting(), collecting()
    quiet(**flags).fit(whole)
    trainer = quiet(auto_save=True, **flags)
    trainer.on(signal, boom, every=passes, order=order, durable=True)
    with pytest.raises(Boom):
        trainer.fit(before)
    quiet(**flags).fit(after, ckpt_path=".pl_auto_save.ckpt")
    assert before.trained + after.trained == whole.trained
    assert before.validated + after.validated == whole.validated


def test_an_epoch_that_max_steps_cut_short_ends_with_all_its_outputs_when_it_is_taken_up():
    whole, parted = collecting(), collecting()
    quiet().fit(whole)
    trainer = quiet(max_steps=2)
    trainer.fit(parted)
    trainer.fit_loop.max_steps = 4
    trainer.fit(parted)
    assert parted.trained == [whole.trained[0][:2], whole.trained[0]]


def test_outputs_that_no_checkpoint_can_hold_are_missed_with_a_warning():
    module, counts = Regressor(), []
    module.training_step = lambda batch: {"loss": module.loss(batch), "odd": object()}
    module.training_epoch_end = lambda outputs: counts.append(len(outputs))
    trainer = quiet()
    trainer.on("train_batch.completed", lambda _: trainer.save_checkpoint("third.ckpt"), every=3)
    trainer.fit(module)
    with pytest.warns(UserWarning, match="first 3 outputs"):
        quiet().fit(module, ckpt_path="third.ckpt")
    assert counts == [4, 1]
