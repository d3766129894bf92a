"""Large tensors are copied for a background save in a way of their own."""

import gc
import sys
import weakref

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

import stepwell as sw
from stepwell.callbacks import ModelCheckpoint
from stepwell.checkpoints.format import files, host_memory
from tests.models import Regressor, quiet_trainer


def test_large_tensors_are_saved_as_they_were_when_copied(tmp_path):
    weight = torch.randn(1100, 1001)
    live = {
        "weight": weight,
        "tied": weight.detach(),
        "transposed": weight.T,
        "rows": weight[1:],
        "bfloat16": torch.randn(2_100_001).bfloat16(),
        "bool": torch.rand(4_200_001) > 0.5,
    }
    expected = {name: tensor.clone() for name, tensor in live.items()}
    encoded = files.encode({"state_dict": live}, copy=True)
    for tensor in live.values():
        tensor.zero_()
    files.write(encoded, str(tmp_path / "large.ckpt"))

    loaded = sw.load_checkpoint(tmp_path / "large.ckpt")["state_dict"]
    for name, tensor in expected.items():
        assert torch.equal(loaded[name], tensor), name
        assert (loaded[name].dtype, loaded[name].stride()) == (tensor.dtype, tensor.stride())
    assert loaded["tied"].data_ptr() == loaded["weight"].data_ptr()


@pytest.mark.skipif(sys.platform != "linux", reason="only there is the memory kept")
def test_background_saves_use_the_memory_of_the_first_until_the_run_ends(monkeypatch):
    blocks, allocate = [], host_memory._allocate

    def noting(*arguments, **more):
        blocks.append(weakref.ref(block := allocate(*arguments, **more)))
        return block

    monkeypatch.setattr(host_memory, "_allocate", noting)
    module = Regressor()
    module.large = torch.nn.ParameterList(torch.full((100_000,), start) for start in (0.0, 10.0))
    trainer = quiet_trainer(
        max_epochs=1, callbacks=ModelCheckpoint(".", "{step}", save_top_k=-1, every_n_train_steps=1)
    )
    trainer.on("train_batch.started", lambda _: [each.data.add_(1) for each in module.large])
    trainer.fit(module)
    gc.collect()
    assert [each() for each in blocks] == [None, None]
    for step in range(4):
        saved = sw.load_checkpoint(f"step={step}.ckpt")["state_dict"]
        assert [saved[f"large.{index}"].unique().tolist() for index in (0, 1)] == [[step + 1], [step + 11]]


@pytest.mark.parametrize("path", ["first.ckpt", "auto"])
def test_the_loaded_weights_are_freed_before_the_first_step(path):
    quiet_trainer(max_epochs=1, callbacks=ModelCheckpoint(".", "first")).fit(Regressor())
    trainer, loaded, freed = quiet_trainer(max_epochs=2, callbacks=ModelCheckpoint(".", "second")), [], []

    def note(event):
        loaded.extend(StorageWeakRef(each.untyped_storage()) for each in event.checkpoint["state_dict"].values())

    trainer.on("checkpoint_loaded", note)
    trainer.on("train_batch.started", lambda _: freed.extend(each.expired() for each in loaded), once=True)
    gc.disable()  # Memory that waits for a collection still counts.
    try:
        trainer.fit(Regressor(), ckpt_path=path)
    finally:
        gc.enable()
    assert freed == [True, True]
