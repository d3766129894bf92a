import copy
import math

import pytest
import torch
from torch.optim.lr_scheduler import ExponentialLR

import stepwell as sw
from stepwell.loops import ClosureResult
from tests.core.parts import Manual, Scheduled, Several, assert_same_bits, bare, listen
from tests.models import Boom, Regressor, boom, loader


def rates(runtime):
    return [optimizer.param_groups[0]["lr"] for optimizer in runtime.optimizers]


def halving(optimizer):
    return ExponentialLR(optimizer, 0.5)


@pytest.mark.parametrize(
    ("form", "expected"),
    [
        (lambda a, b: a, [0.1]),
        (lambda a, b: [a, b], [0.1, 0.1]),
        (lambda a, b: (a, b), [0.1, 0.1]),
        (lambda a, b: ([a, b], [halving(b)]), [0.1, 0.05]),
        (lambda a, b: ([a], []), [0.1]),
        (lambda a, b: {"optimizer": a}, [0.1]),
        (lambda a, b: {"optimizer": a, "lr_scheduler": halving(a)}, [0.05]),
        (lambda a, b: {"optimizer": a, "lr_scheduler": {"scheduler": halving(a), "interval": "step"}}, [0.1 / 16]),
        (lambda a, b: ({"optimizer": a, "lr_scheduler": halving(a)}, {"optimizer": b}), [0.05, 0.1]),
    ],
)
def test_each_form_of_configure_optimizers(form, expected):
    class Configured(Several):
        def training_step(self, batch, batch_idx, optimizer_idx=0):
            return self.loss(batch)

        def configure_optimizers(self):
            assert self.trainer.estimated_stepping_batches == 4
            return form(*super().configure_optimizers())

    runtime = bare()
    runtime.fit(Configured(2))
    assert rates(runtime) == expected


def test_without_an_optimizer_the_steps_still_run():
    runtime, module = bare(), Regressor()
    module.configure_optimizers, before = lambda: None, copy.deepcopy(module)
    heard = listen(runtime, "forward.completed")
    with pytest.warns(UserWarning, match="None"):
        runtime.fit(module)
    assert len(heard) == 4
    assert_same_bits(module, before)


@pytest.mark.parametrize(
    ("config", "window", "after_steps"),
    [
        ({}, 1, [4, 8, 12]),
        ({"frequency": 2}, 1, [8]),
        ({"interval": "step", "frequency": 2}, 1, [2, 4, 6, 8, 10, 12]),
        ({"interval": "step"}, 3, [1, 2, 3, 4, 5, 6]),
    ],
)
def test_when_a_scheduler_steps(config, window, after_steps):
    runtime = bare(max_epochs=3, accumulate_grad_batches=window)
    seen = listen(runtime, "scheduler_step.completed", lambda event: runtime.global_step)
    runtime.fit(Scheduled(**config))
    assert seen == after_steps
    assert rates(runtime) == [0.125 / 2 ** len(after_steps)]


def test_each_optimizer_has_its_turn_with_gradients_for_its_own_parameters():
    runtime, module = bare(), Several()
    module.layer[1].bias.requires_grad = False

    def wanted():
        return [layer.weight.requires_grad for layer in module.layer], module.layer[1].bias.requires_grad

    seen = listen(runtime, "forward.started", lambda event: (event.optimizer_idx, *wanted()))
    runtime.fit(module, loader(2))
    assert seen == [(turn, [index == turn for index in range(3)], False) for turn in range(3)] * 2
    assert wanted() == ([True] * 3, False)


def test_a_failed_turn_leaves_no_parameter_frozen():
    runtime, module = bare(), Several()
    runtime.on("backward.ready", boom)
    with pytest.raises(Boom):
        runtime.fit(module)
    assert all(parameter.requires_grad for parameter in module.parameters())


