"""Folders that two ranks wrote in the middle of the second epoch. They must never be written again."""

import shutil
import warnings
from pathlib import Path

import pytest
import torch

from tests.distributed.ranks import ddp_flags, results_of
from tests.models import Regressor, quiet_trainer


def _unbroken_and_resumed(strategy):
    warnings.filterwarnings("ignore", ".*the version of torch")
    outcomes = []
    for path in (None, "old.ckpt"):
        trainer = quiet_trainer(enable_checkpointing=False, limit_val_batches=0, **ddp_flags(strategy=strategy))
        batches = []
        trainer.on("train_batch.completed", batches.append)
        torch.manual_seed(0 if path is None else 1)
        trainer.fit(Regressor(), ckpt_path=path)
        weight = trainer.module.layer.weight.detach()
        outcomes.append((weight.full_tensor() if strategy == "fsdp" else weight, len(batches)))
    return outcomes


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_a_folder_of_format_1_resumes(strategy):
    shutil.copytree(Path(__file__).with_name("format_1") / f"{strategy}.ckpt", "old.ckpt")
    for (expected, all_batches), (found, batches) in results_of(_unbroken_and_resumed, 2, strategy):
        assert (all_batches, batches) == (4, 1)
        torch.testing.assert_close(found, expected)  # Another processor may round differently than the writer's.
