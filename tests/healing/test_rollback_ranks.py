"""All ranks heal what one of them has seen, and end with the bits of a job that was told to skip the same batches."""

import os

import pytest
import torch

from stepwell.callbacks import ModelCheckpoint
from stepwell.distributed import FSDP
from stepwell.healing import RollBack
from tests.distributed.ranks import ddp_flags, rank, results_of
from tests.healing.faulty import Faulty, data, fit, healing_trainer
from tests.torch_versions import needs_fsdp_on_the_cpu


def heal(strategy, window, max_memory):
    def build(**flags):
        sharding = FSDP(shard=torch.nn.Linear) if strategy == "fsdp" else "ddp"
        usual = {"strategy": sharding, "accumulate_grad_batches": window, "use_distributed_sampler": False}
        return healing_trainer(**ddp_flags(**usual, log_every_n_steps=5, **flags))

    trainer = build(
        plugins=RollBack(reach=2, max_in_a_row=2, max_memory=max_memory, time_share=1),
        callbacks=ModelCheckpoint("saves", every_n_train_steps=9),
        enable_checkpointing=True,
    )
    faults = [{(1, 5): "spike"}, {(0, 3): "nan", (0, 4): "nan"}][rank()]
    module = Faulty(faults, once={(1, 23): "inf"} if rank() == 1 else {})
    warnings = fit(trainer, module, data(rank()))
    told, expected = build(heal=False), Faulty()
    for place in trainer.skipped_batches:
        told.skip_batch(*place)
    fit(told, expected, data(rank()))
    own = ([getattr(each, "_local_tensor", each) for each in one.parameters()] for one in (module, expected))
    return trainer.incidents, trainer.skipped_batches, all(map(torch.equal, *own)), module.samples, len(warnings)


@pytest.mark.parametrize(
    ("strategy", "window", "max_memory"),
    [
        ("ddp", 1, 2**30),
        pytest.param("ddp", 2, 0, marks=pytest.mark.slow),
        pytest.param("fsdp", 2, 2**30, marks=[pytest.mark.slow, needs_fsdp_on_the_cpu]),
        pytest.param("fsdp", 1, 0, marks=[pytest.mark.slow, needs_fsdp_on_the_cpu]),
    ],
)
def test_all_ranks_agree_on_what_one_has_seen(strategy, window, max_memory):
    first, second = results_of(heal, 2, strategy, window, max_memory)
    incidents, skipped, same_bits, _, warned = first
    assert second[:3] == first[:3] and same_bits and skipped == [(0, 3), (0, 4), (1, 5)]
    assert [(each["rank"], each["action"]) for each in incidents] == [
        *[(1, "skipped")] * 2,
        (0, "skipped"),
        (1, "repeated"),
    ]
    for each in incidents:
        assert each["sample_indices"] == (first, second)[each["rank"]][3][each["epoch"], each["batch_idx"]]
    assert (warned, second[4]) == (4, 0)
    assert not [name for name in os.listdir() if name.startswith(".rollback")]
