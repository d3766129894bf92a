import copy
import itertools
import sys

import pytest
import torch
from torch import nn

import stepwell as sw
from stepwell.strategies import LossScaling, MixedPrecision, TruePrecision
from tests.marks import quick_one_in
from tests.models import Boom, Regressor, boom, loader
from tests.strategies.placement import QUIET

#: Low enough to train, and high enough that it keeps overflowing as it grows.
SCALING = {"init_scale": 2.0**15, "growth_interval": 2}
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


class Net(sw.Module):
    def __init__(self, optimizers=1):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))
        self.count = optimizers

    def loss(self, batch):
        return nn.functional.mse_loss(self.layers(batch[0]), batch[1] * 3)

    def training_step(self, batch, batch_idx, optimizer_idx=0):
        return self.loss(batch)

    def configure_optimizers(self):
        parts = [self.layers] if self.count == 1 else [self.layers[2], self.layers[0]]
        return [torch.optim.Adam(part.parameters(), lr=0.05) for part in parts]


class ManualNet(Net):
    automatic_optimization = False

    def __init__(self, clip):
        super().__init__(optimizers=2)
        self.clip = clip

    def training_step(self, batch, batch_idx):
        for optimizer in self.optimizers():
            loss = self.loss(batch)
            optimizer.zero_grad()
            self.manual_backward(loss)
            if self.clip:
                self.clip_gradients(optimizer, *self.clip)
            optimizer.step()


def trainer_for(precision, device="cpu", scaling=SCALING, **flags):
    plugins = [LossScaling(**scaling)] if precision == 16 else []
    flags = {"max_epochs": 3, **QUIET, **flags}
    return sw.Trainer(accelerator=device, devices=1, precision=precision, plugins=plugins, **flags)


def by_hand(net, precision, device, window=1, clip=None):
    """Trains `net`, and returns the scale after each batch."""
    dtype = torch.float16 if precision == 16 else torch.bfloat16
    scaler = torch.amp.GradScaler(device, enabled=precision == 16, **SCALING)
    optimizers, scales = net.to(device).configure_optimizers(), []
    for _, (index, batch) in itertools.product(range(3), enumerate(loader(6))):
        updating = (index + 1) % window == 0
        for optimizer in optimizers:
            own = optimizer.param_groups[0]["params"]
            with torch.autocast(device, dtype):
                loss = net.loss([each.to(device) for each in batch])
            if index % window == 0:
                optimizer.zero_grad()
            scaler.scale(loss / window).backward(inputs=own)
            if updating:
                scaler.unscale_(optimizer)
                if clip:
                    getattr(nn.utils, f"clip_grad_{clip[1]}_")(own, clip[0])
                scaler.step(optimizer)
        if updating:
            scaler.update()
        scales.append(scaler.get_scale())
    net.cpu()
    return scales


def same_bits(first, second):
    return all(torch.equal(one, other) for one, other in zip(first.parameters(), second.parameters(), strict=True))


def assert_as_by_hand(net, precision, device, window, clip, **flags):
    twin, scales = copy.deepcopy(net), []
    trainer = trainer_for(precision, device, **flags)
    if precision == 16:
        trainer.on("train_batch.completed", lambda event: scales.append(trainer.plugins[-1].scale))
    trainer.fit(net, loader(6))
    expected = by_hand(twin, precision, device, window, clip)
    assert same_bits(net, twin)
    if precision == 16:
        assert scales == expected
        moves = {after / before for before, after in itertools.pairwise([SCALING["init_scale"], *scales])}
        assert moves >= {0.5, 2.0}, "the run must both overflow and grow"


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("precision", [16, "bf16"])
@pytest.mark.parametrize(
    ("optimizers", "window", "clip"),
    [(1, 1, None), (1, 2, None), (1, 1, (0.5, "norm")), (1, 1, (0.1, "value")), (2, 1, None), (2, 2, (0.5, "norm"))],
)
def test_mixed_precision_gives_the_bits_of_a_hand_written_loop(device, precision, optimizers, window, clip):
    flags = dict(zip(("gradient_clip_val", "gradient_clip_algorithm"), clip or (), strict=False))
    assert_as_by_hand(Net(optimizers), precision, device, window, clip, accumulate_grad_batches=window, **flags)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("precision", [16, "bf16"])
