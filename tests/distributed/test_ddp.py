"""DDP computes what one process does with a larger batch."""

import pickle
import threading
from functools import partial

import pytest
import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import stepwell as sw
from stepwell.distributed import DDP
from tests.distributed.ranks import ddp_flags, rank, results_of
from tests.models import Regressor, loader, quiet_trainer


class Deep(Regressor):
    def __init__(self):
        super().__init__()
        self.layer = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9, weight_decay=0.1)


class TwoOptimizers(Deep):
    def training_step(self, batch, batch_idx, optimizer_idx):
        return {"loss": self.loss(batch), "turn": optimizer_idx}

    def configure_optimizers(self):
        return [torch.optim.SGD(self.layer[at].parameters(), lr=0.1, momentum=0.9) for at in (0, 2)]


class Manual(TwoOptimizers):
    automatic_optimization = False

    def training_step(self, batch, batch_idx):
        for optimizer in self.optimizers():
            with optimizer.toggle_model(sync_grad=batch_idx % 2 == 1):
                self.manual_backward(self.loss(batch))
            if batch_idx % 2:
                optimizer.step()
                optimizer.zero_grad()


class Blocking(Deep):
    automatic_optimization = False

    def training_step(self, batch, batch_idx):
        with self.trainer.strategy.block_backward_sync():
            self.manual_backward(self.loss(batch))
        self.manual_backward(2 * self.loss(batch))
        self.optimizers().step()
        self.optimizers().zero_grad()


class AllSkip(Deep):
    def training_step(self, batch, batch_idx):
        return None if batch_idx == 1 else self.loss(batch)


class Thawing(Deep):
    def on_fit_start(self):
        self.layer[0].requires_grad_(False)

    def on_train_batch_start(self, batch, batch_idx):
        self.layer[0].requires_grad_(self.global_step > 2)


class Sparse(Regressor):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(2, 4, sparse=True)

    def forward(self, inputs):
        return self.layer(inputs + self.table((inputs[:, 0] > 0).long()))


class Recomputing:
    """Its middle layer is hidden from DDP's search, twice, and `idle` is truly unused."""

    def __init__(self):
        super().__init__()
        self.layer[1], self.idle = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, inputs):
        hidden = self.layer[0](inputs)
        for _ in range(2 if self.training else 0):
            hidden = checkpoint(self.layer[1], hidden, use_reentrant=True)
        return self.layer[2](hidden)

    def configure_optimizers(self):
        groups = [self.layer[:2].parameters(), [*self.layer[2].parameters(), *self.idle.parameters()]]
        return [torch.optim.SGD(each, lr=0.1, momentum=0.9, weight_decay=0.1) for each in groups]


class RecomputingInTurns(Recomputing, TwoOptimizers):
    def forward(self, inputs):
        return super().forward(inputs.requires_grad_())


class RecomputingManually(Recomputing, Deep):
    automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.zero_grad()
        self.manual_backward(self.loss(batch))
        for optimizer in self.optimizers():
            optimizer.step()


CASES = {
    "plain": (Deep, {}),
    "accumulating and clipped": (Deep, {"accumulate_grad_batches": 3, "gradient_clip_val": 0.1}),
    "two optimizers": (TwoOptimizers, {}),
    "two optimizers, accumulating": (TwoOptimizers, {"accumulate_grad_batches": 2}),
    "manual": (Manual, {}),
    "manual, with a backward pass that stays local": (Blocking, {}),
    "reentrant checkpointing, two optimizers": (RecomputingInTurns, {"accumulate_grad_batches": 2}),
    "reentrant checkpointing, manual": (RecomputingManually, {}),
    "all ranks skip": (AllSkip, {}),
    "a layer is unfrozen": (Thawing, {}),
    "sparse": (Sparse, {}),
    "double": (Deep, {"precision": 64}),
}


