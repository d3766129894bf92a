"""A batch that runs out of memory is undone and run in parts, which add up to the whole."""

import os
import subprocess
import sys
import warnings
import weakref
from functools import partial
from pathlib import Path

import pytest
import torch
import torchmetrics
from torch import nn

import stepwell as sw
from stepwell.healing import BudgetSpentError, SplitOnOutOfMemory
from tests.models import Boom, Regressor, boom, loader, quiet_trainer


class FailsBackward(torch.autograd.Function):
    @staticmethod
    def forward(context, values):
        return values.clone()

    @staticmethod
    def backward(context, gradient):
        raise torch.OutOfMemoryError("out of memory")


class Tight(Regressor):
    """From batch `start` on, it has room for only `room` samples. It has logged by the time that it finds out."""

    def __init__(self, room=99, start=0, where="forward"):
        super().__init__()
        self.room, self.start, self.where, self.sizes = room, start, where, []
        self.head = nn.Linear(2, 2)
        self.errors = nn.ModuleList(torchmetrics.MeanAbsoluteError() for _ in range(2))
        self.register_buffer("seen", torch.zeros(()))

    def step(self, batch, batch_idx, stage):
        hidden, full = self.layer(batch[0]), len(batch[0]) > self.room and batch_idx >= self.start
        predictions = self.head(FailsBackward.apply(hidden) if full and self.where == "backward" else hidden)
        loss = nn.functional.mse_loss(predictions, batch[1])
        self.seen += len(hidden)
        if stage != "predict":
            error = self.errors[self.training]
            error(predictions.detach(), batch[1])
            self.log_dict({f"{stage}_loss": loss, f"{stage}_error": error}, on_step=True, on_epoch=True)
            self.log(f"{stage}_count", len(hidden), reduce_fx="sum", on_step=True, on_epoch=True)
            self.log(f"{stage}_top", batch[1].max(), reduce_fx="max", batch_size=len(hidden))
        if full and self.where == "forward":
            raise torch.OutOfMemoryError("out of memory")
        self.sizes.append(len(hidden))
        return {"loss": loss, "predictions": predictions}

    def training_step(self, batch, batch_idx):
        return self.step(batch, batch_idx, "train")

    def validation_step(self, batch, batch_idx):
        return self.step(batch, batch_idx, "val")

    def test_step(self, batch, batch_idx):
        return self.step(batch, batch_idx, "test")

    def predict_step(self, batch, batch_idx):
        return self.step(batch, batch_idx, "predict")


def run(make, *plugins, method="fit", data=None, prepare=bool, ckpt_path=None, **flags):
    """The trainer, and all that the run has led to."""
    torch.manual_seed(0)
    module, outputs = make(), {}
    flags = {"max_epochs": 1, "enable_checkpointing": False, "limit_val_batches": 0 if method == "fit" else 9, **flags}
    trainer = quiet_trainer(plugins=list(plugins), **flags)
    trainer.on("*_batch.processed", lambda event: outputs.update({event.batch_idx: event.outputs}), durable=True)
    prepare(trainer)
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        result = getattr(trainer, method)(module, data or loader(4, 7), ckpt_path=ckpt_path)
    trainer.warned = [str(each.message) for each in warned]
    state = {"weights": module.state_dict(), "logged": dict(trainer.callback_metrics), "outputs": outputs}
    return trainer, {**state, "result": result or 0, "generator": torch.get_rng_state()}


def split_from_the_start(**sizes):
    plugin = SplitOnOutOfMemory()
    plugin.load_state_dict({"sizes": sizes})
    return plugin


def assert_same_bits(left, right):
    torch.testing.assert_close(left, right, rtol=0, atol=0)


SLOW = partial(pytest.param, marks=pytest.mark.slow)


@pytest.mark.parametrize("where", [SLOW("forward"), "backward"])
@pytest.mark.parametrize("flags", [{}, {"accumulate_grad_batches": 3, "gradient_clip_val": 0.1}])
def test_uneven_parts_give_the_weights_outputs_and_logs_of_whole_batches(where, flags):
    trainer, healed = run(lambda: Tight(2, 1, where), SplitOnOutOfMemory(), **flags)
    torch.testing.assert_close(healed, run(Tight, **flags)[1])
    assert trainer.module.sizes[-4:] == [2, 2, 2, 1]
    assert [(each["batch_idx"], each["action"], each["size"]) for each in trainer.incidents] == [(1, "split", 2)]
    assert len(trainer.warned) == 1 and not trainer.skipped_batches