@pytest.mark.parametrize("clip", [None, (0.5, "norm"), (0.1, "value")])
def test_manual_optimization_gives_the_bits_of_a_hand_written_loop(device, precision, clip):
    assert_as_by_hand(ManualNet(clip), precision, device, 1, clip)


def test_only_the_forward_passes_of_a_manual_step_are_cast():
    class WithClosure(ManualNet):
        def training_step(self, batch, batch_idx):
            def closure():
                seen["closure"] = torch.is_autocast_enabled("cpu")
                self.manual_backward(self.loss(batch))

            optimizer = self.optimizers()[0]
            optimizer.register_step_post_hook(lambda *_: seen.update(update=torch.is_autocast_enabled("cpu")))
            optimizer.step(closure)

        def backward(self, loss):
            seen["backward"] = torch.is_autocast_enabled("cpu")
            loss.backward()

    seen = {}
    trainer_for("bf16", max_steps=1).fit(WithClosure(None), loader(1))
    assert seen == {"closure": True, "backward": False, "update": False}


class Constant(sw.Module):
    """Each backward pass adds exactly 1 to the gradient of each of two weights."""

    automatic_optimization = False

    def __init__(self, step):
        super().__init__()
        self.weights, self.step = nn.ParameterList([torch.zeros(()), torch.zeros(())]), step

    def training_step(self, batch, batch_idx):
        self.manual_backward(sum(self.weights))
        self.step(self, *self.optimizers(), batch_idx)

    def configure_optimizers(self):
        return [torch.optim.SGD([weight], lr=1) for weight in self.weights]


def test_gradients_that_are_still_accumulating_follow_a_change_of_scale():
    def step(module, often, seldom, batch_idx):
        for optimizer in [often, seldom][: 1 + (batch_idx == 2)]:
            optimizer.step()
            optimizer.zero_grad()

    module = Constant(step)
    trainer_for(16, scaling={"init_scale": 4, "growth_interval": 1}, max_epochs=1).fit(module, loader(3))
    assert [weight.item() for weight in module.weights] == [-3, -3]


def test_a_manual_step_may_add_to_gradients_that_it_has_clipped():
    def step(module, first, second, batch_idx):
        module.clip_gradients(first, 0.25, "value")
        module.manual_backward(sum(module.weights))
        first.step()
        second.step()

    module = Constant(step)
    trainer_for(16, max_epochs=1).fit(module, loader(1))
    assert [weight.item() for weight in module.weights] == [-1.25, -2]


def test_an_overflow_holds_back_the_update_and_the_step_scheduler():
    class Scheduled(Net):
        def configure_optimizers(self):
            (optimizer,) = super().configure_optimizers()
            scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    net = Scheduled()
    before, trainer = copy.deepcopy(net), trainer_for(16, scaling={"init_scale": 2.0**40}, max_epochs=1)
    trainer.fit(net, loader(3))
    assert same_bits(net, before)
    assert (trainer.global_step, trainer.lr_scheduler_configs[0].scheduler.last_epoch) == (0, 0)
    assert trainer.plugins[-1].scale == 2.0**37


def test_hooks_before_the_update_see_unscaled_gradients():
    net, seen = Net(), []
    twin = copy.deepcopy(net)
    net.on_before_optimizer_step = lambda optimizer: seen.append(net.layers[2].bias.grad.clone())
    trainer_for(16, scaling={"init_scale": 128}, max_epochs=1).fit(net, loader(1))
    twin.loss(next(iter(loader(1)))).backward()
    torch.testing.assert_close(seen, [twin.layers[2].bias.grad], rtol=0.01, atol=0.01)


