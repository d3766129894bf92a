"""Ranks that go back when one of them asks end with the bits of a job that never did."""

from pathlib import Path

import pytest
import torch

import stepwell as sw
from stepwell.callbacks import ModelCheckpoint
from stepwell.distributed import FSDP
from tests.distributed.ranks import be_impatient, ddp_flags, rank, results_of, run_ranks
from tests.distributed.sharded import Stack, built, same_bits, samples, trainer_for_ranks, whole, world_size
from tests.distributed.test_resume import Wide, WideManual
from tests.models import Regressor, boom, quiet_trainer
from tests.recovery.runs import Setup, differences
from tests.recovery.test_rewind import at_signal
from tests.torch_versions import needs_fsdp_on_the_cpu

WINDOW = {"accumulate_grad_batches": 2, "val_check_interval": 1}
SETUPS = {
    "plain": {},
    "window": {"flags": WINDOW},
    "two optimizers": {"optimizers": 2},
    "workers": {"data": "workers"},
    "manual": {"module": WideManual},
    "stream": {"data": "stream", "flags": {"accumulate_grad_batches": 2, "limit_train_batches": 3}},
}
STRATEGIES = ["ddp", pytest.param("fsdp", marks=needs_fsdp_on_the_cpu)]


class Shardable:
    """FSDP replaces the parameters that `Net` has listed."""

    def configure_optimizers(self):
        self.parts = [list(part.parameters()) for part in ([self] if len(self.parts) == 1 else [self.body, self.head])]
        return super().configure_optimizers()


def build(strategy, name, **flags):
    """A trainer, and a function that fits and returns this rank's outcome."""
    options = {"module": Wide, **SETUPS[name]}
    flags = ddp_flags(inspector=False, watchdog=False, auto_save=False, **options.get("flags", {}), **flags)
    flags["strategy"] = FSDP(shard=torch.nn.Linear) if strategy == "fsdp" else "ddp"
    module = type("Module", (Shardable, options["module"]), {})
    trainer, fit = Setup(**{**options, "module": module, "flags": flags}).build("run", seed=rank())
    return trainer, lambda: torch.utils._pytree.tree_map(lambda each: getattr(each, "_local_tensor", each), fit())


def signals_of(trainer, action):
    """Those that all ranks hear, so that a count means the same place on each."""
    heard = []

    def note(event):
        uneven = trainer.validating and not event.name.startswith("validation.")
        left = event.state in ("failed", "suspended")
        if trainer.machine(event.machine).resumable and not (trainer.sanity_checking or uneven or left):
            heard.append(event.name)
            action(len(heard) - 1)

    trainer.on("*", note, durable=True)
    return heard


def going_back(strategy, name, stride):
    """The pairs of signals, from one of which a single rank went back to the other, that led to other bits."""
    trainer, fit = build(strategy, name)
    signals = signals_of(trainer, bool)
    expected, wrong = fit(), {}
    for number, place in enumerate([*range(stride, len(signals), stride), len(signals) - 1]):
        trainer, fit = build(strategy, name)
        to, points, arrivals = (number * 37 + 29) % place, [], []

        def act(at, trainer=trainer, points=points, to=to, place=place, number=number):
            if at == to:
                points.append(trainer.capture())
            if at == place and rank() == number % world_size() and not points[0].torn:
                trainer.rewind(points[0])

        signals_of(trainer, act)
        trainer.on("rewound", lambda event, arrivals=arrivals: arrivals.append(event.point))
        different = differences(fit(), expected)
        if different or arrivals != points * (not points[0].torn):
            wrong[place, signals[place], to, signals[to]] = different
    return wrong


