"""FSDP computes what one process does with a larger batch, and never waits for a rank that won't come."""

import subprocess
import sys
import warnings
from functools import cache

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

import stepwell as sw
from stepwell.distributed import FSDP
from stepwell.distributed.fsdp import units
from stepwell.strategies import LossScaling
from tests.distributed.ranks import be_impatient, rank, results_of
from tests.distributed.sharded import Block, Stack, built, in_a_folder, samples, trainer_for_ranks, whole, world_size
from tests.models import Regressor, quiet_trainer


class Tied(Stack):
    def __init__(self):
        super().__init__()
        self.blocks.append(Block())
        self.blocks[2].up.weight = self.blocks[1].up.weight


class SelfSharded(Stack):
    def configure_model(self):
        if world_size() > 1:
            from torch.distributed.fsdp import fully_shard

            for each in (*self.blocks, self):
                fully_shard(each, mesh=self.trainer.strategy.mesh)


class TwoOptimizers(Stack):
    def training_step(self, batch, batch_idx, optimizer_idx):
        return self.loss(batch)

    def configure_optimizers(self):
        first = [self.gain, *self.blocks[0].parameters()]
        second = [*self.blocks[1].parameters(), *self.layer.parameters()]
        return [torch.optim.SGD(each, lr=0.1, momentum=0.9) for each in (first, second)]


class Manual(TwoOptimizers):
    automatic_optimization = False

    def training_step(self, batch, batch_idx):
        for optimizer in self.optimizers():
            with optimizer.toggle_model():
                self.manual_backward(nn.functional.mse_loss(self(batch[0]) * self.blocks[0](batch[0])[:, :2], batch[1]))
            if batch_idx % 2:
                self.clip_gradients(optimizer, 0.5)
                optimizer.step()
                optimizer.zero_grad()


class Skipping(Stack):
    def training_step(self, batch, batch_idx):
        if batch_idx == 0:
            return None
        loss = self.loss(batch)
        return None if batch_idx == 2 and self.global_rank == world_size() - 1 else loss


class Overflowing(Stack):
    """One number of one gradient overflows, and so only one rank's shard shows it."""

    def training_step(self, batch, batch_idx):
        if batch_idx == 1:
            hook = self.layer.bias.register_hook(lambda grad: (hook.remove(), grad / torch.tensor([1.0, 0.0]))[1])
        return self.loss(batch)


class Thawing(Stack):
    def on_train_batch_start(self, batch, batch_idx):
        for each in (self.blocks[0], self.layer):
            each.requires_grad_(self.global_step > 2)


class LogsANorm(Stack):
    def on_train_epoch_end(self):
        self.log("norm", self.blocks[0].up.weight.norm())

    def on_train_end(self):
        weight = whole(self.state_dict())["blocks.0.up.weight"]
        torch.testing.assert_close(self.trainer.callback_metrics["norm"], weight.norm())


class Summarized(Stack):
    example_input_array = torch.ones(1, 4)


CASES = {
    "blocks": (Stack, {}),
    "no units": (Regressor, {}),
    "by class, nested, kept gathered": (Stack, {"fsdp": {"shard": (Block, nn.Linear), "reshard_after_forward": False}}),
    "tied weights": (Tied, {}),
    "sharded by the user": (SelfSharded, {"fsdp": {"shard": None}}),
    "accumulation": (Stack, {"accumulate_grad_batches": 3}),
    "clipping by norm": (Stack, {"gradient_clip_val": 0.1}),
    "clipping by value": (Stack, {"gradient_clip_val": 0.02, "gradient_clip_algorithm": "value"}),
    "two optimizers": (TwoOptimizers, {}),
    "manual optimization": (Manual, {}),
    "skipped batches": (Skipping, {}),
    "no comparing": (Stack, {"fsdp": {"compare_steps": False}, "accumulate_grad_batches": 3}),
    "no comparing, manual": (Manual, {"fsdp": {"compare_steps": False}}),
    "reading sharded values": (LogsANorm, {"terminate_on_nan": True}),
    "thawing": (Thawing, {}),
    "a summary's forward pass": (Summarized, {"enable_model_summary": True}),
    "float64": (Stack, {"precision": 64}),
    "bfloat16": (Stack, {"precision": "bf16-mixed"}),
    "loss scaling": (Overflowing, {"precision": "16-mixed", "gradient_clip_val": 1.0}),
}