def test_skipped_batches_leave_the_scale_alone():
    net = Net()
    net.training_step = lambda batch, batch_idx: None
    trainer = trainer_for(16)
    trainer.fit(net, loader(3))
    assert trainer.plugins[-1].scale == SCALING["init_scale"]


def test_gradients_that_no_scale_can_save_end_the_run():
    net = Net()
    net.training_step = lambda batch, batch_idx: net.loss(batch) * torch.nan
    with pytest.raises(FloatingPointError, match="at every loss scale"):
        trainer_for(16, max_epochs=-1).fit(net, loader(50))


STEP_SIGNALS = [
    f"{machine}.{state}"
    for machine in ("train_batch", "optimizer_step", "closure", "backward")
    for state in ("ready", "processed", "completed")
]


@pytest.mark.parametrize("order", [sw.Order.PLACE - 1, sw.Order.USER], ids=["before", "after"])
@pytest.mark.parametrize("window", [1, 2])
@pytest.mark.parametrize("signal", quick_one_in(2, STEP_SIGNALS))
def test_a_checkpoint_from_any_signal_resumes_loss_scaling_exactly(signal, window, order):
    def make():
        scaling = {"init_scale": 2.0**15 * window, "growth_interval": 1}
        flags = {"accumulate_grad_batches": window, "gradient_clip_val": 0.5, "resume": "strict"}
        return trainer_for(16, scaling=scaling, max_epochs=1, **flags)

    def save(event):
        if event.batch_idx < 2 * window:
            paths.append(f"{len(paths)}.ckpt")
            unbroken.save_checkpoint(paths[-1])

    net, unbroken, paths, vetoes = Net(2), make(), [], []
    unbroken.on(signal, save, order=order)
    unbroken.on("closure.completed", lambda event: vetoes.append(event.skip_update), when=lambda event: event.updating)
    unbroken.fit(net, loader(4 * window))
    assert set(vetoes[:4]) == {True, False}, "the saves must cover an overflow and an update"
    for path in paths:
        resumed, again = make(), Net(2)
        resumed.fit(again, loader(4 * window), ckpt_path=path)
        assert same_bits(again, net), path
        assert resumed.plugins[-1].state_dict() == unbroken.plugins[-1].state_dict(), path


@pytest.mark.parametrize("manual", [False, True])
def test_the_auto_save_resumes_loss_scaling_exactly(manual):
    net = ManualNet((0.5, "norm")) if manual else Net(2)
    broken, unbroken, failing, resumed = copy.deepcopy(net), *(trainer_for(16, auto_save=True) for _ in range(3))
    unbroken.fit(net, loader(6))
    failing.on("backward.ready", boom, every=9)
    with pytest.raises(Boom):
        failing.fit(broken, loader(6))
    resumed.fit(broken, loader(6), ckpt_path=".pl_auto_save.ckpt")
    assert same_bits(broken, net)
    assert resumed.plugins[-1].state_dict() == unbroken.plugins[-1].state_dict()


class Quasi(Net):
    def configure_optimizers(self):
        return torch.optim.LBFGS(self.parameters(), max_iter=3)


@pytest.mark.parametrize("precision", ["bf16", 64])
def test_lbfgs_gives_the_bits_of_a_hand_written_loop(precision):
    net = Quasi()
    twin = copy.deepcopy(net).to(torch.float64 if precision == 64 else torch.float32)
    trainer_for(precision, max_epochs=1).fit(net, loader(2))
    optimizer = twin.configure_optimizers()
    for batch in loader(2):

        def closure(batch=batch):
            with torch.autocast("cpu", torch.bfloat16, enabled=precision == "bf16"):
                loss = twin.loss([each.to(twin.dtype) for each in batch])
            optimizer.zero_grad()
            loss.backward()
            return loss

        optimizer.step(closure)
    assert same_bits(net, twin)


@pytest.mark.parametrize(("make", "message"), [(Quasi, "LBFGS"), (lambda: Net().half(), "float32 weights")])
def test_what_loss_scaling_cannot_serve_is_refused(make, message):
    with pytest.raises(sw.MisconfigurationException, match=message):
        sw.Trainer(accelerator="cpu", precision="16-mixed", **QUIET).fit(make(), loader())


