"""The rows on a tiny step: `Linear(32, 2)` with SGD on a list of batches of 8.

A ratio is that of the whole call, from building the trainer to the return of `fit`. Every contender calls the same
`Work`, which reads the clock at each step, so the ratio of the steps alone is printed beside it.
"""

import gc
import logging
import statistics
import time
import warnings
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from measure import at_most, heading, line, ratio, scratch, spread, take_turns
from torch.nn.functional import mse_loss

import stepwell as sw

WARM_UP = 20


class Work:
    def __init__(self, steps: int) -> None:
        torch.manual_seed(0)
        self.layer = torch.nn.Linear(32, 2)
        self.optimizer = torch.optim.SGD(self.layer.parameters(), lr=0.01)
        self.batches = list(zip(torch.randn(steps, 8, 32), torch.randn(steps, 8, 2), strict=True))
        self.moments: list[float] = []

    def loss(self, batch):
        self.moments.append(time.perf_counter())
        inputs, targets = batch
        return mse_loss(self.layer(inputs), targets)


class Steps:
    """The methods of a module, for Stepwell's base class and for Lightning's."""

    def __init__(self, work: Work, logs: bool = False) -> None:
        super().__init__()
        self.work, self.layer, self.logs = work, work.layer, logs

    def training_step(self, batch, batch_idx):
        loss = self.work.loss(batch)
        if self.logs:
            self.log("loss", loss)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("loss", self.work.loss(batch))

    def configure_optimizers(self):
        return self.work.optimizer


class Tiny(Steps, sw.Module):
    pass


def train_by_hand(work, folder):
    optimizer = work.optimizer
    for batch in work.batches:
        loss = work.loss(batch)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


def train_runtime(work, folder):
    sw.Runtime(max_epochs=1).fit(Tiny(work), work.batches)


def train_trainer(work, folder):
    sw.Trainer(max_epochs=1, accelerator="cpu", default_root_dir=folder).fit(Tiny(work, logs=True), work.batches)


def train_ignite(work, folder):
    from ignite.engine import Engine

    def step(engine, batch):
        loss = work.loss(batch)
        work.optimizer.zero_grad()
        loss.backward()
        work.optimizer.step()
        return loss

    Engine(step).run(work.batches)


def train_accelerate(work, folder):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    work.layer, optimizer = accelerator.prepare(work.layer, work.optimizer)
    for batch in work.batches:
        loss = work.loss(batch)
        optimizer.zero_grad()
        accelerator.backward(loss)
        optimizer.step()


def lightning_pair(work, folder, bare):
    import lightning

    class Module(Steps, lightning.LightningModule):
        pass

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="lightning")
    trainer = lightning.Trainer(max_epochs=1, accelerator="cpu", default_root_dir=folder, barebones=bare)
    return trainer, Module(work, logs=not bare)


def train_lightning(work, folder, bare):
    trainer, module = lightning_pair(work, folder, bare)
    trainer.fit(module, Batches(work.batches))


class Batches:
    """Lightning takes a list for several loaders."""

    def __init__(self, batches):
        self.batches = batches

    def __len__(self):
        return len(self.batches)

    def __iter__(self):
        return iter(self.batches)


def validate_by_hand(work, folder):
    total = 0.0
    work.layer.eval()
    with torch.inference_mode():
        for batch in work.batches:
            total += work.loss(batch).item() * len(batch[0])
    return total / (8 * len(work.batches))


def validate_trainer(work, folder):
    trainer = sw.Trainer(accelerator="cpu", default_root_dir=folder)
    return trainer.validate(Tiny(work), Batches(work.batches))[0]["loss"]


def validate_ignite(work, folder):
    from ignite.engine import Engine
    from ignite.metrics import Average

    engine = Engine(lambda engine, batch: work.loss(batch))
    Average().attach(engine, "loss")
    work.layer.eval()
    with torch.inference_mode():
        return float(engine.run(work.batches).metrics["loss"])


def validate_lightning(work, folder):
    trainer, module = lightning_pair(work, folder, bare=False)
    return trainer.validate(module, Batches(work.batches))[0]["loss"]


class Turn(NamedTuple):
    whole: float
    steps: float
    outcome: torch.Tensor


def turn(contender: Callable, steps: int) -> Turn:
    work = Work(steps)
    with scratch() as folder:
        gc.collect(1)
        began = time.perf_counter()
        mean = contender(work, folder)
        whole = time.perf_counter() - began
    outcome = work.layer.weight.detach() if mean is None else torch.tensor(mean)
    return Turn(whole, work.moments[-1] - work.moments[0], outcome)


