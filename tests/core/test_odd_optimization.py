"""Optimizers and gradients of the less usual kinds, each against a hand-written loop."""

import copy

import pytest
import torch
from torch import nn

import stepwell as sw

QUIET = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False, "enable_model_summary": False}
#: Rows are looked up twice, so that a sparse gradient holds them twice.
BATCHES = [torch.tensor([1, 1, 2]), torch.tensor([0, 3, 3]), torch.tensor([2, 1, 2]), torch.tensor([3, 0, 1])]


def trainer(**flags):
    return sw.Trainer(**{"max_epochs": 1, "enable_checkpointing": False, **QUIET, **flags})


class Table(sw.Module):
    def __init__(self, sparse=False, dtype=torch.float32):
        super().__init__()
        torch.manual_seed(0)
        self.table = nn.Embedding(4, 3, sparse=sparse)
        self.phase = nn.Parameter(torch.randn(3, dtype=dtype))

    def training_step(self, batch, batch_idx):
        return (self.table(batch) * self.phase.conj() - 1).abs().square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def by_hand(model, change=lambda gradients: gradients):
    for batch in BATCHES:
        gradients = change(torch.autograd.grad(model.training_step(batch, 0), list(model.parameters())))
        for parameter, gradient in zip(model.parameters(), gradients, strict=True):
            parameter.data -= 0.1 * gradient
    return model.state_dict()


def by_norm(gradients):
    norm = sum(each.abs().square().sum() for each in gradients).sqrt()
    assert norm > 0.25
    return [each * 0.25 / norm for each in gradients]


def by_value(gradients):
    def clamp(each):
        return torch.complex(clamp(each.real), clamp(each.imag)) if each.is_complex() else each.clamp(-0.25, 0.25)

    return [clamp(each) for each in gradients]


@pytest.mark.parametrize("precision", [32, 16])
@pytest.mark.parametrize(("algorithm", "clip"), [("norm", by_norm), ("value", by_value)])
@pytest.mark.parametrize(("sparse", "dtype"), [(True, torch.float32), (False, torch.complex64)])
def test_sparse_and_complex_gradients_are_unscaled_and_clipped(sparse, dtype, algorithm, clip, precision):
    model = Table(sparse, dtype)
    flags = {"gradient_clip_val": 0.25, "gradient_clip_algorithm": algorithm, "terminate_on_nan": True}
    trainer(precision=precision, **flags).fit(model, BATCHES)
    torch.testing.assert_close(model.state_dict(), by_hand(Table(False, dtype), clip))


def test_an_overflow_in_an_imaginary_part_skips_the_update():
    model = Table(dtype=torch.complex64)
    before = copy.deepcopy(model.state_dict())
    model.phase.register_hook(lambda gradient: torch.complex(gradient.real, gradient.imag + torch.inf))
    trainer(precision=16).fit(model, BATCHES)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_a_sparse_parameter_is_checked_for_nan():
    model = Table()
    model.links = nn.Parameter(torch.tensor([0, torch.nan]).to_sparse())
    with pytest.raises(ValueError, match="The parameter links holds nan"):
        trainer(terminate_on_nan=True).fit(model, BATCHES)


@pytest.mark.parametrize("precision", [32, 16])
def test_sparse_and_complex_gradients_of_an_open_window_come_back(tmp_path, precision):
    flags = {"accumulate_grad_batches": 4, "precision": precision}
    whole, first = Table(True, torch.complex64), trainer(**flags)

    @first.on("train_batch.completed", durable=True)
    def save(event):
        if event.batch_idx == 1:
            first.save_checkpoint(tmp_path / "a.ckpt")

    first.fit(whole, BATCHES)
    resumed = Table(True, torch.complex64)
    trainer(resume="strict", **flags).fit(resumed, BATCHES, ckpt_path=tmp_path / "a.ckpt")
    assert not torch.equal(whole.table.weight, Table().table.weight)
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)


class Plain(torch.optim.Optimizer):
    @torch.no_grad()
    def step(self, closure):
        closure()
        for parameter in self.param_groups[0]["params"]:
            parameter -= 0.1 * parameter.grad


class Automatic(Table):
    def configure_optimizers(self):
        return Plain(self.parameters(), {})


class Manual(Automatic):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.optimizers().step(lambda: self.manual_backward(Table.training_step(self, batch, batch_idx)))


@pytest.mark.parametrize("kind", [Automatic, Manual])
def test_the_closure_has_gradients_in_a_step_under_no_grad(kind):
    model = kind()
    trainer().fit(model, BATCHES)
    torch.testing.assert_close(model.state_dict(), by_hand(Table()), rtol=0, atol=0)
