"""What must hold on any accelerator. Run as a program, it checks all of it on the simulated device."""

import copy
import gc
import json
import sys
import traceback
from itertools import pairwise
from pathlib import Path

import pytest
import torch
from torch import nn

import stepwell as sw
from stepwell.callbacks import WeightAveraging
from tests.models import Boom, Regressor, boom, loader

QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
BATCH_HOOKS = [
    f"on_{stage}_batch_{edge}" for stage in ("train", "validation", "test", "predict") for edge in ("start", "end")
]


class Logged(Regressor):
    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.log("loss", loss, on_epoch=True, prog_bar=True)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)


def on(kind, **flags):
    return sw.Trainer(**{"accelerator": kind, "devices": 1, "max_epochs": 1, **QUIET, **flags})


def every_batch_hook_sees_the_batch_on_the_device(kind):
    seen, module, callback = set(), Regressor(), sw.Callback()

    def watcher(owner, name):
        def hook(*args):
            batch = next(each for each in args if isinstance(each, list))
            assert [each.device for each in batch] == [module.device] * 2
            seen.add((owner, name, module.device.type))

        return hook

    for name in BATCH_HOOKS:
        setattr(module, name, watcher("module", name))
        setattr(callback, name, watcher("callback", name))
    trainer = on(kind, callbacks=callback)
    for run in (trainer.fit, trainer.test, trainer.predict):
        run(module)
    assert seen == {(owner, name, kind) for owner in ("module", "callback") for name in BATCH_HOOKS}


def setup_comes_before_the_move_and_optimizers_after_it(kind):
    seen, module = [], Regressor()
    module.setup = lambda stage: seen.append(module.device.type)
    trainer = on(kind)
    trainer.on("configure_optimizers.ready", lambda event: seen.append(module.layer.weight.device.type))
    trainer.fit(module)
    assert seen == ["cpu", kind]


def training_gives_the_weights_of_the_cpu(kind):
    module = Logged()
    twin = copy.deepcopy(module)
    on(kind, max_epochs=2).fit(module)
    on("cpu", max_epochs=2).fit(twin)
    torch.testing.assert_close(module.state_dict(), twin.state_dict())


def _assert_all_on_the_cpu(trainer, module):
    (optimizer,) = trainer.optimizers
    state = [each["momentum_buffer"] for each in optimizer.state.values()]
    metrics = [*trainer.callback_metrics.values(), *trainer.logged_metrics.values()]
    assert len(state) == 2 and metrics
    assert {each.device.type for each in (module, *module.parameters(), *state, *metrics)} == {"cpu"}
    assert set(optimizer.param_groups[0]["params"]) == set(optimizer.state) == set(module.parameters())
    assert trainer.model is module


def everything_is_on_the_cpu_after_a_run(kind):
    trainer, module = on(kind), Logged()
    trainer.fit(module)
    _assert_all_on_the_cpu(trainer, module)


def everything_is_on_the_cpu_after_a_failure(kind):
    trainer, module = on(kind, max_epochs=2), Logged()
    trainer.on("train_batch.ready", boom, every=6)
    with pytest.raises(Boom):
        trainer.fit(module)
    _assert_all_on_the_cpu(trainer, module)


def device_memory_is_given_back(kind):
    def in_use():
        gc.collect()
        return torch.cuda.memory_allocated() if kind == "cuda" else len(sys.modules["tests.simulated_device"].allocated)

    on(kind).fit(Logged())  # This also frees the workspace that cuBLAS may have kept for an earlier test.
    before, during = in_use(), []
    trainer, module = on(kind), Logged()
    trainer.on("train_epoch.completed", lambda event: during.append(in_use()))
    trainer.fit(module)
    predictions = trainer.predict(module)
    assert during[0] > before == in_use()
    torch.testing.assert_close(predictions, [module(inputs) for inputs, _ in loader(2)])


def tied_weights_stay_tied(kind):
    module = Regressor()
    module.twin = nn.Linear(4, 2)
    module.twin.weight = module.layer.weight
    trainer, tied = on(kind), []
    trainer.on("train.ready", lambda event: tied.append(module.twin.weight is module.layer.weight))
    trainer.fit(module)
    assert tied == [True] and module.twin.weight is module.layer.weight


