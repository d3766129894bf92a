"""Cluster checkpoints, and the connector's other public methods."""

import gc
import weakref
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch

from tests.models import Regressor, quiet_trainer


class Marked(Regressor):
    loaded = None

    def on_hpc_save(self, checkpoint):
        checkpoint["mark"] = self.global_step

    def on_hpc_load(self, checkpoint):
        self.loaded = checkpoint["mark"]


def trained(**flags):
    trainer = quiet_trainer(enable_checkpointing=False, **flags)
    trainer.fit(Marked())
    return trainer


def test_hpc_save_flushes_the_logger_and_numbers_from_one():
    connector, logger = trained().checkpoint_connector, Mock()
    assert (connector.max_ckpt_version_in_folder("."), connector.hpc_resume_path) == (None, None)
    paths = [connector.hpc_save(".", logger) for _ in range(2)]
    assert paths == [str(Path(f"hpc_ckpt_{number}.ckpt").resolve()) for number in (1, 2)]
    assert (logger.save.call_count, connector.hpc_resume_path) == (2, paths[1])


def test_the_highest_number_counts_and_a_file_without_one_does_not():
    trainer = trained()
    trainer.save_checkpoint("hpc_ckpt.ckpt")
    assert trainer.checkpoint_connector.max_ckpt_version_in_folder(Path()) is None
    for number in (0, 3, 33):
        trainer.save_checkpoint(f"hpc_ckpt_{number}.ckpt")
    assert trainer.checkpoint_connector.max_ckpt_version_in_folder(".") == 33
    assert trainer.checkpoint_connector.max_ckpt_version_in_folder("nowhere") is None


def test_fit_resumes_from_the_highest_even_when_given_another_path():
    trained(max_epochs=2).checkpoint_connector.hpc_save(".", None)
    trained(max_epochs=1, default_root_dir="elsewhere").checkpoint_connector.hpc_save(".", None)
    with pytest.warns(UserWarning, match=r"hpc_ckpt_2\.ckpt, not from missing\.ckpt"):
        quiet_trainer().fit(module := Marked(), ckpt_path="missing.ckpt")
    assert module.loaded == 4
    quiet_trainer(enable_checkpointing=False).fit(module := Marked(), ckpt_path="auto")
    assert module.loaded == 8


def test_restore_loads_now_and_the_next_fit_goes_on_from_there():
    first, second = trained(max_epochs=2), trained(max_epochs=1)
    first.save_checkpoint("first.ckpt")
    second.checkpoint_connector.restore("first.ckpt")
    assert second.global_step == 8 and torch.equal(second.module.layer.weight, first.module.layer.weight)
    second.fit_loop.max_epochs = 3
    second.fit(second.module)
    assert second.global_step == 12


def test_a_loaded_checkpoint_is_not_kept():
    trained(max_epochs=1).save_checkpoint("one.ckpt")
    trainer, references, alive = quiet_trainer(), [], []
    trainer.on("checkpoint_loaded", lambda e: references.append(weakref.ref(e.checkpoint["state_dict"]["layer.bias"])))
    trainer.on("train.started", lambda _: (gc.collect(), alive.append(references[0]() is not None)))
    trainer.fit(Marked(), ckpt_path="one.ckpt")
    assert alive == [False]