def compare(title: str, contenders: dict[str, Callable], limits: dict[str, float], steps: int, rounds: int) -> None:
    for contender in contenders.values():
        turn(contender, WARM_UP)
    turns = take_turns({name: partial(turn, each, steps) for name, each in contenders.items()}, rounds)
    times = {name: [each.whole for each in found] for name, found in turns.items()}
    hand, *others = contenders
    heading(f"{title}: {rounds} rounds of {steps} steps, set-up included")
    line(hand, f"{statistics.median(times[hand]) / steps * 1e6:.1f} µs a step")
    for name in others:
        found, expected = turns[name][-1].outcome, turns[hand][-1].outcome
        if not (torch.equal(found, expected) if found.ndim else torch.allclose(found, expected, rtol=1e-4)):
            raise SystemExit(f"{name} didn't do the same work as the hand-written loop: {found} isn't {expected}.")
        found = ratio(times[name], times[hand])
        targets = [at_most(found, limits[name])] if name in limits else []
        if name == "Stepwell Runtime" and "Ignite" in times:
            wins = sum(ours < theirs for ours, theirs in zip(times[name], times["Ignite"], strict=True))
            targets.append((f"faster than Ignite in every round ({wins} of {rounds})", wins == rounds))
        alone = ratio(*([each.steps for each in turns[who]] for who in (name, hand))).median
        around = statistics.median(each.whole - each.steps for each in turns[name])
        line(name, f"{found.text(digits=2)}; steps alone {alone:.2f}×, set-up {around * 1e3:.0f} ms", *targets)


def training(options) -> None:
    contenders = {
        "hand-written loop": train_by_hand,
        "Stepwell Runtime": train_runtime,
        "Stepwell Trainer, one self.log": train_trainer,
    }
    if not options.alone:
        contenders |= {
            "Ignite": train_ignite,
            "Accelerate": train_accelerate,
            "Lightning, barebones": partial(train_lightning, bare=True),
            "Lightning, defaults, one self.log": partial(train_lightning, bare=False),
        }
    limits = {"Stepwell Runtime": 1.15, "Stepwell Trainer, one self.log": 1.45}
    compare("Tiny training step", contenders, limits, 5 if options.smoke else 2000, options.rounds or 14)


def validation(options) -> None:
    contenders = {"hand-written loop": validate_by_hand, "Stepwell Trainer, one self.log": validate_trainer}
    if not options.alone:
        contenders |= {"Ignite, one Average": validate_ignite, "Lightning, defaults, one self.log": validate_lightning}
    limits = {"Stepwell Trainer, one self.log": 1.5}
    compare("Tiny validation step", contenders, limits, 5 if options.smoke else 2000, options.rounds or 12)


class Idle(sw.Module):
    """Does no work, since a microsecond would be lost in the noise of a real step."""

    def __init__(self) -> None:
        super().__init__()
        self.moments: list[float] = []

    def validation_step(self, batch, batch_idx):
        self.moments.append(time.perf_counter())


def nothing(event):
    pass


def idle_step(handlers: int, steps: int) -> float:
    runtime, module = sw.Runtime(), Idle()
    for index in range(handlers):
        runtime.on("validation_batch.completed", nothing, name=f"nothing {index}")
    runtime.validate(module, Batches([torch.zeros(1)] * (WARM_UP + steps + 1)))
    return (module.moments[-1] - module.moments[WARM_UP]) / steps


def body(steps: int) -> float:
    began = time.perf_counter()
    for _ in range(steps):
        nothing(None)
    return (time.perf_counter() - began) / steps


def handler(options) -> None:
    steps, rounds = 5 if options.smoke else 300, options.rounds or 200
    contenders = {str(count): partial(idle_step, count, steps) for count in range(3)}
    times = take_turns({**contenders, "body": partial(body, steps)}, rounds)
    heading(f"One more handler on a batch signal, beyond its body: {rounds} rounds of {steps} empty steps")
    for name, more, fewer in (("as the signal's first", "1", "0"), ("beside another", "2", "1")):
        rows = zip(times[more], times[fewer], times["body"], strict=True)
        found = spread([(one - other - own) * 1e6 for one, other, own in rows])
        line(name, found.text(" µs", 2), ("under 1 µs", found.median < 1))