def test_frequencies_give_each_batch_one_optimizer_and_its_scheduler():
    class Alternating(Several):
        def configure_optimizers(self):
            return [
                {"optimizer": each, "frequency": n, "lr_scheduler": {"scheduler": halving(each), "interval": "step"}}
                for each, n in zip(super().configure_optimizers(), (3, 1), strict=True)
            ]

    runtime = bare()
    seen = listen(runtime, "optimizer_step.completed", lambda event: event.optimizer_idx)
    runtime.fit(Alternating(2), loader(9))
    assert seen == [0, 0, 0, 1, 0, 0, 0, 1, 0]
    assert rates(runtime) == [0.1 / 2**7, 0.1 / 2**2]


def test_optimizer_step_gets_the_current_optimizer_positionally():
    calls = []

    class Stepping(Regressor):
        def optimizer_step(self, epoch, batch_idx, optimizer, optimizer_idx, closure, /):
            assert isinstance(optimizer, sw.TrackedOptimizer)
            calls.append((epoch, batch_idx, optimizer.optimizer, optimizer_idx))
            optimizer.step(closure=closure)

    runtime, module = bare(max_epochs=2), Stepping()
    replacement = torch.optim.Adam(module.parameters())
    originals = listen(runtime, "train.ready", lambda event: runtime.optimizers[0])
    runtime.on("train_epoch.completed", lambda event: runtime.optimizers.__setitem__(0, replacement))
    runtime.fit(module, loader(2))
    assert calls == [(0, 0, *originals, 0), (0, 1, *originals, 0), (1, 0, replacement, 0), (1, 1, replacement, 0)]


def test_optimizer_step_may_take_four_parameters_and_pass_them_on():
    class Modern(Regressor):
        def optimizer_step(self, epoch, batch_idx, optimizer, optimizer_closure):
            super().optimizer_step(epoch, batch_idx, optimizer, optimizer_closure)

    module, expected = Modern(), Regressor()
    expected.load_state_dict(module.state_dict())
    bare().fit(module)
    bare().fit(expected)
    assert_same_bits(module, expected)


def test_the_closure_runs_inside_the_optimizers_step():
    calls = []

    class Traced(torch.optim.SGD):
        def step(self, closure):
            calls.append("step")
            super().step(closure)
            calls.append("updated")

        def zero_grad(self):
            calls.append("zero_grad")

    module = Regressor()
    module.configure_optimizers = lambda: Traced(module.parameters(), lr=0.1)
    module.training_step = lambda batch: calls.append("training_step") or module.loss(batch)
    module.backward = lambda loss, optimizer, optimizer_idx: calls.append("backward")
    bare().fit(module, loader(1))
    assert calls == ["step", "training_step", "zero_grad", "backward", "updated"]