def train(name, **more):
    kind, flags = CASES[name]
    scaling = LossScaling(init_scale=64.0) if flags.get("precision") == "16-mixed" else None
    module, trainer = built(kind), trainer_for_ranks(**{"max_epochs": 1, "plugins": scaling, **flags, **more})
    # One rank has no validation batch, and the training after it must still gather the same weights on both.
    trainer.val_check_interval = 2
    trainer.fit(module, samples(16, 4 // world_size()), samples(1, 1))
    return whole(module.state_dict()), trainer.global_step, scaling and scaling.scale


class Generating(Stack):
    """How often it calls which block depends on the sample."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def predict_step(self, batch, batch_idx, dataloader_idx=0):
        hidden = self.gain * batch[0]
        for _ in range(int(hidden[0, 0].abs() * 3)):
            hidden = self.blocks[int(hidden[0, 1] > 0)](hidden)
        return self.layer(hidden)

    def test_step(self, batch, batch_idx, dataloader_idx=0):
        self.seen += batch[0][:, 0].tolist()
        self.log("loss", self.loss(batch), sync_dist=True)


class Stream(IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


def evaluate():
    """Tests, trains, and evaluates again with the same module."""
    module, trainer = built(Generating), trainer_for_ranks({"shard": (Block, nn.Linear)}, max_epochs=1, precision=64)
    before = trainer.test(module, samples(1, 2), verbose=False)
    trainer.fit(module, samples(12, 6 // world_size()), samples(2, 1))
    module.seen.clear()
    after = trainer.test(module, [samples(7, 2), samples(2, 1)], verbose=False)
    items = list(samples(5, 1).dataset)
    own = items if world_size() == 1 else [items[:4], [], items[4:]][rank()]
    stream = trainer.predict(module, DataLoader(Stream(own), batch_size=1))
    with torch.no_grad():
        called = module(torch.ones(1, 4, dtype=torch.float64))
    return {"metrics": before + after, "seen": module.seen, "stream": stream, "called": called}


def local_sizes():
    torch.manual_seed(rank())
    module, trainer = Stack(), trainer_for_ranks(max_epochs=1)
    initial = whole(module.state_dict())
    trainer.validate(module, verbose=False)
    placed = whole(module.state_dict())
    trainer.fit(module)
    moments = [each["momentum_buffer"] for each in trainer.optimizers[0].state.values()]
    sizes = [sum(each.to_local().numel() for each in tensors) for tensors in (module.parameters(), moments)]
    return initial, placed, sizes, type(module), trainer.inference_mode


class ReturnsEarly(Stack):
    def training_step(self, batch, batch_idx):
        return None if (batch_idx, self.global_rank) == (1, 1) else self.loss(batch)


class Branching(Stack):
    def training_step(self, batch, batch_idx):
        return self.blocks[self.global_rank](batch[0]).sum()


class Growing(Stack):
    def setup(self, stage):
        self.layer = nn.Linear(4, 2)


class Scalar(Stack):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.tensor(1.0))


class EarlyOptimizer(Stack):
    def __init__(self):
        super().__init__()
        self.made = super().configure_optimizers()

    def configure_optimizers(self):
        return self.made


class BareBackward(Regressor):
    automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.loss(batch).backward()
        self.optimizers().step()


MISTAKES = {
    ReturnsEarly: "training_step returned None on rank 1 before it had called the layers",
    Branching: "Ranks 0 and 1 have called different layers",
    Scalar: "FSDP can't shard the parameter gain",
    EarlyOptimizer: "Make the optimizer in configure_optimizers",
    BareBackward: "Call self.manual_backward(loss)",
    Growing: "The parameter layer.weight isn't sharded",
    "again": "Build the module anew",
}


def error_of(module):
    try:
        trainer_for_ranks(max_epochs=1).fit(module)
        trainer_for_ranks().test(module)
    except (sw.MisconfigurationException, sw.DeadlockDetectedException) as error:
        return str(error)


QUICK = (
    "tied weights",
    "reading sharded values",
    "clipping by norm",
    "manual optimization",
    "loss scaling",
    ReturnsEarly,
)


def on_two_ranks(quick):
    from torch.distributed.fsdp import MixedPrecisionPolicy

    found = {name: train(name) for name in CASES if (name in QUICK) == quick}
    if not quick:
        policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
        found.update(policy=train("bfloat16", fsdp={"mp_policy": policy}), sizes=local_sizes())
    be_impatient()
    module = None
    for kind in (each for each in MISTAKES if (each in QUICK) == quick):
        module = module if kind == "again" else kind()
        found[kind] = error_of(module)
    return found


@pytest.fixture(scope="module")
def launched(tmp_path_factory):
    return cache(lambda quick: in_a_folder(tmp_path_factory, on_two_ranks, quick)[1])


@pytest.fixture
def two_ranks(launched, request):
    return launched(request.node.get_closest_marker("slow") is None)


def marked(cases):
    return [pytest.param(each, marks=() if each in QUICK else pytest.mark.slow) for each in cases]


@pytest.mark.parametrize("name", marked(CASES))
def test_two_ranks_match_one_process_with_twice_the_batch(two_ranks, name):
    weights, *counts = train(name)
    tolerance = {"bfloat16": 2e-2, "loss scaling": 2e-3, "float64": 1e-12}.get(name, 1e-5)
    for found in two_ranks:
        torch.testing.assert_close(found[name][0], weights, atol=tolerance, rtol=0)
        assert list(found[name][1:]) == counts
    assert name != "loss scaling" or counts[1] == 32.0


@pytest.mark.slow
def test_weights_that_are_gathered_in_bfloat16_are_updated_in_float32(two_ranks):
    torch.testing.assert_close(two_ranks[0]["policy"][0], train("blocks")[0], atol=2e-2, rtol=0)


@pytest.mark.slow
def test_ranks_keep_slices_of_rank_zeros_module_and_of_the_optimizers_state(two_ranks):
    (initial, placed, first, kind, inference_mode), (_, _, second, *_) = (each["sizes"] for each in two_ranks)
    total = sum(each.numel() for each in Stack().parameters())
    torch.testing.assert_close(placed, initial, atol=0, rtol=0)
    assert [first[0] + second[0], first[1] + second[1]] == [total, total]
    assert first[0] < 0.6 * total
    assert kind is Stack and inference_mode


@pytest.mark.parametrize("kind", marked(MISTAKES))
def test_a_mistake_ends_all_ranks_with_its_reason(two_ranks, kind):
    assert all(MISTAKES[kind] in found[kind] for found in two_ranks)


def evaluate_quietly():
    warnings.filterwarnings("ignore", "The predict loader 0 is empty")
    return evaluate()


def test_evaluation_sees_each_sample_once_however_the_ranks_differ():
    ranks, alone = results_of(evaluate_quietly, 3), evaluate()
    assert sorted(each for found in ranks for each in found["seen"]) == sorted(alone["seen"])
    torch.testing.assert_close([each for found in ranks for each in found["stream"]], alone["stream"])
    for found in ranks:
        assert found["metrics"] == [pytest.approx(each) for each in alone["metrics"]]
        torch.testing.assert_close(found["called"], alone["called"])


def waits_and_exchanges(kind, **fsdp):
    """In the batch after the first: how often gathering waits for all computing, and the exchanges of objects."""
    from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState

    trainer, seen = trainer_for_ranks({"shard": nn.Linear, **fsdp}, max_steps=9, max_epochs=1), []

    def noting(plain, note):
        def noted(self, *args):
            if trainer.fit_loop.batch_idx == 1 and trainer.machine("train_batch").is_open:
                seen.append(note(self, *args))
            return plain(self, *args)

        return noted

    with pytest.MonkeyPatch.context() as patch:
        begins = noting(FSDPState._root_pre_forward, lambda state, *_: state._state_ctx.iter_forward_root is None)
        patch.setattr(FSDPState, "_root_pre_forward", begins)
        patch.setattr(FSDP, "exchange", noting(FSDP.exchange, lambda _, value, label: label))
        trainer.on("optimizer_step.processed", lambda _: trainer.fit_loop.batch_idx == 1 and seen.append("update"))
        trainer.fit(built(kind), samples(12, 2))
    return ["wait" if each is True else each for each in seen if each]


class SkipsLate(Stack):
    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        return None if batch_idx == 0 or (batch_idx, self.global_rank) == (2, 1) else loss


def overlap():
    found = [waits_and_exchanges(Stack), waits_and_exchanges(Manual, compare_steps=False)]
    be_impatient()
    for kind, message in {
        SkipsLate: "None on rank 1, and the other ranks have gone on",
        Branching: "different",
    }.items():
        trainer = trainer_for_ranks({"compare_steps": False}, max_epochs=1)
        with pytest.raises(sw.DeadlockDetectedException, match=message):
            trainer.fit(kind(), samples(12, 2))
    return found


def test_gathering_waits_for_computing_as_a_pass_begins_and_not_for_each_unit():
    for automatic, manual in results_of(overlap, 2):
        # Once for the root's weights and once for the first unit, of the six calls of units in a pass.
        assert automatic == ["wait", "wait", "the end of training_step", "update"]
        assert manual == 2 * ["wait", "wait", "update"]


def chosen(module, rule):
    names = {layer: name for name, layer in module.named_modules()}
    return [names[each] for each in units.choose(module, units.checked(rule), lambda _: False)]


def test_units_are_large_blocks_or_what_the_user_names():
    layer = nn.TransformerEncoderLayer(128, 2, batch_first=True)
    model = nn.Sequential(nn.Linear(4, 128), nn.TransformerEncoder(layer, 2))
    assert chosen(model, None) == ["1.layers.0", "1.layers.1", "1"]
    assert chosen(Stack(), None) == []
    assert chosen(Stack(), [Block]) == ["blocks.0", "blocks.1"]
    assert chosen(Stack(), lambda each: getattr(each, "out_features", 0) == 5) == ["blocks.0.up", "blocks.1.up"]
    assert chosen(Tied(), Block) == ["blocks.0"]


@pytest.mark.parametrize(
    "option",
    [
        {"shard": "Block"},
        {"shard": -1},
        {"shard": [int]},
        {"reshard_after_forward": 2},
        {"mp_policy": "bf16"},
        {"compare_steps": 0},
    ],
)
def test_a_bad_option_is_refused(option):
    with pytest.raises(sw.MisconfigurationException, match=next(iter(option))):
        FSDP(**option)


def test_one_process_shards_nothing():
    module = Stack()
    trainer_for_ranks(strategy=FSDP(shard=1), devices=1).fit(module)
    assert all(type(each) is nn.Parameter for each in module.parameters())


@pytest.mark.slow
def test_choosing_fsdp_does_not_import_it():
    script = (
        "import sys, stepwell; trainer = stepwell.Trainer(strategy='fsdp', devices=2, accelerator='cpu');"
        "print(type(trainer.strategy).__name__, 'torch.distributed.fsdp' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["FSDP", "False"]


def _with_the_streams_of_torch_2_6():
    del torch.cpu.Stream.record_event
    with pytest.raises(sw.MisconfigurationException, match="FSDP doesn't run on the CPU"):
        quiet_trainer(accelerator="cpu", devices=2, strategy="fsdp").fit(Regressor())
    return True


def test_a_torch_that_cannot_shard_on_the_cpu_is_named():
    assert results_of(_with_the_streams_of_torch_2_6, 2) == [True, True]