def transfer_hooks_stand_on_either_side_of_the_move(kind):
    class Watching(Regressor):
        def on_before_batch_transfer(self, batch, dataloader_idx):
            seen.append(batch[0].device.type)
            return batch

        def on_after_batch_transfer(self, batch, dataloader_idx):
            seen.append(batch[0].device.type)
            return batch

    seen = []
    on(kind, limit_test_batches=1).test(Watching())
    assert seen == ["cpu", kind]


def double_precision_reaches_the_device(kind):
    assert [each.dtype for each in on(kind, precision=64).predict(Regressor())] == [torch.float64] * 2


def init_module_builds_on_the_device(kind):
    with on(kind, precision=64).init_module():
        made = torch.empty(2)
    assert (made.device.type, made.dtype) == (kind, torch.float64)
    assert (torch.empty(2).device.type, torch.empty(2).dtype) == ("cpu", torch.float32)


def logged_tensors_give_the_values_of_the_cpu(kind):
    class Reducing(Regressor):
        def validation_step(self, batch, batch_idx):
            loss = self.loss(batch)
            for reduction in ("mean", "sum", "max", "min"):
                self.log(reduction, loss, reduce_fx=reduction)
            self.log("mixed", loss if batch_idx else 0.5, reduce_fx="max")
            self.log("count", (batch[0] > 0).sum().reshape(1), reduce_fx="sum")
            loss.zero_()

    module, data = Reducing(), loader(3)
    losses = [module.loss(batch).item() for batch in data]
    expected = {"mean": sum(losses) / 3, "sum": sum(losses), "max": max(losses), "min": min(losses)}
    expected.update(mixed=max(0.5, *losses[1:]), count=sum(int((inputs > 0).sum()) for inputs, _ in data))
    assert on(kind).validate(module, data, verbose=False) == [pytest.approx(expected)]


def weights_are_averaged_as_on_the_cpu(kind):
    for options in ({"decay": 0.5}, {}, {"decay": 0.5, "device": "cpu"}):
        module, averaging = Logged(), WeightAveraging(**options)
        twin, plain = copy.deepcopy(module), copy.deepcopy(module)
        trainer = on(kind, max_epochs=2, callbacks=averaging)
        reference = on("cpu", max_epochs=2, callbacks=WeightAveraging(**options))
        trainer.fit(module)
        reference.fit(twin)
        on("cpu", max_epochs=2).fit(plain)
        torch.testing.assert_close(module.state_dict(), twin.state_dict())
        torch.testing.assert_close(trainer.callback_metrics, reference.callback_metrics)
        assert not torch.allclose(module.layer.weight, plain.layer.weight)
        state = averaging.state_dict()
        assert {each.device.type for part in ("average", "trained") for each in state[part].values()} == {"cpu"}


CHECKS = {
    check.__name__: check
    for check in (
        every_batch_hook_sees_the_batch_on_the_device,
        setup_comes_before_the_move_and_optimizers_after_it,
        training_gives_the_weights_of_the_cpu,
        everything_is_on_the_cpu_after_a_run,
        everything_is_on_the_cpu_after_a_failure,
        device_memory_is_given_back,
        tied_weights_stay_tied,
        transfer_hooks_stand_on_either_side_of_the_move,
        double_precision_reaches_the_device,
        init_module_builds_on_the_device,
        logged_tensors_give_the_values_of_the_cpu,
        weights_are_averaged_as_on_the_cpu,
    )
}


def no_step_waits_for_the_device(kind):
    traffic = sys.modules["tests.simulated_device"].traffic
    trainer, seen = on(kind, limit_val_batches=0), []
    trainer.on("train_batch.completed", lambda event: seen.append(traffic.copy()))
    trainer.fit(Logged(), loader(6))
    assert seen[-1] - seen[0] == {"non_blocking": 2 * 5}, seen