def test_loss_scaling_sees_one_update_for_each_batch():
    def flags():
        return {"precision": 16, "gradient_clip_val": 0.5}

    _, healed = run(
        lambda: Tight(4, 1), SplitOnOutOfMemory(), sw.strategies.LossScaling(8.0, growth_interval=1), **flags()
    )
    trainer, whole = run(Tight, scaling := sw.strategies.LossScaling(8.0, growth_interval=1), **flags())
    torch.testing.assert_close(healed["weights"], whole["weights"], atol=2e-3, rtol=0)
    assert (scaling.scale, trainer.global_step) == (128, 4)


class Random(Tight):
    def step(self, batch, batch_idx, stage):
        return super().step([batch[0] + torch.randn_like(batch[0]), batch[1]], batch_idx, stage)


@pytest.mark.parametrize(
    ("method", "stage"), [("fit", "train"), ("validate", "validation"), SLOW("predict", "predict")]
)
def test_the_failed_attempts_leave_no_trace(method, stage):
    _, healed = run(lambda: Random(2), SplitOnOutOfMemory(), method=method)
    assert_same_bits(healed, run(Random, split_from_the_start(**{stage: 2}), method=method)[1])


@pytest.mark.parametrize("method", ["validate", SLOW("test"), "predict"])
def test_an_evaluation_gives_the_results_of_whole_batches(method):
    trainer, healed = run(lambda: Tight(2, 1), method=method, heal=True)
    torch.testing.assert_close(healed, run(Tight, method=method)[1], rtol=1.3e-6, atol=1e-5)  # Those of float32.
    assert trainer.module.sizes[:5] == [7, 2, 2, 2, 1] and len(trainer.incidents) == len(trainer.warned) == 1


@pytest.mark.slow
def test_a_validation_inside_a_fit_has_a_size_of_its_own():
    def validating(room):
        module = Tight(room)
        module.val_dataloader = lambda: loader(2, 12)
        return module

    trainer, healed = run(lambda: validating(7), plugin := SplitOnOutOfMemory(), limit_val_batches=2)
    assert plugin.sizes == {"validation": 6}
    assert torch.equal(trainer.module.layer.weight, run(Tight)[1]["weights"]["layer.weight"])
    torch.testing.assert_close(healed["logged"], run(lambda: validating(99), limit_val_batches=2)[1]["logged"])


@pytest.mark.parametrize("signal", ["forward.ready", "backward.processed"])
@pytest.mark.parametrize("at", [4, SLOW(6)])
def test_a_run_that_fails_between_two_parts_resumes_to_the_same_bits_and_size(signal, at):
    def interrupt(trainer):
        count = iter(range(1, 99))
        trainer.on(signal, boom, when=lambda event: next(count) == at)

    flags = {"accumulate_grad_batches": 3, "enable_checkpointing": True}
    with pytest.raises(Boom):
        run(Random, split_from_the_start(train=4), prepare=interrupt, **flags)
    _, resumed = run(Random, plugin := SplitOnOutOfMemory(), ckpt_path="auto", **flags)
    _, unbroken = run(Random, split_from_the_start(train=4), accumulate_grad_batches=3)
    assert plugin.sizes == {"train": 4}
    assert_same_bits(*({key: each[key] for key in ("weights", "logged", "generator")} for each in (resumed, unbroken)))


def test_the_size_outlives_a_rewind_to_before_the_split():
    def rewind_once(trainer):
        points = []
        trainer.on("train.started", lambda event: points.append(trainer.capture()), once=True)
        trainer.on("train_epoch.processed", lambda event: trainer.rewind(points[0]), once=True)

    trainer, _ = run(lambda: Tight(4, 2), SplitOnOutOfMemory(), prepare=rewind_once)
    assert trainer.module.sizes == [7, 7] + [4, 3] * 6 and len(trainer.incidents) == 1


@pytest.mark.slow
def test_the_failed_attempt_is_freed_before_the_next():
    class Holds(Tight):
        def step(self, batch, batch_idx, stage):
            alive.append(sum(each() is not None for each in activations))
            activation = self.layer(batch[0]).exp()
            activations.append(weakref.ref(activation))
            return {"loss": activation.sum() * 0 + super().step(batch, batch_idx, stage)["loss"]}

    for method, where in [("fit", "forward"), ("fit", "backward"), ("validate", "forward")]:
        alive, activations = [], []
        run(lambda where=where: Holds(4, 0, where), SplitOnOutOfMemory(), method=method, data=loader(1, 7))
        assert alive == [0, 0, 0]


