"""A large buffer is copied only once it's written to, and resumes exactly however that is done."""

import io
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import stepwell as sw
from stepwell.callbacks import ModelCheckpoint
from stepwell.recovery.lazy_copies import LARGE_BYTES
from tests.models import Boom, Regressor, fail_at, quiet_trainer
from tests.torch_versions import needs_shared_buffers

SIZE = LARGE_BYTES // 4


class Banked(Regressor):
    def __init__(self, write=None, steps=(), made=lambda bank: bank, prepare=lambda bank: None):
        torch.manual_seed(0)
        super().__init__()
        self.register_buffer("bank", made(torch.ones(SIZE)))
        self.write, self.steps, self.alias = write, steps, prepare(self.bank)

    def training_step(self, batch, batch_idx):
        if self.global_step in self.steps:
            self.write(self)
        return super().training_step(batch, batch_idx) * self.bank[0]


class Growing(Banked):
    def grow(self):
        self.bank.resize_(len(self.bank) + 1)[-1] = 3


class LargeCopies(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if any(name in str(operator) for name in ("aten.clone", "copy")):
            sources = args[0] if isinstance(args[0], list) else [args[0]]
            self.count += sum(each.numel() >= SIZE for each in sources)
        return operator(*args, **kwargs or {})


def address(tensor):
    return torch._C._data_address(tensor)


def loaded(bank):
    torch.save(bank, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def normalize(module):
    torch.nn.functional.batch_norm(torch.arange(8.0).view(4, 2), module.bank[:2], module.bank[2:4], training=True)


@pytest.mark.slow
@needs_shared_buffers
def test_a_buffer_that_is_only_read_is_never_copied():
    module = Banked()
    before = address(module.bank)
    trainer = quiet_trainer(max_epochs=2, accumulate_grad_batches=2, enable_checkpointing=False)
    trainer.on("train_batch.completed", lambda _: trainer.save_checkpoint("saved.ckpt"), once=True)
    with LargeCopies() as copies:
        trainer.fit(module)
    assert (copies.count, address(module.bank)) == (0, before)
    assert torch.equal(sw.load_checkpoint("saved.ckpt")["state_dict"]["bank"], torch.ones(SIZE))
    assert module.bank.resize_(SIZE + 1).fill_(2).sum() == 2 * (SIZE + 1)


@needs_shared_buffers
def test_a_background_save_and_a_resume_leave_the_buffer_shared():
    quiet_trainer(max_epochs=1, callbacks=ModelCheckpoint(".", "first")).fit(Banked())
    module, shared = Banked(), []
    trainer = quiet_trainer(max_epochs=3)
    trainer.on("train_batch.completed", lambda _: shared.append(torch._C._is_cow_tensor(module.bank)))
    trainer.fit(module, ckpt_path="first.ckpt")
    assert shared == [True] * 8


def test_a_buffer_that_keeps_changing_moves_only_once():
    module, addresses = Banked(lambda self: self.bank.add_(1e-3), range(8)), set()
    trainer = quiet_trainer(max_epochs=2, enable_checkpointing=False)
    trainer.on("train_batch.completed", lambda _: addresses.add(address(module.bank)))
    trainer.fit(module)
    assert len(addresses) == 1


WRITES = {
    "data": {"write": lambda self: self.bank.data.mul_(0.5)},
    "batch_norm": {"write": normalize},
    "numpy": {"write": lambda self: np.multiply(self.bank.numpy(), 0.5, out=self.bank.numpy())},
    "new_data": {"write": lambda self: setattr(self.bank, "data", self.bank / 2)},
    "earlier_numpy": {
        "write": lambda self: np.multiply(self.alias, 0.5, out=self.alias),
        "prepare": torch.Tensor.numpy,
    },
    "earlier_dlpack": {"write": lambda self: self.alias.mul_(0.5), "prepare": torch.from_dlpack},
    "loaded": {"write": lambda self: self.bank.mul_(0.5), "made": loaded},
    "shared_memory": {"write": lambda self: self.bank.mul_(0.5), "made": torch.Tensor.share_memory_},
}


SLOWER = [pytest.param(how, [2], marks=pytest.mark.slow) for how in WRITES if how != "data"]


@pytest.mark.parametrize(("how", "steps"), [("data", [2]), ("data", [0, 1, 2]), *SLOWER])
def test_a_write_in_the_step_that_fails_is_undone(how, steps):
    quiet_trainer(max_epochs=1, enable_checkpointing=False).fit(unbroken := Banked(steps=steps, **WRITES[how]))
    for failure, path in ((pytest.raises(Boom), None), (nullcontext(), ".pl_auto_save.ckpt")):
        trainer, module = quiet_trainer(max_epochs=1, resume="strict"), Banked(steps=steps, **WRITES[how])
        with failure:
            (trainer if path else fail_at(trainer, 2, "backward.started")).fit(module, ckpt_path=path)
    assert module.bank[0] != 1
    assert torch.equal(module.bank, unbroken.bank)
    assert torch.equal(module.layer.weight, unbroken.layer.weight)


def test_a_module_may_grow_its_buffer_in_place():
    quiet_trainer(max_epochs=1, enable_checkpointing=False).fit(module := Growing(Growing.grow, [1, 2]))
    assert module.bank[SIZE - 1 :].tolist() == [1, 3, 3]


def test_growing_it_from_outside_the_module_works_or_names_the_way_out():
    module = Banked(lambda self: self.bank.resize_(SIZE + 1).fill_(3), [1])
    try:
        quiet_trainer(max_epochs=1).fit(module)
    except RuntimeError as error:  # It depends on torch's version.
        assert "Assign a new tensor to the buffer" in "".join(error.__notes__)
        assert torch.equal(sw.load_checkpoint(".pl_auto_save.ckpt")["state_dict"]["bank"], torch.ones(SIZE))
    else:
        assert module.bank[-1] == 3
