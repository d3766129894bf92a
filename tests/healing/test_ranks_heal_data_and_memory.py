"""All ranks agree on a bad sample, a lack of memory and a failed save, also when only one of them met it."""

import os
import warnings

import pytest
import torch
from torch.utils.data import DataLoader

from stepwell.callbacks import ModelCheckpoint
from stepwell.distributed import FSDP
from stepwell.healing import RetryOutputs, SkipBadSamples, SplitOnOutOfMemory
from tests.distributed.ranks import ddp_flags, rank, results_of
from tests.healing.test_bad_samples import Noisy, Samples
from tests.healing.test_outputs import full_disk
from tests.models import Regressor, loader, quiet_trainer
from tests.torch_versions import needs_fsdp_on_the_cpu

pytestmark = pytest.mark.slow
STRATEGIES = ["ddp", pytest.param("fsdp", marks=needs_fsdp_on_the_cpu)]


class Tight(Regressor):
    def __init__(self, room=99, where="forward"):
        super().__init__()
        self.room, self.where, self.head = room, where, torch.nn.Linear(2, 2)

    def forward(self, inputs):
        def run_out(_=None):
            raise torch.OutOfMemoryError("out of memory")

        hidden = self.layer(inputs)
        if len(inputs) > self.room and (self.trainer.fields.batch_idx or self.current_epoch):
            hidden.register_hook(run_out) if self.where == "backward" and self.training else run_out()
        return self.head(hidden)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch), sync_dist=True)


def fit(strategy, make, data, *plugins, validation=None, skipping=(), **flags):
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    flags = {"enable_checkpointing": False, "inspector": False, "watchdog": False, "auto_save": False, **flags}
    flags.update(strategy=FSDP(shard=torch.nn.Linear) if strategy == "fsdp" else "ddp", num_sanity_val_steps=0)
    module = make()
    trainer = quiet_trainer(plugins=list(plugins), limit_val_batches=9 if validation else 0, **ddp_flags(**flags))
    for place in skipping:
        trainer.skip_batch(*place)
    trainer.fit(module, data, validation)
    weights = [getattr(each, "_local_tensor", each).detach().clone() for each in module.parameters()]
    return trainer, [*weights, *trainer.callback_metrics.values()]


def bad_sample(strategy):
    found = []
    for once, window in [(False, 1), (False, 2), (True, 1)]:
        flags = {"accumulate_grad_batches": window}
        data = DataLoader(Samples({5}, once), 2)
        if once and rank() == 1:
            os.remove("failed")
        trainer, healed = fit(strategy, Noisy, data, SkipBadSamples(), **flags)
        _, told = fit(strategy, Noisy, data, skipping=trainer.skipped_batches, **flags)
        assert all(map(torch.equal, healed, told))
        found.append((trainer.skipped_batches, [(each["rank"], each["action"]) for each in trainer.incidents]))
    return found


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_all_ranks_skip_the_batch_that_one_could_not_load(strategy):
    skipped = ([(0, 1), (1, 1)], [(1, "skipped")] * 2)
    assert results_of(bad_sample, 2, strategy) == [[skipped, skipped, ([], [(1, "retried")])]] * 2


def out_of_memory(strategy):
    found = []
    for where, window in [("forward", 1), ("backward", 1), ("backward", 3)]:
        flags = {"accumulate_grad_batches": window, "gradient_clip_val": 0.5, "validation": loader(4, 5)}
        plugin, room = SplitOnOutOfMemory(), 2 if rank() == 1 else 99
        trainer, healed = fit(
            strategy, lambda room=room, where=where: Tight(room, where), loader(7, 7), plugin, **flags
        )
        torch.testing.assert_close(healed, fit(strategy, Tight, loader(7, 7), **flags)[1])
        assert plugin.sizes["train"] == 2
        found.append(trainer.incidents)
    return found


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_all_ranks_split_when_one_runs_out_of_memory(strategy):
    first, second = results_of(out_of_memory, 2, strategy)
    assert first == second
    for incidents in first:
        assert {(each["rank"], each["stage"]) for each in incidents} == {(1, "train"), (1, "validation")}


def failed_save(strategy):
    full_disk(pytest.MonkeyPatch(), lambda number, path: "step=1" in path)
    saver = ModelCheckpoint("saves", "{step}", every_n_train_steps=1)
    flags = {"callbacks": saver, "enable_checkpointing": True, "max_epochs": 1}
    trainer, _ = fit(strategy, Regressor, loader(8), RetryOutputs([0]), **flags)
    return [(each["kind"], each["action"]) for each in trainer.incidents], os.path.basename(saver.best_model_path)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_all_ranks_go_on_after_a_save_that_was_given_up(strategy):
    assert results_of(failed_save, 2, strategy) == [([("failed_save", "dropped")], "step=3.ckpt")] * 2
    assert os.listdir("saves") == ["step=3.ckpt"]
