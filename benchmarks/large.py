"""The rows about size: a large buffer, many checkpoints, and the memory and the pause that a large state costs."""

import os
import shutil
import statistics
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
from measure import at_most, heading, line, ratio, scratch, take_turns
from processes import numbers_from
from torch import nn
from torch.utils.data import DataLoader

import stepwell as sw
from stepwell.callbacks import ModelCheckpoint

QUIET = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False}
FLOATS_IN_A_MB = 250_000


class Net(sw.Module):
    """A small network, beside `megabytes` of weights in 20 tensors that get gradients at little cost."""

    def __init__(self, width=32, megabytes=0, optimizer=torch.optim.SGD, frozen=False):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(32, width), nn.ReLU(), nn.Linear(width, width), nn.Linear(width, 1))
        tensors = (torch.ones(megabytes * FLOATS_IN_A_MB // 20) for _ in range(20 if megabytes else 0))
        self.bulk = nn.ParameterList(tensors).requires_grad_(not frozen)
        self.optimizer = optimizer

    def training_step(self, batch, batch_idx):
        return self.layers(batch).square().mean() + sum(each[0] for each in self.bulk)

    def configure_optimizers(self):
        return self.optimizer(self.parameters(), 1e-3)


def batches(count, size=8):
    return DataLoader(torch.randn(count, size, 32, generator=torch.Generator().manual_seed(0)), batch_size=None)


def resident(field):
    """In MB. ru_maxrss would count the parent, whose peak a child inherits."""
    with open("/proc/self/status") as status:
        return int(status.read().partition(f"{field}:")[2].split()[0]) * 1024 / 1e6


def buffer(options):
    rounds, (megabytes, steps) = options.rounds or 7, (10, 5) if options.smoke else (500, 500)
    heading(f"A buffer of {megabytes} MB that doesn't change: {steps} steps with set-up, {rounds} rounds")
    bank, data, weights, growth = torch.ones(megabytes * FLOATS_IN_A_MB), batches(steps, 128), [], []

    def by_hand(net):
        optimizer = net.configure_optimizers()
        for index, batch in enumerate(data):
            loss = net.training_step(batch, index)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

    def ours(net):
        trainer = sw.Trainer(max_epochs=1, enable_checkpointing=False, default_root_dir=folder, **QUIET)
        if sys.platform == "linux":
            before = resident("VmRSS")
            trainer.on("train_epoch.processed", lambda _: growth.append(resident("VmRSS") - before))
        trainer.fit(net, data)

    def timed(fit, with_buffer):
        net = Net(width=384)
        net.register_buffer("bank", bank if with_buffer else None)
        began = time.perf_counter()
        fit(net)
        seconds = time.perf_counter() - began
        weights.append(net.layers[0].weight)
        return seconds

    turns = {"hand": (by_hand, True), "ours": (ours, True), "without": (ours, False)}
    with scratch() as folder:
        timed(ours, False)
        growth.clear()
        found = take_turns({name: partial(timed, *each) for name, each in turns.items()}, rounds)
    if not all(torch.equal(each, weights[0]) for each in weights):
        sys.exit("The contenders ended on different weights.")
    line("a step by hand", f"{statistics.median(found['hand']) / steps * 1e3:.2f} ms")
    times = ratio(found["ours"], found["hand"])
    line("Trainer, without checkpoints", times.text(), at_most(times, 1.05))
    line("  against itself without the buffer", ratio(found["ours"], found["without"]).text())
    if growth:
        line("memory added", f"{max(growth) / megabytes:.3f}× the buffer", ("no copy", max(growth) < megabytes / 2))


def search(options):
    rounds, many = options.rounds or 15, 20 if options.smoke else 1000
    heading(f"A fit that resumes with 'auto' and has nothing left to train: {rounds} rounds")

    def fit(root):
        saver = ModelCheckpoint(os.path.join(root, "kept"), save_top_k=-1, every_n_train_steps=1)
        net, data, began = Net(optimizer=torch.optim.Adam), batches(10), time.perf_counter()
        trainer = sw.Trainer(default_root_dir=root, max_steps=10, callbacks=saver, **QUIET)
        trainer.fit(net, data, ckpt_path="auto")
        return time.perf_counter() - began

    with scratch() as folder:
        fits = {count: partial(fit, os.path.join(folder, str(count))) for count in (10, many)}
        take_turns(fits, 1)  # Each writes 10 files.
        kept = sorted(Path(folder, str(many), "kept").iterdir())
        for number in range(10, many):
            shutil.copy(kept[number % 9], kept[0].with_name(f"copy={number}.ckpt"))
        found = take_turns(fits, rounds)
    line("among 10 checkpoints", f"{statistics.median(found[10]) * 1e3:.1f} ms")
    times = ratio(found[many], found[10])
    line(f"among {many:,}", times.text(), at_most(times, 2))


def print_peak(megabytes, optimizer, frozen, path, resume):
    torch.set_num_threads(1)
    with scratch() as folder:
        trainer = sw.Trainer(default_root_dir=folder, max_steps=4 if resume else 2, enable_checkpointing=False, **QUIET)
        net = Net(megabytes=megabytes, optimizer=getattr(torch.optim, optimizer), frozen=frozen)
        trainer.fit(net, batches(4), ckpt_path=path if resume else None)
        peak = resident("VmHWM")
        if not resume:
            trainer.save_checkpoint(path)
    print(peak)


def resume(options):
    megabytes = 4 if options.smoke else 1000
    heading(f"Peak resident memory of a process that resumes a model of {megabytes} MB, against one that trains it")
    if sys.platform != "linux":
        line("not measured", "it is read from Linux's /proc")
        return
    for name, optimizer, frozen in (("with SGD", "SGD", False), ("with its bulk frozen", "Adam", True)):
        with tempfile.TemporaryDirectory() as folder:
            calls = (f"print_peak{megabytes, optimizer, frozen, 'saved.ckpt', each}" for each in (False, True))
            trained, resumed = (numbers_from(f"import large; large.{call}", folder) for call in calls)
        times = ratio(resumed, trained)
        line(name, f"{resumed[0]:.0f} MB against {trained[0]:.0f} MB: {times.median:.3f}×", at_most(times, 1.1))


def pause(options):
    rounds, megabytes = options.rounds or 9, 8 if options.smoke else 400
    heading(f"The pause for a background save of {megabytes} MB, after the first: {rounds} saves")
    net, found = Net(megabytes=megabytes, frozen=True), {"pause": [], "copy": [], "clone": [], "check": []}
    targets, began = [each.clone() for each in net.bulk], 0.0

    def before(event):
        nonlocal began
        event.trainer.checkpoint_connector.wait()  # As when saves are minutes apart.
        for name, copy in (("clone", lambda _, each: each.clone()), ("copy", torch.Tensor.copy_)):
            began = time.perf_counter()
            copies = list(map(copy, targets, net.bulk))
            found[name].append(time.perf_counter() - began)
            copies.clear()
        began = time.perf_counter()

    with scratch() as folder:
        saver = ModelCheckpoint(folder, every_n_train_steps=1)
        trainer = sw.Trainer(default_root_dir=folder, max_epochs=1, callbacks=saver, **QUIET)
        trainer.on("optimizer_step.completed", before)
        trainer.on("checkpoint.ready", lambda _: found["check"].append(time.perf_counter() - began))
        trainer.on(
            "train_batch.completed", lambda _: found["pause"].append(time.perf_counter() - began), order=sw.Order.REPORT
        )
        trainer.fit(net, batches(rounds + 1))
    pauses, copies, clones, checks = (each[1:] for each in found.values())
    line("a copy into memory that is in use", f"{statistics.median(copies) * 1e3:.0f} ms")
    times = ratio(pauses, copies)
    line("ModelCheckpoint's pause", times.text(), at_most(times, 1.5))
    line("  of which looking for nan and inf", ratio(checks, copies).text())
    line("  against a copy into new memory", ratio(pauses, clones).text())
    line("  the first pause", f"{found['pause'][0] / found['copy'][0]:.3f}×")