def train(kind, batch_size, seed=0, **flags):
    torch.manual_seed(seed)
    module = kind()
    quiet_trainer(enable_checkpointing=False, **flags).fit(module, loader(16 // batch_size, batch_size))
    return module.state_dict()


class Halved(Deep):
    """What two ranks come to if one of them skips batch 1."""

    def training_step(self, batch, batch_idx):
        return self.loss([each[::2] for each in batch]) / 2 if batch_idx == 1 else self.loss(batch)


class OneSkips(Deep):
    def training_step(self, batch, batch_idx):
        return None if (batch_idx, self.global_rank) == (1, 1) else self.loss(batch)


def count_averages():
    trainer, module, seen = quiet_trainer(**ddp_flags(max_epochs=1, accumulate_grad_batches=3)), Deep(), []

    def hook(state, bucket):
        seen.append(trainer.fit_loop.batch_idx)
        return allreduce_hook(state, bucket)

    def register(event):
        assert isinstance(trainer.model, DistributedDataParallel)
        assert trainer.model.module is module
        trainer.model.register_comm_hook(None, hook)

    trainer.on("train.started", register, this_run=True)
    trainer.fit(module, loader(14))
    assert trainer.model is module
    return seen, pickle.loads(pickle.dumps(trainer)).global_step


def use_collectives():
    trainer, found = quiet_trainer(**ddp_flags()), {}

    def use(event):
        strategy, own = trainer.strategy, torch.tensor([rank() + 1.0])
        with torch.inference_mode(False), torch.enable_grad():
            leaf = torch.tensor([rank() + 1.0], requires_grad=True)
            (event.module.all_gather(leaf, sync_grads=True) * (rank() + 1)).sum().backward()
        found.update(
            gathered=event.module.all_gather({"tensor": own, "number": rank()}),
            gradient=leaf.grad.item(),
            reduced=[strategy.reduce(own, reduce_op=name).item() for name in ("mean", "sum", "max")],
            large=strategy.exchange("x" * 1000 * rank(), "long"),
        )

    trainer.on("test.started", use)
    trainer.test(Regressor(), verbose=False)
    return found, trainer.strategy.broadcast(f"from {rank()}", src=1)


def on_two_ranks():
    threads = threading.enumerate()
    # Rank 1 builds other weights, and must be given rank 0's.
    weights = {name: train(kind, 2, seed=rank(), **ddp_flags(**flags)) for name, (kind, flags) in CASES.items()}
    for searching in (False, True):
        strategy = DDP(find_unused_parameters=searching)
        weights["one skips", searching] = train(OneSkips, 2, **ddp_flags(strategy=strategy))
    found = {"weights": weights, "averages": count_averages(), "collectives": use_collectives()}
    return {**found, "new threads": [each.name for each in threading.enumerate() if each not in threads]}


def test_two_ranks_match_one_process_with_twice_the_batch():
    ranks = results_of(on_two_ranks, 2)
    expected = {name: train(kind, 4, **flags) for name, (kind, flags) in CASES.items()}
    expected.update({("one skips", searching): train(Halved, 4) for searching in (False, True)})
    torch.testing.assert_close(ranks[0]["weights"], expected)
    torch.testing.assert_close(ranks[0]["weights"], ranks[1]["weights"], rtol=0, atol=0)
    for each in ranks:
        assert each["averages"] == ([2, 5, 6], 3)
        found, between_runs = each["collectives"]
        assert {name: value.tolist() for name, value in found["gathered"].items()} == {
            "tensor": [[1.0], [2.0]],
            "number": [0, 1],
        }
        assert (found["gradient"], found["reduced"], found["large"]) == (3.0, [1.5, 3.0, 2.0], ["", "x" * 1000])
        assert between_runs == "from 1"
        assert each["new threads"] == []


def on_gpus():
    return train(Deep, 2, **ddp_flags(accelerator="cuda"))


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="NCCL needs a device for each rank")
def test_two_gpus_match_one_process():
    torch.testing.assert_close(results_of(on_gpus, 2)[0], train(Deep, 4), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("options", [{"timeout": 60}, {"link_timeout": 0}, {"link_timeout": "16"}])
def test_bad_timeouts_are_refused(options):
    with pytest.raises(sw.MisconfigurationException, match=next(iter(options))):
        DDP(**options)


def _steps_until_one_rank_stops():
    trainer = quiet_trainer(max_epochs=50, enable_checkpointing=False, **ddp_flags())
    trainer.on("train_epoch.started", lambda _: setattr(trainer, "should_stop", rank() == 1))
    trainer.fit(Regressor())
    return trainer.global_step


def test_ranks_agree_through_torchs_store_without_libuv(monkeypatch):
    monkeypatch.setattr(torch.distributed, "TCPStore", partial(torch.distributed.TCPStore, use_libuv=False))
    first, second = results_of(_steps_until_one_rank_stops, 2)
    assert first == second <= 2
