"""How long a shuffled Hugging Face stream takes to resume, late in a pass and early."""

import argparse
import statistics
import time
from functools import partial
from operator import itemgetter

from measure import at_most, heading, line, ratio, scratch, take_turns
from resume import Idle
from torch.utils.data import DataLoader

import stepwell as sw
from stepwell.checkpoints import Checkpoints
from stepwell.recovery import Recovery

EARLY, BATCH_SIZE, SHARDS, WORKERS = 10, 4, 64, 2


def ids_of(examples: list) -> list:
    return list(map(itemgetter("id"), examples))


def first_batch(make_loader, folder: str, batch: int, expected: list) -> float:
    """The seconds from the call of `fit` until it has trained on one batch."""
    runtime, heard = sw.Runtime(max_steps=batch + 1, plugins=[Checkpoints(folder), Recovery()]), []
    runtime.on("train_batch.completed", lambda event: heard.append((time.perf_counter(), event.batch)))
    loader, began = make_loader(), time.perf_counter()
    runtime.fit(Idle(), loader, ckpt_path=f"{folder}/{batch}.ckpt")
    [(ended, found)] = heard
    if found != expected:
        raise SystemExit(f"The resume at batch {batch} got {found}, and the unbroken run {expected}.")
    return ended - began


def resuming(options: argparse.Namespace) -> None:
    import datasets

    late = 200 if options.smoke else 100_000
    heading(f"Resuming a shuffled Hugging Face stream of {SHARDS} shards, with {WORKERS} workers")
    table = datasets.Dataset.from_dict({"id": range(2 * late * BATCH_SIZE)})

    def make_loader() -> DataLoader:
        stream = table.to_iterable_dataset(SHARDS).shuffle(seed=0, buffer_size=1000)
        return DataLoader(stream, BATCH_SIZE, num_workers=WORKERS, collate_fn=ids_of)

    with scratch() as folder:
        runtime, batches = sw.Runtime(max_steps=late + 1, plugins=[connector := Checkpoints(folder), Recovery()]), {}

        def save(event) -> None:
            if event.batch_idx + 1 in (EARLY, late):
                connector.save(f"{folder}/{event.batch_idx + 1}.ckpt")
            if event.batch_idx in (EARLY, late):
                batches[event.batch_idx] = event.batch

        runtime.on("train_batch.completed", save)
        runtime.fit(Idle(), make_loader())
        contenders = {str(at): partial(first_batch, make_loader, folder, at, batches[at]) for at in (EARLY, late)}
        early, far = take_turns(contenders, options.rounds or 11).values()
    found = ratio(far, early)
    line(f"at batch {EARLY}", f"{statistics.median(early):.3f} s")
    line(f"at batch {late:,}, against that", found.text(digits=2), at_most(found, 2))
