"""Kills a real training process again and again, and checks that it still ends with the bits of an unbroken run.

Each life of the process starts with `ckpt_path="auto"`, and is sent SIGKILL, SIGTERM or SIGINT at a random moment
of its set-up, its training or a save. After each kill, every checkpoint in the folder is read back and verified.

With `--preempt`, each trial is a new job with two loader workers. Its whole process group is sent SIGTERM at a random
moment of its training. It must exit with 143, leave no process, and leave an auto-save that resumes to the same bits.

`--mixed` is described in mixed_faults.py.
"""

import argparse
import collections
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

import stepwell as sw
from stepwell.callbacks import ModelCheckpoint
from stepwell.checkpoints import CheckpointError

SIGNALS = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT)
AUTO_SAVE = ".pl_auto_save.ckpt"
WORKERS, PREEMPTED_EPOCHS = 2, 2


class Augmented(Dataset):
    def __init__(self, size: int) -> None:
        self.inputs = torch.randn(size, 16, generator=torch.Generator().manual_seed(size))

    def __len__(self) -> int:
        return len(self.inputs)

    def __getitem__(self, index: int):
        return self.inputs[index] + 0.1 * torch.randn(16) * random.random(), self.inputs[index].sum()


class Net(sw.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(16, 256), nn.BatchNorm1d(256), nn.Dropout(0.2), nn.Linear(256, 1))

    def training_step(self, batch, batch_idx):
        loss = nn.functional.mse_loss(self.layers(batch[0]).squeeze(1), batch[1])
        self.log("loss", loss, on_epoch=True)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", nn.functional.mse_loss(self.layers(batch[0]).squeeze(1), batch[1]))

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters())
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.9, patience=2)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "monitor": "val_loss"}}


def live(folder: Path, epochs: int, began, workers: int, ckpt_path: str | Path) -> None:
    """One life of the training process."""
    torch.set_num_threads(1)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.stdout = sys.stderr = open(folder / "output.txt", "a")  # noqa: SIM115
    sw.seed_everything(0)
    best = ModelCheckpoint(folder / "best", monitor="val_loss", save_top_k=2)
    trainer = sw.Trainer(
        default_root_dir=folder,
        max_epochs=epochs,
        accumulate_grad_batches=3,
        val_check_interval=10,
        callbacks=[best, ModelCheckpoint(folder / "periodic", every_n_train_steps=4)],
        logger=False,
        resume="strict",
    )
    module = Net()
    if workers:
        os.setsid()
        multiprocessing.set_start_method("fork", force=True)
        trainer.on("restore.completed", lambda _: began.set())  # Until then there is nothing to save.
        trainer.on("train.processed", lambda _: (folder / "trained").touch())
    else:
        began.set()
    training = DataLoader(Augmented(200), 8, shuffle=True, num_workers=workers)
    trainer.fit(module, training, DataLoader(Augmented(32), 8, num_workers=workers), ckpt_path=ckpt_path)
    outcome = {
        "weights": module.state_dict(),
        "optimizer": trainer.optimizers[0].state_dict()["state"],
        "metrics": dict(trainer.callback_metrics),
        "step": trainer.global_step,
        "best weights": sw.load_checkpoint(best.best_model_path)["state_dict"],
    }
    torch.save(outcome, folder / "outcome.pt")


