"""With several ranks too, sound checkpoints stay, scores belong to their weights, and a run has one writer."""

import math
import os
import shutil
import warnings
from pathlib import Path

import pytest
import torch

import stepwell as sw
from stepwell.callbacks import ModelCheckpoint
from tests.distributed.ranks import ddp_flags, rank, results_of
from tests.distributed.sharded import Stack, built, same_bits, samples, trainer_for_ranks, whole
from tests.models import quiet_trainer

STRATEGIES = ["ddp", pytest.param("fsdp", marks=pytest.mark.slow)]


class Swapping(Stack):
    def train_dataloader(self):
        return samples(8, 2)

    def val_dataloader(self):
        return samples(2, 1)

    def swap(self):
        with torch.no_grad():
            self.layer.bias.neg_()

    on_validation_start = on_validation_end = swap

    def validation_step(self, batch, batch_idx):
        self.log("score", float(abs(self.current_epoch - 1)))


def job(strategy, root, epochs=3, **options):
    saver = ModelCheckpoint(f"{root}/out", "{epoch}", save_last=True, **options)
    flags = {"callbacks": saver, "enable_checkpointing": True, "default_root_dir": root, "max_epochs": epochs}
    return trainer_for_ranks(**flags) if strategy == "fsdp" else quiet_trainer(**ddp_flags(**flags))


def steps(folder):
    return {name: sw.load_checkpoint(f"{folder}/{name}")["global_step"] for name in os.listdir(folder)}


def diverge_and_swap(strategy):
    run = job(strategy, "nan")

    def spoil(event):
        momentum = run.optimizers[0].state[run.module.layer.bias]["momentum_buffer"]
        if rank() == 1 and run.global_step == 4:
            (momentum.to_local() if strategy == "fsdp" else momentum).fill_(math.inf)

    run.on("train_batch.processed", spoil)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run.fit(built(Swapping))
    job(strategy, "two", epochs=2, monitor="score").fit(two := built(Swapping))
    job(strategy, "whole", monitor="score", every_n_train_steps=2).fit(unbroken := built(Swapping))
    fork = job(strategy, "fork", monitor="score", every_n_train_steps=2)
    fork.fit(resumed := built(Swapping), ckpt_path="whole/out/epoch=1.ckpt")
    return sum("unsound" in str(each.message) for each in caught), *(
        whole(m.state_dict()) for m in (two, unbroken, resumed)
    )


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_one_ranks_inf_spares_the_sound_files_and_the_best_holds_the_validated_weights(strategy):
    (warned, two, unbroken, resumed), (also_warned, *_) = results_of(diverge_and_swap, 2, strategy, timeout=240)
    assert (warned, also_warned) == (1, 0)
    assert steps("nan/out") == {"epoch=0.ckpt": 2, "last.ckpt": 2, "unsound.ckpt": 6}
    best = sw.load_checkpoint("whole/out/epoch=1.ckpt")["state_dict"]
    assert same_bits(best, {**two, "layer.bias": -two["layer.bias"]})
    assert same_bits(resumed, unbroken)


def everything():
    return {path: path.read_bytes() for path in Path("root").rglob("*") if path.is_file()}


def be_replaced(strategy):
    """The successor is a copy that these ranks train first, and whose files appear while they resume the original."""
    job(strategy, "root", epochs=1).fit(built(Swapping))
    old, left = job(strategy, "root", epochs=5), {}
    if rank() == 0:
        shutil.copytree("root", "copy")
    for epochs in (2, 3):  # Two attempts, so that the last is later than the one to come.
        job(strategy, "copy", epochs=epochs).fit(built(Swapping), ckpt_path="auto")

    def meanwhile(event):
        if rank() == 0 and old.global_step == 3:
            shutil.rmtree("root/out")
            shutil.copytree("copy/out", "root/out")
            left.update({path: data for path, data in everything().items() if "out" in path.parts})

    old.on("train_batch.completed", meanwhile)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        old.fit(built(Swapping), ckpt_path="auto")
    return old.global_step, left


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_all_ranks_of_a_replaced_job_stop_and_write_nothing(strategy):
    (step, left), (other_step, _) = results_of(be_replaced, 2, strategy, timeout=240)
    assert step == other_step < 10
    assert everything() == left
