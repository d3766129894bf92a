"""`chaos.py --mixed`: the transformer example meets twenty faults under `stepwell run --heal --restarts`, left alone.

It must end with the bits of a clean run that skips the same batches. Its useful work is the clean run's time in
training, as a share of the time that all of its own starts spent there. Run by itself, this file is the job.
"""

import json
import os
import random
import runpy
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from torch.utils.data import DataLoader, Dataset

import stepwell as sw

example = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "char_transformer.py"))
BATCH_SIZE, CONTEXT = 16, 64
#: The first three are in the data, and come back each time. The others happen once.
FAULTS = {"poisoned": 4, "spike": 2, "corrupt": 1, "transient": 7, "kill": 5, "hang": 1}
SAVE_EVERY_SECONDS, HANG_SECONDS = 1, 5


class Passages(Dataset):
    """Each with a factor for its loss, which is 1 unless the sample is bad."""

    def __init__(self, batches, faults):
        self.passages, self.faults = example["encode"](example["TEXT"]).unfold(0, CONTEXT + 1, 1), faults
        self.order = torch.randint(
            len(self.passages), (batches * BATCH_SIZE,), generator=torch.Generator().manual_seed(0)
        )

    def __len__(self):
        return len(self.order)

    def __getitem__(self, index):
        fault = self.faults.get(index // BATCH_SIZE) if index % BATCH_SIZE == 3 else None
        if fault == "corrupt":
            raise OSError(f"sample {index} is cut short")
        return self.passages[self.order[index]], {"poisoned": float("nan"), "spike": 500.0}.get(fault, 1.0)


class Unlucky(example["CharTransformer"]):
    faults = None

    def training_step(self, batch, batch_idx):
        loss, fault = self.loss(batch[0]) * batch[1].float().mean(), self.faults.get(batch_idx)
        if fault in ("transient", "kill", "hang") and not (met := Path(f"met-{batch_idx}")).exists():
            met.touch()
            if fault == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            if fault == "hang":
                time.sleep(1000)
            loss = loss * float("nan")
        return loss


def job():
    plan = json.loads(Path("plan.json").read_text())
    faults = {int(batch): kind for batch, kind in plan["faults"].items()}
    sw.seed_everything(0)
    model = Unlucky(context=CONTEXT)
    model.faults = faults
    flags = {"accumulate_grad_batches": example["ACCUMULATE"], "gradient_clip_val": 1.0, "enable_progress_bar": False}
    trainer = sw.Trainer(max_epochs=1, logger=False, enable_checkpointing=False, enable_model_summary=False, **flags)
    for batch in plan["skipped"]:
        trainer.skip_batch(*batch)
    with open("trace.jsonl", "a", buffering=1) as trace:

        def note(event):
            loss = float(event.outputs["loss"]) * example["ACCUMULATE"]
            print(json.dumps([os.getpid(), time.monotonic(), event.batch_idx, loss]), file=trace)

        trainer.on("train_batch.processed", note)
        trainer.fit(model, DataLoader(Passages(plan["batches"], faults), BATCH_SIZE))
    torch.save({"weights": model.state_dict(), "skipped": trainer.skipped_batches}, "outcome.pt")


def run(folder, launcher, batches, faults, skipped=()):
    """The outcome, the seconds in training, and the loss that each batch had the last time."""
    folder.mkdir()
    (folder / "plan.json").write_text(json.dumps({"batches": batches, "faults": faults, "skipped": skipped}))
    variables = {"STEPWELL_STATE_DIR": str(folder / "state"), "STEPWELL_SAVE_EVERY": str(SAVE_EVERY_SECONDS)}
    command = [sys.executable, *launcher, __file__]
    done = subprocess.run(command, cwd=folder, env={**os.environ, **variables}, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr[-4000:])
    rows = [json.loads(line) for line in (folder / "trace.jsonl").read_text().splitlines()]
    times = [[row[1] for row in rows if row[0] == pid] for pid in {row[0] for row in rows}]
    seconds = sum(each[-1] - each[0] for each in times)
    return torch.load(folder / "outcome.pt"), seconds, {row[2]: row[3] for row in rows}, len(rows)


def plot(path, healed, unhealed, faults):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 3.2), layout="constrained")
    axes = figure.subplots()
    axes.plot(list(healed), list(healed.values()), linewidth=0.7, label="with --heal --restarts")
    axes.plot(list(unhealed), list(unhealed.values()), linewidth=0.7, color="tab:red", label="without, until it is NaN")
    last = max(batch for batch, loss in unhealed.items() if loss == loss)
    axes.plot([last], [unhealed[last]], "x", color="tab:red", markersize=10)
    axes.plot(list(faults), [1.05] * len(faults), "^", color="black", markersize=5, label="a fault")
    axes.set(xlabel="batch", ylabel="training loss", ylim=(1, 5))
    axes.legend(frameon=False)
    figure.savefig(path, dpi=110)


def mixed(seed, batches=3000, picture=None):
    chance, kinds = random.Random(seed), [kind for kind, count in FAULTS.items() for _ in range(count)]
    chance.shuffle(kinds)
    gap = batches // (len(kinds) + 2)
    faults = {gap * (number + 2) - chance.randrange(gap // 2): kind for number, kind in enumerate(kinds)}
    launcher = ["-m", "stepwell", "run", "--heal", "--restarts", "10", "--watchdog", str(HANG_SECONDS)]
    with tempfile.TemporaryDirectory() as root:
        healed, spent, losses, trained = run(Path(root, "healed"), launcher, batches, faults)
        clean, needed, _, useful = run(Path(root, "clean"), [], batches, {}, healed["skipped"])
        torch.testing.assert_close(healed["weights"], clean["weights"], rtol=0, atol=0)
        skipped = [index for _, index in healed["skipped"]]
        bad = [batch for batch, kind in faults.items() if kind in ("poisoned", "spike", "corrupt")]
        print(f"{len(faults)} faults, and the bits of a clean run that skips {skipped}; the bad batches are {bad}")
        print(f"useful work: {needed / spent:.0%} of {spent:.0f} s, and {useful / trained:.0%} of {trained} batches")
        if picture is not None:
            in_the_numbers = {batch: kind for batch, kind in faults.items() if kind not in ("corrupt", "kill", "hang")}
            unhealed = run(Path(root, "unhealed"), [], batches, in_the_numbers)[2]
            plot(picture, {batch: loss for batch, loss in losses.items() if batch not in skipped}, unhealed, faults)


if __name__ == "__main__":
    job()