def failing(strategy, name, stride):
    """The signals at which a failure of one rank, with a rewind in its place, led to other bits."""
    trainer, fit = build(strategy, name)
    signals = at_signal(trainer, -1, None)
    expected, wrong = fit(), {}
    last = min(trainer.strategy.exchange(len(signals), "signals")) - 1
    for number, place in enumerate(range(stride // 2, last, stride)):
        trainer, fit = build(strategy, name)
        points, failures = [], []
        trainer.on("train.started", lambda event, points=points: points.append(event.trainer.capture()), once=True)
        if failer := rank() == number % world_size():
            at_signal(trainer, place, boom)

        # From the backward pass on, the others can update without this rank.
        early = signals[place].startswith(("fetch", "forward", "zero_grad", "backward.ready", "validation_batch"))

        def undo(event, points=points, failures=failures, to_a_point=not early):
            failures.append(event.name)
            event.trainer.rewind(*points[:to_a_point])

        trainer.on("*.failed", undo)
        if (different := differences(fit(), expected)) or len(failures) != failer:
            wrong[place, signals[place]] = different, failures
    return wrong


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize("sweep", [going_back, failing])
@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("name", SETUPS)
def test_from_a_spread_of_signals(name, strategy, sweep):
    size = 3 if name in ("window", "two optimizers") else 2
    assert results_of(sweep, size, strategy, name, 67, timeout=500) == [{}] * size


def stack(strategy, prepare=bool, train=None, **flags):
    """The whole weights and the skipped batches after two epochs of six batches."""
    flags = {"max_epochs": 2, "limit_val_batches": 0, "inspector": False, "watchdog": False, **flags}
    trainer = trainer_for_ranks(**flags, **({"strategy": "ddp"} if strategy == "ddp" else {}))
    prepare(trainer)
    module = built(Stack, 0.2)
    trainer.fit(module, train or samples(12 * world_size(), 2, shuffle=True))
    return {**whole(module.state_dict()), "skipped": torch.tensor(trainer.skipped_batches)}


def at_batch(trainer, signal, index, action, on_rank=None):
    if on_rank in (None, rank()):
        trainer.on(signal, lambda _: action(), when=lambda event: event.batch_idx == index, once=True)


def one_rank_fails(strategy):
    def failure_in(signal, skip):
        def prepare(trainer):
            at_batch(trainer, signal, 3, boom, on_rank=1)
            trainer.on("*.failed", lambda _: (skip and trainer.skip_batch(0, 3), trainer.rewind()))

        return stack(strategy, prepare)

    skipping = stack(strategy, lambda trainer: trainer.skip_batch(0, 3))
    return [
        same_bits(failure_in("fetch.started", True), skipping),
        same_bits(failure_in("forward.processed", False), stack(strategy)),
    ]


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_failure_of_one_rank_is_skipped_or_tried_again_while_the_other_waits_in_a_collective(strategy):
    assert results_of(one_rank_fails, 2, strategy) == [[True] * 2] * 2


def by_hand(batches, skipped):
    """Windows of two batches, on one process that has all ranks' samples."""
    module = built(Stack)
    optimizer = module.configure_optimizers()
    for index, batch in enumerate(batches):
        if index not in skipped:
            (module.loss(batch) / 2).backward()
        if index % 2 or index == len(batches) - 1:
            optimizer.step()
            optimizer.zero_grad()
    return module.state_dict()


class Overstated(list):
    def __len__(self):
        return super().__len__() + 3


def windows_without_a_last_batch(strategy):
    batches = list(samples(10 * world_size(), 2 * world_size()))
    own = Overstated([each[rank() :: world_size()] for each in batch] for batch in batches)
    flags = {"max_epochs": 1, "accumulate_grad_batches": 2, "limit_val_batches": 0}
    trainer = trainer_for_ranks(**flags, **({"strategy": "ddp"} if strategy == "ddp" else {}))
    if rank() == 1:
        trainer.skip_batch(0, 1)
    trainer.fit(module := built(Stack), own)
    torch.testing.assert_close(whole(module.state_dict()), dict(by_hand(batches, {1})))


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_window_that_ends_in_a_skip_or_with_the_loader_averages_the_gradients(strategy):
    results_of(windows_without_a_last_batch, 2, strategy)


def late_skips(strategy):
    found = []
    for window, index in ((1, 3), (3, 4)):

        def late(trainer, index=index):
            # The others are given the time to begin that batch.
            def skip():
                trainer.strategy.group.store.get(f"begun {trainer.strategy.run_id}")
                trainer.skip_batch(0, index)

            def tell():
                trainer.strategy.group.store.set(f"begun {trainer.strategy.run_id}", "yes")

            at_batch(trainer, "train_batch.completed", index - 1, skip, on_rank=1)
            at_batch(trainer, "train_batch.started", index, tell, on_rank=0)

        flags = {"accumulate_grad_batches": window}
        expected = stack(strategy, lambda trainer, index=index: trainer.skip_batch(0, index), **flags)
        found.append(same_bits(stack(strategy, late, **flags), expected))
    return found


@pytest.mark.slow
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_batch_that_the_others_have_begun_is_still_skipped_by_all(strategy):
    assert results_of(late_skips, 3, strategy) == [[True] * 2] * 3


def several_requests(strategy):
    arrivals = []

    def prepare(trainer):
        points = [None]
        at_batch(trainer, "train_batch.completed", 0, lambda: trainer.save_checkpoint("first.ckpt"))
        at_batch(trainer, "train_batch.completed", 1, lambda: points.append(trainer.capture()))
        at_batch(trainer, "train_batch.completed", 2, lambda: points.append(trainer.capture()))
        at_batch(trainer, "train_batch.completed", 3, lambda: trainer.rewind(points[rank() % 2 + 1]))
        at_batch(trainer, "train_batch.completed", 5, lambda: trainer.rewind("first.ckpt"), on_rank=1)
        trainer.on("rewound", lambda _: arrivals.append(trainer.global_step))

    return same_bits(stack(strategy, prepare), stack(strategy)), arrivals


@pytest.mark.parametrize("strategy", ["ddp", pytest.param("fsdp", marks=[needs_fsdp_on_the_cpu, pytest.mark.slow])])
def test_the_earliest_point_wins_and_a_path_serves_too(strategy):
    assert results_of(several_requests, 3, strategy) == [(True, [2, 1])] * 3


def kept_files(strategy):
    def run(folder, prepare):
        saver = ModelCheckpoint(folder, "{step}", every_n_train_steps=2, save_top_k=-1)
        stack(strategy, prepare, callbacks=[saver], enable_checkpointing=True, max_epochs=1)
        return {each.name: sw.load_checkpoint(each)["state_dict"] for each in Path(folder).glob("*.ckpt")}

    def prepare(trainer):
        points = []
        at_batch(trainer, "train_batch.completed", 0, lambda: points.append(trainer.capture()))
        at_batch(trainer, "fetch.started", 4, boom, on_rank=1)
        trainer.on("fetch.failed", lambda _: (trainer.skip_batch(0, 1), trainer.rewind(points[0])))

    found, expected = run("healed", prepare), run("told", lambda trainer: trainer.skip_batch(0, 1))
    return len(found), differences(found, expected)


@pytest.mark.slow
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_the_saves_after_a_rewind_are_those_of_a_job_that_never_went_back(strategy):
    assert results_of(kept_files, 2, strategy) == [(2, [])] * 2


def replaced_points():
    arrivals, kept = [], {}

    def prepare(trainer):
        at_batch(trainer, "train_batch.completed", 3, lambda: trainer.rewind(kept["point"]), on_rank=1)
        trainer.on("train_batch.completed", lambda _: kept.update(point=trainer.capture()))
        trainer.on("rewound", lambda _: arrivals.append(trainer.global_step))

    return same_bits(stack("ddp", prepare), stack("ddp")), arrivals


@pytest.mark.slow
def test_a_point_that_is_dropped_while_the_request_is_on_its_way_still_serves():
    assert results_of(replaced_points, 2) == [(True, [3])] * 2


def hopeless(case):
    be_impatient()

    def prepare(trainer):
        points = []
        if case == "lone point":
            at_batch(trainer, "train_batch.completed", 0, lambda: points.append(trainer.capture()), on_rank=1)
            at_batch(trainer, "train_batch.completed", 2, lambda: trainer.rewind(points[0]), on_rank=1)
        elif case == "no file":
            at_batch(trainer, "train_batch.completed", 2, lambda: trainer.rewind("missing.ckpt"), on_rank=1)
        elif case == "after the update":
            at_batch(trainer, "optimizer_step.started", 2, lambda: trainer.on("optimizer_loop.completed", boom), 1)
            trainer.on("train_batch.failed", lambda _: trainer.rewind())
        else:
            at_batch(trainer, "forward.started", 2, boom)
            if rank() == 1:
                trainer.on("*.failed", lambda _: trainer.rewind())

    stack("ddp", prepare)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "words"),
    [
        ("lone point", "rank 0 has none"),
        ("no file", "missing.ckpt"),
        ("after the update", "same step"),
        ("another fails", "Boom"),
    ],
)
def test_what_cannot_work_ends_all_ranks_with_the_reason(case, words):
    for raised in run_ranks(hopeless, 2, case, timeout=30):
        assert words in f"{raised.kind} {raised.message}"


