"""A step that returns "loss_weight" gives the update of one large batch, however the tokens are spread."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import stepwell as sw
from stepwell.callbacks import Throughput
from stepwell.healing import SplitOnOutOfMemory
from tests.distributed.ranks import ddp_flags, rank, results_of, run_ranks
from tests.models import quiet_trainer

LENGTHS = (1, 9, 3, 2, 8, 1, 0, 0, 5, 7, 1, 4)


def sequences():
    """Each is padded to 9 tokens, and says which are real."""
    generator = torch.Generator().manual_seed(1)
    return [(torch.randn(9, 3, generator=generator, dtype=torch.float64), torch.arange(9) < n) for n in LENGTHS]


def batches(size=2):
    return DataLoader(sequences(), batch_size=size)


class Tokens(sw.Module):
    def __init__(self, count=lambda tensor: tensor):
        super().__init__()
        torch.manual_seed(2)
        self.layers = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1)).double()
        self.count = count

    def training_step(self, batch, batch_idx):
        tokens, real = batch
        errors = (self.layers(tokens).squeeze(-1) - tokens.sum(-1)).square()
        return {"loss": (errors * real).sum() / real.sum(), "loss_weight": self.count(real.sum())}

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)


def by_hand(size, clip=None, without=()):
    """Plain PyTorch on batches of `size` sequences."""
    module = Tokens()
    optimizer = module.configure_optimizers()
    for start in range(0, len(LENGTHS), size):
        chosen = [each for at, each in enumerate(sequences()) if start <= at < start + size and at not in without]
        optimizer.zero_grad()
        module.training_step(torch.utils.data.default_collate(chosen), 0)["loss"].backward()
        if clip:
            nn.utils.clip_grad_norm_(module.parameters(), clip)
        optimizer.step()
    return module.state_dict()


def assert_close(found, expected):
    torch.testing.assert_close(dict(found), dict(expected), rtol=1e-11, atol=1e-13)


@pytest.mark.parametrize("count", [lambda tensor: tensor, int, float], ids=["tensor", "int", "float"])
@pytest.mark.parametrize("window", [2, 4, 6])
def test_a_window_gives_the_update_of_one_large_batch(window, count):
    # One batch has no tokens, and a window of 4 is cut short by the epoch's end.
    module = Tokens(count)
    sw.Runtime(max_epochs=1, accumulate_grad_batches=window, gradient_clip_val=0.9).fit(module, batches())
    assert_close(module.state_dict(), by_hand(2 * window, clip=0.9))


def test_without_accumulation_the_weight_changes_no_bit():
    module = Tokens()
    sw.Runtime(max_epochs=1).fit(module, batches(4))
    assert all(torch.equal(each, by_hand(4)[name]) for name, each in module.state_dict().items())


@pytest.mark.parametrize("skipped", [0, 1, 2])
def test_a_skipped_batch_has_no_share(skipped):
    module, trainer = Tokens(), sw.Runtime(max_epochs=1, accumulate_grad_batches=3)
    trainer.skip_batch(0, skipped)
    trainer.fit(module, batches())
    assert_close(module.state_dict(), by_hand(6, without=(2 * skipped, 2 * skipped + 1)))


def test_the_parts_of_a_split_batch_count_by_their_own_weights():
    class Small(Tokens):
        def training_step(self, batch, batch_idx):
            if len(batch[0]) > 1:
                raise torch.OutOfMemoryError("out of memory")
            return super().training_step(batch, batch_idx)

    module, outputs, counter = Small(), [], Throughput()
    trainer = quiet_trainer(max_epochs=1, accumulate_grad_batches=2, plugins=SplitOnOutOfMemory(), callbacks=counter)
    trainer.on("train_batch.completed", lambda event: outputs.append(event.outputs))
    with pytest.warns(UserWarning, match="Memory ran out"):
        trainer.fit(module, batches())
    assert_close(module.state_dict(), by_hand(4))
    whole = Tokens().training_step(next(iter(batches())), 0)
    assert_close(outputs[0], {"loss": whole["loss"].detach() / 2, "loss_weight": whole["loss_weight"]})
    assert (counter.samples, counter.tokens) == (len(LENGTHS), sum(LENGTHS))


def test_many_tokens_do_not_overflow_float16():
    module = Tokens(lambda count: count * 100_000).float()
    data = DataLoader([(tokens.float() / 20, real) for tokens, real in sequences()], batch_size=2)
    scaling = sw.strategies.LossScaling(1024)
    trainer = quiet_trainer(max_epochs=1, accumulate_grad_batches=3, precision=16, plugins=scaling, accelerator="cpu")
    trainer.fit(module, data)
    assert (trainer.global_step, scaling.scale) == (2, 1024)


@pytest.mark.parametrize(
    "signal",
    ["forward.completed", "backward.ready", "backward.processed", "closure.processed", "train_batch.processed"],
)
@pytest.mark.parametrize("batch_idx", [1, 2])
def test_a_failure_inside_a_window_resumes_to_the_same_bits(signal, batch_idx):
    def fit(root, failing):
        module, counter = Tokens(), Throughput()
        trainer = quiet_trainer(accumulate_grad_batches=3, default_root_dir=root, resume="strict", callbacks=counter)
        trainer.on(signal, lambda event: failing and event.batch_idx == batch_idx and 1 / 0, name="failing")
        trainer.fit(module, batches(), ckpt_path="auto")
        assert counter.tokens == 2 * sum(LENGTHS)
        return module.state_dict()

    with pytest.raises(ZeroDivisionError):
        fit("broken", True)
    resumed, unbroken = fit("broken", False), fit("unbroken", False)
    assert all(torch.equal(resumed[name], unbroken[name]) for name in unbroken)


@pytest.mark.parametrize("weight", [-1, float("nan"), float("inf"), "many", torch.ones(2), torch.tensor(-2.0)])
def test_a_weight_that_is_no_count_is_refused(weight):
    with pytest.raises(sw.MisconfigurationException, match=r"loss_weight=.*one finite number from 0"):
        sw.Runtime(max_epochs=1).fit(Tokens(lambda _: weight), batches())


@pytest.mark.parametrize("plain", [0, 1])
def test_a_window_in_which_only_some_steps_have_a_weight_is_refused(plain):
    class Mixed(Tokens):
        def training_step(self, batch, batch_idx):
            output = super().training_step(batch, batch_idx)
            return output["loss"] if batch_idx == plain else output

    with pytest.raises(sw.MisconfigurationException, match="returned loss_weight and others didn't"):
        sw.Runtime(max_epochs=1, accumulate_grad_batches=2).fit(Mixed(), batches())


@pytest.mark.parametrize("unit", [1, 1 / 16])
def test_a_wrapped_model_is_validated_by_the_token(unit):
    model = Tokens(lambda count: count * unit)
    module = sw.wrap(model.layers, lambda _, batch: model.training_step(batch, 0), model.configure_optimizers())
    trainer = quiet_trainer(precision=64)
    (found,) = trainer.validate(module, batches(), verbose=False)
    assert list(trainer.progress_bar_metrics) == ["val_loss"]
    assert found["val_loss"] == pytest.approx(model.training_step(next(iter(batches(12))), 0)["loss"].item())


class Absent(Tokens):
    """Rank 1 has no loss for the batch that ends the first window."""

    def training_step(self, batch, batch_idx):
        output = super().training_step(batch, batch_idx)
        return None if rank() == 1 and batch_idx == self.trainer.accumulate_grad_batches - 1 else output


def on_ranks(kind, strategy, window):
    module, counter = kind(), Throughput()
    flags = ddp_flags(strategy=strategy, accumulate_grad_batches=window, enable_checkpointing=False, max_epochs=1)
    trainer = quiet_trainer(**flags, callbacks=counter)
    trainer.fit(module, batches(1))
    weights = {name: getattr(each, "full_tensor", each.detach)() for name, each in module.state_dict().items()}
    return weights, counter.tokens


@pytest.mark.parametrize(
    ("kind", "strategy", "ranks", "window", "without"),
    [
        (Tokens, "ddp", 3, 2, ()),
        (Absent, "ddp", 2, 3, (5,)),
        pytest.param(Absent, "ddp", 3, 1, (1,), marks=pytest.mark.slow),
        (Tokens, "fsdp", 2, 3, ()),
    ],
)
def test_ranks_give_the_update_of_one_large_batch(kind, strategy, ranks, window, without):
    for weights, tokens in results_of(on_ranks, ranks, kind, strategy, window):
        assert_close(weights, by_hand(ranks * window, without=without))
        assert tokens == sum(length for at, length in enumerate(LENGTHS) if at not in without)


class OnlyRankZero(Tokens):
    def training_step(self, batch, batch_idx):
        output = super().training_step(batch, batch_idx)
        return output["loss"] if rank() else output


def test_ranks_that_disagree_about_weights_are_told_so():
    assert all("on every rank" in each.message for each in run_ranks(on_ranks, 2, OnlyRankZero, "ddp", 1))
