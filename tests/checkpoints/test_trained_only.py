import os

import pytest
import torch
from torch import nn

import stepwell as sw
from stepwell.checkpoints import CheckpointError, SaveTrainedOnly
from stepwell.checkpoints.frozen import digest
from tests.distributed.ranks import ddp_flags, results_of
from tests.models import Boom, Regressor, fail_at, loader, quiet_trainer


class Adapted(Regressor):
    """A large frozen base, of which one layer is used twice, and a small trained head."""

    def __init__(self, base_seed=0):
        super().__init__()
        torch.manual_seed(base_seed)
        wide = nn.Linear(300, 300)
        self.base = nn.Sequential(nn.Linear(4, 300), wide, nn.Dropout(), wide, nn.Linear(300, 4)).requires_grad_(False)
        self.layer = nn.Linear(4, 2)

    def forward(self, inputs):
        return self.layer(self.base(inputs))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)


def trainer_in(root, **flags):
    return quiet_trainer(default_root_dir=root, plugins=SaveTrainedOnly(), resume="strict", **flags)


def whole(module):
    return {name: getattr(each, "full_tensor", each.clone)() for name, each in module.state_dict().items()}


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def broken_and_unbroken(kind, **flags):
    unbroken, resumed = kind(), None
    trainer_in("unbroken", **flags).fit(unbroken)
    with pytest.raises(Boom):
        fail_at(trainer_in("broken", **flags), 3).fit(kind())
    resumed, trainer = kind(), trainer_in("broken", **flags)
    trainer.fit(resumed, ckpt_path="auto")
    assert_same(whole(resumed), whole(unbroken))
    return sw.load_checkpoint(trainer.ckpt_path), resumed, trainer


@pytest.mark.parametrize("precision", [32, "bf16-true"])
def test_files_hold_only_the_head_and_load_whole(precision):
    saved, module, trainer = broken_and_unbroken(Adapted, precision=precision)
    assert list(saved["state_dict"]) == ["layer.weight", "layer.bias"]
    path = trainer.checkpoint_callback.best_model_path
    assert os.path.getsize(path) < 300 * 300
    assert_same(whole(Adapted.load_from_checkpoint(path).to(module.dtype)), whole(module))
    evaluated = Adapted()
    quiet_trainer(precision=precision).test(evaluated, ckpt_path=path, verbose=False)  # This needs no plugin.
    assert_same(whole(evaluated), whole(module))


def test_another_base_is_refused_and_left_as_it_was():
    trainer = trainer_in(".")
    trainer.fit(Adapted())
    other = Adapted()
    other.base[1].weight.data[150, 7] += 1e-6
    before = whole(other)
    with pytest.raises(CheckpointError, match=r"base\.1\.weight isn't the frozen one"):
        trainer_in(".", max_epochs=3).fit(other, ckpt_path="auto")
    assert_same(whole(other), before)
    with pytest.raises(CheckpointError, match="isn't the frozen one"):
        Adapted.load_from_checkpoint(trainer.checkpoint_callback.best_model_path, base_seed=1)


class Changing(Adapted):
    """One frozen weight follows the head, one is trained for a while, and the head's bias is frozen later."""

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.base[4].bias.data.lerp_(self.layer.weight[0].detach(), 0.1)
        self.base[0].bias.requires_grad_(self.global_step == 1)
        self.layer.bias.requires_grad_(self.global_step < 2)


def test_frozen_weights_that_have_changed_are_saved():
    saved, *_ = broken_and_unbroken(Changing)
    assert sorted(saved["state_dict"]) == ["base.0.bias", "base.4.bias", "layer.bias", "layer.weight"]


def test_a_rewind_undoes_the_training_of_a_layer_that_was_unfrozen_since():
    module, trainer, points, found = Changing(), trainer_in("."), [], []
    before = whole(module)
    trainer.on("train.started", lambda _: points.append(trainer.capture()), once=True)
    trainer.on("train_batch.completed", lambda _: trainer.rewind(points[0]), every=3, once=True)
    trainer.on("rewound", lambda _: found.append(whole(module)))
    trainer.fit(module)
    assert_same(found, [before])


def test_the_digest_tells_weights_of_the_same_values_apart():
    weight = torch.randn(128, 128)
    others = [weight, weight.T, -weight, weight.flip(0), weight.flip(1), weight.view(64, 256), weight[1:], weight[0, 0]]
    assert len({digest(each, torch.float32) for each in others}) == len(others)
    halves = weight.flatten().bfloat16()
    assert digest(halves[1:], torch.bfloat16) == digest(weight.flatten()[1:].clone(), torch.bfloat16)


def on_ranks(strategy):
    def fit(root, epochs):
        module, trainer = Adapted(), trainer_in(root, **ddp_flags(strategy=strategy), max_epochs=epochs)
        trainer.fit(module, loader(), ckpt_path="auto")
        return whole(module), trainer.checkpoint_callback.best_model_path

    unbroken, _, (resumed, path) = fit("unbroken", 2)[0], fit("broken", 1), fit("broken", 2)
    assert_same(resumed, unbroken)
    return sorted(sw.load_checkpoint(path)["state_dict"])


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_ranks_resume_from_it(strategy):
    assert results_of(on_ranks, 2, strategy) == [["layer.bias", "layer.weight"]] * 2