class Healing(sw.Callback):
    def on_train_start(self, trainer, module):
        self.point = getattr(self, "point", None) or trainer.capture()

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        if trainer.global_rank == 1 and batch_idx == 1 and not trainer.skipped_batches:
            trainer.skip_batch(0, 1)
            trainer.rewind(self.point)


def undo_and_skip(event):
    event.trainer.skip_batch(0, event.batch_idx)
    event.trainer.rewind()


def fail_on_rank_1(event):
    if (event.trainer.global_rank, event.batch_idx) == (1, 3):
        boom()


@pytest.mark.slow
def test_the_caller_of_spawned_workers_learns_what_one_of_them_skipped():
    flags = {"accelerator": "cpu", "devices": 2, "strategy": "ddp_spawn", "max_epochs": 1, "limit_val_batches": 0}
    healed, told = quiet_trainer(callbacks=[Healing()], **flags), quiet_trainer(**flags)
    healed.on("forward.started", fail_on_rank_1)
    healed.on("forward.failed", undo_and_skip)
    told.skip_batch(0, 1)
    told.skip_batch(0, 3)
    for trainer in (healed, told):
        trainer.fit(built(Regressor), samples(16, 2))
    assert healed.skipped_batches == [(0, 1), (0, 3)]
    assert same_bits(healed.module.state_dict(), told.module.state_dict())
