"""The rows on the two examples, cut short. Set-up, validation, saving and teardown are all inside the timings."""

import statistics
import sys
import time
from functools import partial
from pathlib import Path
from typing import NamedTuple

import by_hand
import torch
from measure import at_most, heading, line, ratio, scratch, spread, take_turns
from torch.utils.data import DataLoader

sys.path.append(str(Path(__file__).parent.parent / "examples"))


def prepared(model_class, megabytes):
    """A frozen parameter makes the checkpoint large, and leaves the step as it is."""
    torch.manual_seed(0)
    model = model_class()
    if megabytes:
        model.ballast = torch.nn.Parameter(torch.ones(megabytes * 250_000), requires_grad=False)
    return model


def fit(model, data, folder, save_every, **flags):
    """Returns how long training stood still for each of the saves that `save_every` asks for."""
    import stepwell as sw

    if save_every:
        flags["callbacks"] = [sw.callbacks.ModelCheckpoint(every_n_train_steps=save_every)]
    trainer, pauses = sw.Trainer(accelerator="cpu", default_root_dir=folder, **flags), []
    save = trainer.checkpoint_connector.save

    def timed_save(*args, **kwargs):
        began = time.perf_counter()
        save(*args, **kwargs)
        pauses.append(time.perf_counter() - began)

    trainer.checkpoint_connector.save = timed_save
    trainer.fit(model, **data, ckpt_path="auto")
    return pauses


def digits(with_stepwell, epochs, megabytes=0, save_every=None):
    """The model, and a function that trains it in a folder."""
    import digits as example

    model, data = prepared(example.Classifier, megabytes), example.Digits()
    if not with_stepwell:
        return model, partial(by_hand.digits, model, data, epochs, save_every=save_every)
    callbacks = [
        example.EarlyStopping("val_loss", patience=15),
        example.ModelCheckpoint(monitor="val_loss", save_last=True),
    ]
    return model, partial(
        fit, model, {"datamodule": data}, save_every=save_every, max_epochs=epochs, callbacks=callbacks
    )


def transformer(with_stepwell, updates, megabytes=0, save_every=None):
    import char_transformer as example

    model, codes = prepared(example.CharTransformer, megabytes), example.encode(example.TEXT)
    held_out = len(codes) // 20
    training = example.RandomPassages(codes[:-held_out], 65, batch_size=16)
    # The example validates once in 250 updates, so a shorter run gets as much less to validate on.
    passages = codes[-held_out:].unfold(0, 65, 65)
    validation = DataLoader(passages[: max(1, len(passages) * updates // 250)], batch_size=64)
    if not with_stepwell:
        return model, partial(by_hand.transformer, model, training, validation, updates, save_every=save_every)
    data = {"train_dataloaders": training, "val_dataloaders": validation}
    flags = {"val_check_interval": 2 * updates, "accumulate_grad_batches": 2, "gradient_clip_val": 1.0}
    return model, partial(fit, model, data, save_every=save_every, max_steps=updates, **flags)


class Turn(NamedTuple):
    seconds: float
    pauses: list[float]
    weights: torch.Tensor


def turn(example, *arguments) -> Turn:
    model, train = example(*arguments)
    with scratch() as folder:
        began = time.perf_counter()
        pauses = train(folder)
        seconds = time.perf_counter() - began
    return Turn(
        seconds, pauses, torch.cat([each.detach().flatten() for each in model.parameters() if each.requires_grad])
    )


def compare(example, rounds, *sizes):
    contenders = {"hand": partial(turn, example, False), "Stepwell": partial(turn, example, True)}
    for contender in contenders.values():
        contender(1)
    hand, ours = take_turns({name: partial(each, *sizes) for name, each in contenders.items()}, rounds).values()
    if not torch.equal(hand[-1].weights, ours[-1].weights):
        raise SystemExit(f"{example.__name__}: Stepwell and the hand-written loop ended on different weights.")
    seconds = [each.seconds for each in hand]
    line(f"{example.__name__}, by hand", f"{statistics.median(seconds):.2f} s")
    return ratio([each.seconds for each in ours], seconds), hand, ours


def examples(options) -> None:
    rounds = options.rounds or 14
    epochs, updates = (1, 2) if options.smoke else (10, 30)
    heading(f"The examples, for {epochs} epochs and {updates} updates: {rounds} rounds, set-up inside")
    for example, length in ((digits, epochs), (transformer, updates)):
        found, _, _ = compare(example, rounds, length)
        line(f"{example.__name__}, Stepwell", found.text(), at_most(found, 1.05))


def long_run(options) -> None:
    """The transformer from its start to its first validation, over which set-up and the one save weigh less."""
    rounds, updates = options.rounds or 6, 2 if options.smoke else 250
    heading(f"The transformer example, for {updates} updates: {rounds} rounds, set-up inside")
    found, _, _ = compare(transformer, rounds, updates)
    line("transformer, Stepwell", found.text(), at_most(found, 1.05))


def checkpoints(options) -> None:
    rounds, megabytes = options.rounds or 3, 1 if options.smoke else 400
    runs = ((digits, 1, 20), (transformer, 3, 2)) if options.smoke else ((digits, 15, 150), (transformer, 74, 25))
    heading(
        f"The examples with two saves of {megabytes} MB, against torch.save and fsync: {rounds} rounds, set-up inside"
    )
    for example, length, save_every in runs:
        found, hand, ours = compare(example, rounds, length, megabytes, save_every)
        line(f"{example.__name__}, Stepwell", found.text(), ("under 1.00×", found.median < 1))
        for name, turns in (("by hand", hand), ("Stepwell", ours)):
            pauses = [pause * 1e3 for each in turns for pause in each.pauses]
            line(f"  pause per save, {name}", f"{spread(pauses).text(' ms', 0)}, {len(pauses)} saves")