class TwoOptimizers(Tight):
    def training_step(self, batch, batch_idx, optimizer_idx):
        return self.step(batch, batch_idx if optimizer_idx else -1, "train")["loss"]

    def configure_optimizers(self):
        return [torch.optim.SGD(each.parameters(), lr=0.1, momentum=0.9) for each in (self.layer, self.head)]


@pytest.mark.slow
def test_an_optimizer_that_has_stepped_does_not_step_again():
    _, healed = run(lambda: TwoOptimizers(4, 1), SplitOnOutOfMemory())
    torch.testing.assert_close(healed["weights"], run(TwoOptimizers)[1]["weights"])


class Bag:
    def __init__(self, rows):
        self.rows = rows


class OnBags(Regressor):
    """Its loss is a sum, or a mean over the rows' elements, of which each row has another number."""

    def __init__(self, room=99, reduction="mean"):
        super().__init__()
        self.room, self.reduction = room, reduction

    def training_step(self, batch, batch_idx):
        if len(batch.rows) > self.room:
            raise MemoryError
        return getattr(self.layer(torch.cat(batch.rows)).square(), self.reduction)()


@pytest.mark.parametrize("reduction", ["mean", SLOW("sum")])
def test_the_users_functions_split_and_weigh_any_batch(reduction):
    bags = [Bag([torch.randn(length, 4) for length in (1, 6, 2)])]
    plugin = SplitOnOutOfMemory(
        split=lambda bag, count: [Bag(bag.rows[at::count]) for at in range(count)],
        size=lambda bag: len(bag.rows),
        weight=lambda bag: sum(map(len, bag.rows)),
        reduction=reduction,
    )
    _, healed = run(lambda: OnBags(2, reduction), plugin, data=bags)
    torch.testing.assert_close(healed, run(lambda: OnBags(99, reduction), data=bags)[1])


class Manual(Tight):
    automatic_optimization = False


@pytest.mark.parametrize(
    ("make", "data", "said"),
    [
        (lambda: Tight(0), None, "(?s)A part of 1 doesn't fit.*at most 1 samples"),
        (lambda: Manual(2), None, "A manual step"),
        (lambda: OnBags(0), [Bag([1, 2])], "functions split and size"),
    ],
)
def test_where_splitting_cannot_help_the_error_says_why(make, data, said):
    with pytest.raises(BudgetSpentError, match=said) as raised:
        run(make, SplitOnOutOfMemory(), data=data)
    assert isinstance(raised.value, torch.OutOfMemoryError)


def test_batch_norm_is_warned_of_once():
    def normed():
        module = Tight(4)
        module.head = nn.BatchNorm1d(2)
        return module

    trainer, _ = run(normed, SplitOnOutOfMemory())
    assert sum("BatchNorm1d 'head'" in each for each in trainer.warned) == 1
    assert trainer.module.head.num_batches_tracked == 8


@pytest.mark.slow
def test_a_nan_in_one_part_has_the_whole_batch_skipped():
    data = list(loader(4, 7))
    data[2][0][0, 0] = float("nan")
    trainer, healed = run(lambda: Random(4), data=data, heal=True)
    _, told = run(Random, split_from_the_start(train=4), data=data, prepare=lambda each: each.skip_batch(0, 2))
    assert trainer.skipped_batches == [(0, 2)]
    assert_same_bits(healed["weights"], told["weights"])


def test_a_healthy_run_keeps_its_bits():
    trainer, healed = run(Random, heal=True, limit_val_batches=2)
    assert_same_bits(healed, run(Random, limit_val_batches=2)[1])
    assert not (trainer.incidents or trainer.warned)
    assert trainer.find_plugin(SplitOnOutOfMemory).state_dict() == {"sizes": {}}


@pytest.mark.slow
@pytest.mark.parametrize("limit", ["address_space", "device"])
def test_a_real_limit_on_memory(limit):
    if limit == "address_space" and sys.platform != "linux":
        pytest.skip("Only Linux enforces RLIMIT_AS.")
    if limit == "device" and not hasattr(torch.utils.backend_registration, "_setup_privateuseone_for_python_backend"):
        pytest.skip("This torch can't simulate a device.")
    command = [sys.executable, "-m", "tests.healing.limited_memory", limit]
    # glibc would keep large blocks that were freed, and they count against the limit.
    environment = {**os.environ, "MALLOC_MMAP_THRESHOLD_": str(2**20), "MALLOC_ARENA_MAX": "1"}
    done = subprocess.run(
        command, env=environment, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