def test_accumulation_follows_its_schedule():
    runtime = bare(max_epochs=4, accumulate_grad_batches={1: 2, 3: 3})
    cleared = listen(runtime, "zero_grad.completed", lambda event: event.batch_idx)
    stepped = listen(runtime, "optimizer_step.completed", lambda event: event.batch_idx)
    returned = listen(runtime, "forward.processed", lambda event: event.outputs.detach())
    divided = listen(runtime, "backward.ready", lambda event: event.loss.detach())
    runtime.fit(Regressor())
    assert cleared == [0, 1, 2, 3, 0, 2, 0, 2, 0, 3]
    assert stepped == [0, 1, 2, 3, 1, 3, 1, 3, 2, 3]
    assert_same_bits(divided, [loss / (1, 2, 2, 3)[index // 4] for index, loss in enumerate(returned)])


@pytest.mark.parametrize("window", [1, 2])
def test_a_step_that_returns_none_skips_its_batch(window):
    class Picky(Regressor):
        def training_step(self, batch, batch_idx):
            return {"loss": self.loss(batch), "index": batch_idx} if batch_idx in (0, 3) else None

    runtime, module = bare(accumulate_grad_batches=window), Picky()
    expected = copy.deepcopy(module)
    outputs = listen(runtime, "train_batch.completed", lambda event: event.outputs and event.outputs["index"])
    runtime.fit(module)
    optimizer = expected.configure_optimizers()
    for batch in list(loader())[::3]:
        optimizer.zero_grad()
        (expected.loss(batch) / window).backward()
        optimizer.step()
    assert outputs == [0, None, None, 3]
    assert_same_bits(module, expected)


@pytest.mark.parametrize("output", [1.5, "loss", [torch.ones(())], {"score": torch.ones(())}, {"loss": 1.5}], ids=str)
def test_any_other_output_is_an_error(output):
    module = Regressor()
    module.training_step = lambda batch: output
    with pytest.raises(sw.MisconfigurationException, match="training_step returned"):
        bare().fit(module)


def test_a_closure_result_keeps_the_loss_and_a_detached_copy():
    loss = torch.tensor(6.0, requires_grad=True)
    result = ClosureResult(loss)
    assert result.closure_loss is loss
    assert result.loss == 6 and not result.loss.requires_grad and result.loss.data_ptr() != loss.data_ptr()
    assert list(result.asdict()) == ["loss"] and result.asdict()["loss"] is result.loss
    divided = ClosureResult.from_training_step_output({"loss": loss, "seen": 5}, 3)
    assert divided.closure_loss == 2 and divided.closure_loss.requires_grad
    assert divided.asdict() == {"loss": 2, "seen": 5}


def test_clipping_comes_after_unscaling_and_the_users_handlers():
    runtime, module = bare(gradient_clip_val=0.5, gradient_clip_algorithm="value"), Regressor()

    def largest(event):
        return module.layer.bias.grad.max().item()

    unclipped = listen(runtime, "closure.processed", largest)
    clipped = listen(runtime, "closure.completed", largest)
    runtime.on("closure.processed", lambda event: module.layer.bias.grad.fill_(9), order=sw.Order.PLACE)
    runtime.fit(module, loader(1))
    assert (unclipped, clipped) == ([9], [0.5])


@pytest.mark.parametrize("kind", [Regressor, Manual])
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_terminate_on_nan_stops_before_backward(kind, value):
    runtime, module = bare(terminate_on_nan=True), kind()
    module.loss = lambda batch: module(batch[0]).square().mean() * value
    with pytest.raises(ValueError, match="loss"):
        runtime.fit(module)
    assert module.layer.weight.grad is None


def test_terminate_on_nan_names_the_parameter():
    runtime, module = bare(terminate_on_nan=True), Regressor()
    runtime.on("backward.processed", lambda event: module.layer.bias.grad.fill_(math.nan))
    with pytest.raises(ValueError, match=r"layer\.bias"):
        runtime.fit(module)


def test_manual_optimization_clips_and_schedules_only_by_itself():
    class ByItself(Scheduled):
        automatic_optimization = False

        def training_step(self, batch, batch_idx):
            self.manual_backward(self.loss(batch) * 1000)
            self.clip_gradients(self.optimizers(), gradient_clip_val=0.5, gradient_clip_algorithm="value")
            if batch_idx == 1:
                self.optimizers().step()
                self.lr_schedulers().step()

    runtime, module = bare(), ByItself(interval="step")
    runtime.fit(module)
    assert (runtime.global_step, rates(runtime)) == (1, [0.0625])
    assert module.layer.weight.grad.abs().max() == 0.5


def test_an_optimizers_own_zero_grad_is_called():
    class Keeping(torch.optim.SGD):
        def zero_grad(self):
            super().zero_grad(set_to_none=False)

    module, cleared = Regressor(), []
    module.configure_optimizers = lambda: Keeping(module.parameters(), lr=0.1)
    runtime = sw.Runtime(max_steps=2)
    runtime.on(
        "zero_grad.completed",
        lambda _: cleared.append(module.layer.bias.grad is None or module.layer.bias.grad.tolist()),
    )
    runtime.fit(module)
    assert cleared == [True, [0.0, 0.0]]
