"""Sharded checkpoints: exact resumes, other numbers of ranks, and folders that are damaged or half-written."""

import os
import pickle
import shutil
import signal
import warnings
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn

import stepwell as sw
from stepwell.callbacks import ModelCheckpoint
from stepwell.checkpoints import CheckpointError
from stepwell.distributed import merge_checkpoint
from tests.distributed.ranks import be_impatient, rank, results_of, run_ranks
from tests.distributed.sharded import (
    Stack,
    built,
    in_a_folder,
    same_bits,
    samples,
    trainer_for_ranks,
    whole,
    world_size,
)
from tests.models import boom


class Noisy(Stack):
    """Depends on each rank's generators, data and buffers, and on the optimizer's and the scheduler's state."""

    def __init__(self):
        super().__init__(dropout=0.3)
        self.layer = nn.Sequential(nn.BatchNorm1d(4), self.layer)
        self.head = nn.Linear(4, 2)
        self.head.weight = self.layer[1].weight

    def validation_step(self, batch, batch_idx):
        self.log("error", self.loss(batch), sync_dist=True)

    test_step = validation_step

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=0.01)
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9), "interval": "step"}]

    def train_dataloader(self):
        return samples(8 * world_size(), 2, shuffle=True)

    def val_dataloader(self):
        return samples(3, 1)

    test_dataloader = val_dataloader


class ManualNoisy(Noisy):
    automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.manual_backward(self.loss(batch))
        if batch_idx % 2:
            self.optimizers().step()
            self.optimizers().zero_grad()


def prepared(folder, kind=Noisy, **flags):
    defaults = {"accumulate_grad_batches": 2 if kind is Noisy else 1, "resume": "strict", "auto_save": True}
    return built(kind), trainer_for_ranks(default_root_dir=folder, **{**defaults, **flags})


def state_of(trainer):
    moments = {
        f"{at}.{key}": each
        for at, state in enumerate(trainer.optimizers[0].state.values())
        for key, each in state.items()
    }
    return whole({**trainer.module.state_dict(), **moments, "step": torch.tensor(trainer.global_step)})


def finished(folder, ckpt_path=None, kind=Noisy, **flags):
    module, trainer = prepared(folder, kind, **flags)
    trainer.fit(module, ckpt_path=ckpt_path)
    return state_of(trainer)


def at_batch(trainer, epoch, batch_idx, handler, signal="train_batch.completed"):
    trainer.on(signal, handler, when=lambda event: (trainer.current_epoch, event.batch_idx) == (epoch, batch_idx))


def unbroken_with_saves(kind=Noisy):
    """Saves between two windows, inside one, and in the middle of a batch."""
    module, trainer = prepared("unbroken", kind)
    places = {"between": (0, 1), "inside": (1, 2), "mid-batch": (1, 1, "backward.completed")}
    for name, (epoch, batch_idx, *where) in places.items():
        at_batch(trainer, epoch, batch_idx, lambda _, name=name: trainer.save_checkpoint(f"{name}.ckpt"), *where)
    trainer.fit(module)
    trainer.save_checkpoint("end.ckpt")
    return trainer


def caught(call):
    """What `call` returns or raises, and its warnings."""
    with warnings.catch_warnings(record=True) as found:
        warnings.simplefilter("always")
        try:
            result = call()
        except (Exception, SystemExit) as error:
            result = f"{type(error).__name__}: {error}"
    return result, [str(each.message) for each in found if each.category is UserWarning]


def loaded_state(path):
    """The state just after a resume from `path`, at whose end there is nothing left to train."""
    return caught(partial(finished, "elsewhere", path, resume="warn"))


def listing(folder):
    return sorted(os.listdir(folder))