@pytest.mark.parametrize(
    ("flags", "weights", "outputs"),
    [
        ((None, 32, "32", "32-true"), torch.float32, torch.float32),
        ((64, "64", "64-true"), torch.float64, torch.float64),
        ((16, "16", "16-mixed"), torch.float32, torch.float16),
        (("bf16", "bf16-mixed"), torch.float32, torch.bfloat16),
        (("16-true",), torch.float16, torch.float16),
        (("bf16-true",), torch.bfloat16, torch.bfloat16),
    ],
)
def test_each_spelling_gives_its_types(flags, weights, outputs):
    for flag in flags:
        module, trainer = Regressor(), sw.Trainer(accelerator="cpu", precision=flag, max_epochs=1, **QUIET)
        trainer.fit(module)
        assert {each.dtype for each in trainer.predict(module)} == {outputs}
        assert module.dtype == module.layer.weight.dtype == weights
        scaled = any(isinstance(each, LossScaling) for each in trainer.plugins)
        assert scaled == (16 in flags)


def test_double_precision_converts_only_real_numbers_and_covers_tensors_made_in_the_step():
    module = Regressor()
    module.phase = nn.Parameter(torch.ones(1, dtype=torch.complex64))
    module.predict_step = lambda batch: [batch["x"].dtype, batch["y"].dtype, torch.zeros(1).dtype]
    batches = iter([{"x": torch.zeros(1), "y": torch.arange(1)}])
    assert trainer_for(64).predict(module, batches) == [[torch.float64, torch.int64, torch.float64]]
    assert module.phase.is_complex() and torch.get_default_dtype() is torch.float32


def test_double_weights_are_loaded_unrounded():
    net, again, unbroken = Net(), Net(), trainer_for(64, max_epochs=2)
    unbroken.on("train_epoch.completed", lambda event: unbroken.save_checkpoint("first.ckpt"), once=True)
    unbroken.fit(net, loader())
    trainer_for(64, max_epochs=2).fit(again, loader(), ckpt_path="first.ckpt")
    assert same_bits(again, net)


def test_a_precision_plugin_takes_the_flags_place():
    trainer = sw.Trainer(accelerator="cpu", plugins=TruePrecision(torch.float64), **QUIET)
    assert trainer.predict(Regressor())[0].dtype is torch.float64


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: sw.Trainer(precision=8), "precision=8"),
        (lambda: sw.Trainer(precision="transformer-engine"), "transformer-engine"),
        (lambda: sw.Trainer(precision=64, plugins=MixedPrecision(torch.bfloat16)), "Give one only"),
        (lambda: MixedPrecision(torch.float32), "float32"),
        (lambda: TruePrecision(torch.int8), "int8"),
        (lambda: LossScaling(backoff_factor=2), "backoff_factor=2"),
        (lambda: LossScaling().load_state_dict({"format": 2}), "format 2"),
    ],
)
def test_a_wrong_precision_is_refused(make, message):
    with pytest.raises(sw.MisconfigurationException, match=message):
        make()


@pytest.mark.parametrize("precision", ["bf16", 64])
def test_an_interruption_while_its_context_is_half_entered_leaves_the_host_outside(precision):
    def interrupt(frame, what, function):
        if what == "c_return" and function.__name__ in ("autocast_increment_nesting", "_set_default_dtype"):
            raise TimeoutError

    def modes():
        nesting = torch.autocast_increment_nesting(), torch.autocast_decrement_nesting()
        return torch.get_default_dtype(), torch.is_autocast_enabled("cpu"), nesting

    before, trainer = modes(), sw.Trainer(precision=precision, accelerator="cpu", barebones=True, max_epochs=1)
    trainer.on("train.started", lambda _: sys.setprofile(interrupt))
    with pytest.raises(TimeoutError):
        trainer.fit(Regressor())
    assert modes() == before
