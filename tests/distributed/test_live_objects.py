"""Every rank's states are tied to its own live objects, and every rank takes up a changed script."""

import pytest
import torch
import torch._dynamo  # Or every forked worker would import it for its optimizer.

from tests.checkpoints.test_live_objects import PHASES, Seeded, Shrinking, fit
from tests.models import Boom, fail_at, quiet_trainer
from tests.recovery.test_changed_script import Net, decay

RANKS = {"accelerator": "cpu", "devices": 2, "strategy": "ddp_fork"}


def test_states_that_hold_live_objects_resume_exactly_on_all_ranks():
    whole = fit(Seeded(PHASES), 4, callbacks=[Shrinking()], **RANKS)
    trainer = quiet_trainer(max_epochs=4, limit_val_batches=0, callbacks=[Shrinking()], **RANKS)
    with pytest.raises(Boom):
        fail_at(trainer, 5).fit(Seeded(PHASES))
    for path in (".pl_auto_save.ckpt", "auto"):
        resumed = quiet_trainer(max_epochs=4, limit_val_batches=0, callbacks=[Shrinking()], resume="strict", **RANKS)
        resumed.fit(module := Seeded(PHASES), ckpt_path=path)
        assert all(map(torch.equal, module.parameters(), whole.module.parameters()))


def test_all_ranks_take_up_a_new_rate():
    quiet_trainer(**RANKS).fit(Net(decay(0.5)))
    trainer = quiet_trainer(max_epochs=3, resume="strict", reset_on_resume="optimizer_settings", **RANKS)

    @trainer.on("train_batch.completed", durable=True)
    def check(event):
        assert event.module.rates[-1] == 0.1

    trainer.fit(Net(decay(0.5), lr=0.4), ckpt_path="auto")
    assert trainer.global_step == 6