def flip_a_byte(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def checkpointing():
    options = {"save_last": True, "every_n_train_steps": 1, "monitor": "step", "mode": "max", "save_top_k": 2}
    return {"enable_checkpointing": True, "callbacks": ModelCheckpoint("kept", "{step}", **options)}


def on_two_ranks():
    trainer = unbroken_with_saves()
    found = {"unbroken": state_of(trainer)}
    found["inside"] = finished("resumed", "inside.ckpt")
    if rank() == 0:
        merge_checkpoint("inside.ckpt", "merged.ckpt")
        shutil.copyfile("merged.ckpt", "was-a-file.ckpt")
    trainer.save_checkpoint("was-a-file.ckpt", weights_only=True)

    # The last rank's disk is full.
    full = mock.patch("os.fsync", side_effect=OSError(28, "No space left") if rank() else None)
    with full, mock.patch("os.sync"):
        found["full disk"] = [caught(partial(trainer.save_checkpoint, path))[0] for path in ("end.ckpt", "merged.ckpt")]
    be_impatient()
    found["alone"] = caught(lambda: rank() or trainer.save_checkpoint("alone.ckpt"))[0]
    return found


def with_troubles():
    found = {"unbroken": state_of(unbroken_with_saves())}
    if rank() == 0:
        merge_checkpoint("inside.ckpt", "merged.ckpt")
    for name in ("between", "mid-batch", "merged"):
        found[name] = finished("resumed", f"{name}.ckpt")

    for _ in range(2):
        module, trainer = prepared("signalled")
        at_batch(trainer, 1, 0, lambda _: rank() and os.kill(os.getpid(), signal.SIGTERM), "train_batch.started")
        found["exit"] = caught(partial(trainer.fit, module))[0]
    found["signalled"] = finished("signalled", "auto")

    module, trainer = prepared("poisoned")
    at_batch(
        trainer, 0, 1, lambda _: (rank() and module.head.bias.to_local().detach().fill_(torch.nan), trainer.suspend())
    )
    trainer.fit(module)

    be_impatient()
    module, trainer = prepared("failed", **checkpointing())
    at_batch(trainer, 1, 2, lambda _: rank() and boom(), "backward.started")
    found["failure"] = caught(partial(trainer.fit, module))[0]
    if rank() == 0:
        found["after the failure"] = listing("kept"), listing("kept/last.ckpt"), os.path.exists("failed")
        flip_a_byte(next(Path("kept/last.ckpt").glob("*/__1_0.distcp")))
        os.remove("kept/step=2.ckpt/index.pt")
    module, trainer = prepared("failed", **checkpointing())
    found["passed over"] = caught(partial(trainer.fit, module, ckpt_path="auto"))[1]
    found["failed"] = state_of(trainer)
    found["used"] = trainer.checkpoint_connector.used_paths["fit"]
    found["tested"] = [trainer.test(built(Noisy), ckpt_path=each, verbose=False) for each in ("best", "last")]
    return found


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return in_a_folder(tmp_path_factory, on_two_ranks)


@pytest.fixture(scope="module")
def troubled(tmp_path_factory):
    return in_a_folder(tmp_path_factory, with_troubles)


@pytest.fixture
def ranks(job):
    return job[1]


@pytest.fixture
def saved(job):
    """A copy of the checkpoint from the end of the unbroken run."""
    return Path(shutil.copytree(job[0] / "end.ckpt", "end.ckpt"))


def weights_of(state):
    return {key: state[key] for key in Noisy().state_dict()}


def test_a_resume_inside_a_window_gives_the_bits_of_the_unbroken_run(ranks):
    assert all(same_bits(found["inside"], found["unbroken"]) for found in ranks)


@pytest.mark.parametrize("name", ["between", "mid-batch", "merged", "signalled", "failed"])
@pytest.mark.slow
def test_a_resume_gives_the_bits_of_the_unbroken_run(troubled, name):
    assert all(same_bits(found[name], found["unbroken"]) for found in troubled[1])


@pytest.mark.slow
def test_a_signal_to_one_rank_saves_once_for_all_and_keeps_another_runs_save(troubled):
    assert all(found["exit"].endswith(": 143") for found in troubled[1])
    assert listing(troubled[0] / "signalled") == [".pl_auto_save.1.ckpt", ".pl_auto_save.ckpt"]


@pytest.mark.slow
def test_nan_in_one_ranks_shard_makes_the_auto_save_a_torn_one(troubled):
    assert listing(troubled[0] / "poisoned") == [".pl_auto_save.torn.ckpt"]


@pytest.mark.slow
def test_a_failure_saves_nothing_and_old_folders_were_pruned(troubled):
    assert all("Rank 1 failed with Boom" in found["failure"] for found in troubled[1])
    kept, last, has_auto_save = troubled[1][0]["after the failure"]
    assert kept == ["last.ckpt", "step=1.ckpt", "step=2.ckpt"]
    assert len(last) == 2 and not has_auto_save


@pytest.mark.slow
def test_auto_passes_over_damaged_and_half_written_folders(troubled):
    assert all(found["used"].endswith("step=1.ckpt") for found in troubled[1])
    assert ["last.ckpt is damaged" in each for each in troubled[1][0]["passed over"]] == [True]


@pytest.mark.slow
def test_best_and_last_are_found(troubled):
    module = Noisy.load_from_checkpoint(troubled[0] / "kept" / "last.ckpt")
    expected = trainer_for_ranks().test(module, verbose=False)[0]
    assert all(found["tested"] == [[pytest.approx(expected)]] * 2 for found in troubled[1])


def test_one_rank_alone_is_refused(job, ranks):
    assert "Call save_checkpoint on all ranks" in ranks[0]["alone"]
    assert not (job[0] / "alone.ckpt").exists()


def test_a_failed_write_is_raised_on_all_ranks_and_leaves_the_earlier_save(job, ranks, saved):
    assert all("by rank 1" in error and "No space left" in error for found in ranks for error in found["full disk"])
    assert len(listing(saved)) == 2 and (job[0] / "merged.ckpt").is_file()
    assert same_bits(Noisy.load_from_checkpoint(saved).state_dict(), weights_of(ranks[0]["unbroken"]))


def test_a_folder_and_a_file_can_replace_each_other(job, saved):
    assert "optimizer_states" not in sw.load_checkpoint(job[0] / "was-a-file.ckpt")
    assert not list(job[0].glob("*replaced*"))
    merge_checkpoint(saved, saved)
    assert listing(".") == ["end.ckpt"] and saved.is_file()


def test_a_merged_checkpoint_is_an_ordinary_file(ranks, saved):
    merge_checkpoint(saved, "one.ckpt")
    weights = torch.load("one.ckpt", weights_only=True)["state_dict"]
    assert same_bits(weights, weights_of(ranks[0]["unbroken"]))
    assert weights["head.weight"].data_ptr() == weights["layer.1.weight"].data_ptr()


def test_torchs_own_reader_opens_the_shards(ranks, saved):
    import torch.distributed.checkpoint as dcp

    found = {"state_dict/blocks.0.up.weight": torch.empty(5, 4)}
    caught(partial(dcp.load, found, checkpoint_id=next(saved.glob("shards-*"))))
    assert torch.equal(*found.values(), ranks[0]["unbroken"]["blocks.0.up.weight"])


def test_one_process_resumes_with_the_warning(ranks, saved):
    state, (warning,) = loaded_state(saved)
    assert same_bits(state, ranks[0]["unbroken"])
    assert "the number of processes was 2 and is now 1" in warning


def on_three_ranks(saved):
    found = {"from two": loaded_state(saved), "unbroken": state_of(unbroken_with_saves())}
    found["resumed"] = [finished("resumed", f"{name}.ckpt") for name in ("between", "inside")]
    found["ddp"] = caught(partial(finished, "elsewhere", saved, resume="warn", strategy="ddp"))[0]
    return found


@pytest.mark.slow
def test_three_ranks_load_what_two_saved_and_resume_exactly(job, ranks):
    for found in (three := results_of(on_three_ranks, 3, job[0] / "end.ckpt", timeout=240)):
        assert all(same_bits(each, found["unbroken"]) for each in found["resumed"])
    state, (warning,) = three[0]["from two"]
    assert same_bits(state, ranks[0]["unbroken"]) and same_bits(three[0]["ddp"], state)
    assert "the number of processes was 2 and is now 3" in warning


@pytest.mark.parametrize(
    ("harm", "pattern", "message"),
    [
        (flip_a_byte, "*/__0_0.distcp", "checksum in __0_0.distcp is wrong"),
        (partial(os.truncate, length=100), "*/__1_0.distcp", "checksum in __1_0.distcp is wrong"),
        (os.remove, "*/__1_0.distcp", "__1_0.distcp is missing"),
        (flip_a_byte, "index.pt", "damaged"),
        (os.remove, "index.pt", "its save didn't finish"),
    ],
)
def test_damage_is_noticed(saved, harm, pattern, message):
    harm(next(saved.glob(pattern)))
    with pytest.raises(CheckpointError, match=message):
        sw.load_checkpoint(saved)


def test_a_newer_format_is_refused(saved):
    index = torch.load(saved / "index.pt")
    index["shards"]["format"] += 1
    torch.save(index, saved / "index.pt")
    with pytest.raises(CheckpointError, match="Upgrade Stepwell"):
        sw.load_checkpoint(saved)


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_loading_runs_no_code_from_the_metadata(saved):
    next(saved.glob("*/.metadata")).write_bytes(pickle.dumps(MakesAFolder()))
    assert sw.load_checkpoint(saved)["global_step"] == 4
    assert not os.path.exists("ran")


def resume_manually():
    unbroken = state_of(unbroken_with_saves(ManualNoisy))
    return same_bits(finished("resumed", "inside.ckpt", ManualNoisy), unbroken)


@pytest.mark.slow
def test_gradients_that_a_manual_step_has_accumulated_are_resumed():
    assert results_of(resume_manually, 2) == [True, True]


def in_other_places():
    unbroken, url = finished("unbroken"), f"local://{os.getcwd()}/remote"
    module, trainer = prepared("in validation")
    # Only rank 0 has this batch.
    at_batch(trainer, 0, 1, lambda _: trainer.suspend(), "validation_batch.started")
    trainer.fit(module)
    finished(url, enable_checkpointing=True, max_epochs=1)
    module, trainer = prepared("cluster", max_epochs=1)
    trainer.fit(module)
    trainer.checkpoint_connector.hpc_save("cluster")
    resumes = [("in validation", "auto", False), (url, "auto", True), ("cluster", None, False)]
    found = []
    for folder, path, periodic in resumes:
        module, trainer = prepared(folder, enable_checkpointing=periodic)
        trainer.fit(module, ckpt_path=path)
        found.append(same_bits(state_of(trainer), unbroken) and bool(trainer.checkpoint_connector.used_paths["fit"]))
    return found


@pytest.mark.slow
def test_a_resume_from_a_validation_a_url_and_a_cluster_checkpoint():
    assert results_of(in_other_places, 2) == [[True] * 3] * 2
    assert listing("remote/checkpoints") == ["epoch=1-step=3.ckpt"]


def killed_while_overwriting():
    module, trainer = prepared("killed", **checkpointing())
    if rank() == 1:
        die = partial(setattr, os, "fsync", lambda _: os.kill(os.getpid(), signal.SIGKILL))
        at_batch(trainer, 1, 0, lambda _: die())
    at_batch(trainer, 1, 0, lambda _: trainer.save_checkpoint("kept/last.ckpt"))
    trainer.fit(module)


def healed():
    return same_bits(finished("killed", "kept/last.ckpt", **checkpointing()), finished("unbroken"))


@pytest.mark.slow
def test_a_rank_that_is_killed_in_a_save_leaves_the_earlier_one():
    first, second = run_ranks(killed_while_overwriting, 2)
    assert (first.kind, second.kind) == ("DeadlockDetectedException", "killed")
    assert "Rank 1 is gone" in first.message
    assert results_of(healed, 2) == [True, True]
    assert len(listing("kept/last.ckpt")) == 2


def on_gpus():
    module, trainer = prepared("gpu", accelerator="cuda", precision="bf16-mixed")
    at_batch(trainer, 1, 2, lambda _: trainer.save_checkpoint("inside.ckpt"))
    trainer.fit(module)
    resumed = finished("gpu", "inside.ckpt", accelerator="cuda", precision="bf16-mixed")
    return same_bits(resumed, state_of(trainer)), module.gain.to_local().device.index


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_two_gpus_resume_exactly():
    assert results_of(on_gpus, 2) == [(True, 0), (True, 1)]