def start(folder: Path, epochs: int, workers: int = 0, ckpt_path: str | Path = "auto"):
    """Begins one life, and waits until it's under way. It's forked from a server that has imported the libraries."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch._dynamo", "stepwell.trainer"])
    began = context.Event()
    process = context.Process(target=live, args=(folder, epochs, began, workers, ckpt_path))
    process.start()
    while process.is_alive() and not began.wait(0.1):
        pass
    return process


def run(folder: Path, epochs: int, kill: tuple[signal.Signals, float] | None = None, **options) -> int:
    """The exit code of one life."""
    process = start(folder, epochs, **options)
    if kill is not None:
        process.join(kill[1])
        if process.is_alive():
            os.kill(process.pid, kill[0])
    process.join()
    return process.exitcode


def unreadable(folder: Path) -> list[str]:
    found = []
    for path in folder.rglob("*.ckpt"):
        try:
            sw.load_checkpoint(path)
        except CheckpointError as error:
            found.append(str(error))
    return found


def fault_of_preemption(process, folder: Path, expected: dict) -> str | None:
    """What went wrong with a job that was sent SIGTERM, if anything."""
    if process.exitcode != 128 + signal.SIGTERM:
        return f"it exited with {process.exitcode}"
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
        return "a worker outlived it"
    if (saves := [path.name for path in folder.glob(".pl_auto_save*")]) != [AUTO_SAVE]:
        return f"it left {saves}"
    if code := run(folder, PREEMPTED_EPOCHS, workers=WORKERS, ckpt_path=folder / AUTO_SAVE):
        return f"its resume exited with {code}"
    try:
        torch.testing.assert_close(torch.load(folder / "outcome.pt"), expected, rtol=0, atol=0)
    except AssertionError as error:
        return str(error)
    return None


def preempt(trials: int, chance: random.Random) -> None:
    faults, steps = [], []
    with tempfile.TemporaryDirectory() as root:
        calm = Path(tempfile.mkdtemp(dir=root))
        process, started = start(calm, PREEMPTED_EPOCHS, WORKERS), time.monotonic()
        process.join()
        lifetime, expected = time.monotonic() - started, torch.load(calm / "outcome.pt")
        while len(faults) < trials:
            folder = Path(tempfile.mkdtemp(dir=root))
            process = start(folder, PREEMPTED_EPOCHS, WORKERS)
            process.join(chance.uniform(0, lifetime))
            over = not process.is_alive() or (folder / "trained").exists()
            if not over:
                os.killpg(process.pid, signal.SIGTERM)
            process.join()
            if over:
                continue
            if (folder / AUTO_SAVE).exists():
                steps.append(sw.load_checkpoint(folder / AUTO_SAVE)["stepwell"]["progress"])
            faults.append(fault_of_preemption(process, folder, expected))
            if faults[-1] is not None:
                print(f"Trial {len(faults)}: {faults[-1]}\n{(folder / 'output.txt').read_text()[-2000:]}", flush=True)
    print(f"{faults.count(None)} of {trials} saves were clean, at {len(set(steps))} different batches")
    sys.exit(any(faults))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--preempt", action="store_true", help="send SIGTERM to whole jobs with loader workers")
    parser.add_argument("--mixed", action="store_true", help="leave a healing run alone with twenty faults")
    parser.add_argument("--plot", help="with --mixed: where to draw its loss")
    options = parser.parse_args()
    if options.mixed:
        from mixed_faults import mixed

        mixed(options.seed, picture=options.plot)
        return
    if options.preempt:
        preempt(options.kills, random.Random(options.seed))
    chance, epochs, sent = random.Random(options.seed), 4 * options.kills, collections.Counter()
    with tempfile.TemporaryDirectory() as calm, tempfile.TemporaryDirectory() as stormy:
        calm, stormy = Path(calm), Path(stormy)
        run(Path(tempfile.mkdtemp(dir=calm)), 1)  # Starts the server, whose imports aren't to be timed.
        started = time.monotonic()
        run(calm, epochs)
        # A life lasts up to this long, so that the kills are spread over about the first half of the run.
        lifetime = (time.monotonic() - started) / options.kills
        while sum(sent.values()) < options.kills:
            number = chance.choice(SIGNALS)
            if run(stormy, epochs, (number, chance.uniform(0, lifetime))) == 0:
                sys.exit(f"The run finished after only {sum(sent.values())} kills. Try again on a quieter machine.")
            sent[number.name] += 1
            if damaged := unreadable(stormy):
                sys.exit(f"After {number.name}: {damaged}")
        run(stormy, epochs)
        output = (stormy / "output.txt").read_text()
        places = {line.rpartition(": ")[2] for line in output.splitlines() if "Continuing from" in line}
        expected, found = torch.load(calm / "outcome.pt"), torch.load(stormy / "outcome.pt")
        torch.testing.assert_close(found, expected, rtol=0, atol=0)
        print(f"{dict(sent)}: resumed at {len(places)} different steps of {found['step']}")
        print(f"the same bits; no unreadable checkpoint; {len(list(stormy.rglob('*.tmp')))} temporary files left")


if __name__ == "__main__":
    main()