def only_a_step_that_writes_a_line_reads_from_the_device(kind):
    traffic, reads = sys.modules["tests.simulated_device"].traffic, []
    callbacks = [WeightAveraging(decay=0.5), sw.callbacks.LearningRateMonitor("step")]
    logger = sw.loggers.CSVLogger("logs")
    usual = {"enable_checkpointing": True, "enable_progress_bar": True}
    trainer = on(kind, logger=logger, log_every_n_steps=3, callbacks=callbacks, gradient_clip_val=1, **usual)
    trainer.on("train_epoch.started", lambda event: reads.append(traffic["reads"]), order=sw.Order.REPORT + 1)
    trainer.on("train_batch.completed", lambda event: reads.append(traffic["reads"]), order=sw.Order.REPORT + 1)
    trainer.fit(Logged(), loader(7))
    assert [after - before for before, after in pairwise(reads)] == [0, 0, 1, 0, 0, 1, 0], reads


def _traffic_of_steps(kind, module, **flags):
    """What crosses over in each training and validation batch but the first, with all of a trainer's defaults."""
    traffic, seen = sys.modules["tests.simulated_device"].traffic, {"train": [], "validation": []}
    bar = sw.callbacks.ProgressBar(refresh_rate=1000)  # Or the clock would decide which step redraws.
    trainer = sw.Trainer(accelerator=kind, devices=1, max_epochs=1, num_sanity_val_steps=0, callbacks=bar, **flags)
    for stage, found in seen.items():
        trainer.on(
            f"{stage}_batch.completed", lambda _, found=found: found.append(traffic.copy()), order=sw.Order.REPORT + 1
        )
    trainer.fit(module, loader(6), loader(4))
    return [[after - before for before, after in pairwise(found)] for found in seen.values()]


def no_step_of_a_default_trainer_waits_for_the_device(kind):
    from torchmetrics import MeanSquaredError

    class Busy(Logged):
        def __init__(self):
            super().__init__()
            self.norm, self.errors = nn.BatchNorm1d(4), nn.ModuleList([MeanSquaredError(), MeanSquaredError()])

        def training_step(self, batch, batch_idx):
            error, outputs = self.errors[not self.training], self(self.norm(batch[0]))
            loss, name = nn.functional.mse_loss(outputs, batch[1]), "train" if self.training else "val"
            error(outputs.detach(), batch[1])
            # In a validation, each step's value for the logger would be a line of its own.
            values = {f"{name}_loss": loss, f"{name}_error": error}
            self.log_dict(values, on_step=True, on_epoch=True, prog_bar=True, logger=self.training)
            self.log(f"{name}_worst", loss, on_step=False, on_epoch=True, reduce_fx="max")
            return loss

        validation_step = training_step

    for flags in (
        {},
        {"gradient_clip_val": 0.1, "accumulate_grad_batches": 2},
        {"gradient_clip_val": 0.1, "gradient_clip_algorithm": "value"},
    ):
        training, validation = _traffic_of_steps(kind, Busy(), **flags)
        assert training == [{"non_blocking": 2}] * 5, (flags, training)
        assert validation == [{"non_blocking": 2}] * 3, (flags, validation)


def loss_scaling_reads_once_for_each_update(kind):
    scaling = sw.strategies.LossScaling(init_scale=4.0)
    training, _ = _traffic_of_steps(kind, Logged(), plugins=scaling, accumulate_grad_batches=2)
    assert [each["reads"] for each in training] == [1, 0, 1, 0, 1], training


SIMULATED_CHECKS = {
    **CHECKS,
    **{
        each.__name__: each
        for each in (
            no_step_waits_for_the_device,
            only_a_step_that_writes_a_line_reads_from_the_device,
            no_step_of_a_default_trainer_waits_for_the_device,
            loss_scaling_reads_once_for_each_update,
        )
    },
}


def main(report):
    import tests.simulated_device  # noqa: F401

    torch.set_num_threads(1)
    outcomes = {}
    for name, check in SIMULATED_CHECKS.items():
        try:
            check("sim")
            outcomes[name] = "passed"
        except Exception:
            outcomes[name] = traceback.format_exc()
    Path(report).write_text(json.dumps(outcomes))


if __name__ == "__main__":
    main(sys.argv[1])
