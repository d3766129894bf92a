"""What is on DDP's ignore list stays each rank's own: in training, in evaluation and in checkpoints."""

import pytest
import torch
from torch import nn

from stepwell.distributed import DDP
from tests.distributed.ranks import ddp_flags, rank, results_of
from tests.models import Regressor, loader, quiet_trainer


class Experts(Regressor):
    _ddp_params_and_buffers_to_ignore = ("gain", "expert.weight", "seen")

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.tensor(1.0 + rank()))
        self.expert = nn.Linear(4, 1 + rank(), bias=False)
        self.register_buffer("seen", torch.tensor(100.0 * rank()))
        self.register_buffer("common", torch.tensor(100.0 * rank()))

    def training_step(self, batch, batch_idx):
        self.seen += 1
        return self.loss(batch) + self.gain.square() + self.expert(batch[0]).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)


def fitted(steps, ckpt_path=None, **flags):
    torch.manual_seed(rank())
    module = Experts()
    trainer = quiet_trainer(**ddp_flags(max_steps=steps, max_epochs=9, enable_checkpointing=False, **flags))
    trainer.fit(module, loader(8), loader(2), ckpt_path=ckpt_path)
    return trainer, module


def keep_tensors():
    found = {"unbroken": fitted(6)[1].state_dict()}
    trainer, module = fitted(3)
    trainer.save_checkpoint("all.ckpt")
    trainer.save_checkpoint("weights.ckpt", weights_only=True)
    found["saved"], found["resumed"] = module.state_dict(), fitted(6, "all.ckpt")[1].state_dict()
    trainer.test(module := Experts(), ckpt_path="weights.ckpt", verbose=False)
    found["tested"] = module.state_dict()
    for name, options in {"buffers": {"broadcast_buffers": False}, "nothing": {"init_sync": False}}.items():
        quiet_trainer(**ddp_flags(strategy=DDP(**options))).test(module := Experts(), verbose=False)
        found[name] = module.common.item()
    if rank() == 0:
        with pytest.warns(UserWarning, match="own gradient of gain"):
            fitted(1, gradient_clip_val=1.0)
    else:
        fitted(1, gradient_clip_val=1.0)
    return found


def test_tensors_on_the_ignore_list_are_neither_broadcast_nor_averaged_and_resume_exactly():
    ranks = results_of(keep_tensors, 2)
    for number, found in enumerate(ranks):
        gain = torch.tensor(1.0 + number, requires_grad=True)
        optimizer = torch.optim.SGD([gain], lr=0.1, momentum=0.9)
        for _ in range(6):
            gain.grad = 2 * gain.detach()
            optimizer.step()
        state = found["unbroken"]
        assert torch.equal(state["gain"], gain)
        assert (state["seen"], state["common"]) == (100 * number + 6, 0)
        assert torch.equal(state["layer.weight"], ranks[0]["unbroken"]["layer.weight"])
        torch.testing.assert_close(found["resumed"], state, rtol=0, atol=0)
        torch.testing.assert_close(found["tested"], found["saved"], rtol=0, atol=0)
        assert found["buffers"] == found["nothing"] == 100 * number
