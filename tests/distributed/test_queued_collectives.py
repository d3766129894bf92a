"""NCCL only queues a collective, and an aborted one raises nothing. Here gloo is made to behave so."""

from contextlib import suppress
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import stepwell as sw
from stepwell.distributed.sync import receipts
from tests.distributed.ranks import be_impatient, ddp_flags, rank, results_of
from tests.distributed.sharded import Stack, built, same_bits, samples, trainer_for_ranks, whole
from tests.models import Regressor, boom, loader, quiet_trainer
from tests.torch_versions import needs_fsdp_on_the_cpu

_all_reduce = dist.all_reduce


class Manual(Regressor):
    automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(self.loss(batch))
        self.optimizers().step()


def silent_all_reduce(tensor):
    """If it is aborted, the tensor is left as it was."""
    with suppress(RuntimeError):
        _all_reduce(tensor, async_op=True).wait(timedelta(seconds=60))


def silent_average(state, bucket):
    silent_all_reduce(bucket.buffer().div_(2))
    done = torch.futures.Future()
    done.set_result(bucket.buffer())
    return done


def like_nccl(folder, **flags):
    """A trainer whose rank 1 fails in its fourth backward pass, which rank 0 has begun too."""
    trainer = quiet_trainer(**ddp_flags(max_epochs=1, default_root_dir=folder, **flags))
    trainer.on("train.started", lambda _: trainer.model.register_comm_hook(None, silent_average))

    def fail(event):
        if trainer.global_step == 3:
            trainer.strategy.barrier()
            if rank() == 1:
                event.module.layer.weight.register_hook(boom)

    trainer.on("backward.ready", fail, durable=True)
    return trainer


def fail_and_resume():
    be_impatient()
    dist.all_reduce, found = silent_all_reduce, {}
    for kind in (Regressor, Manual):
        quiet_trainer(**ddp_flags(max_epochs=1, enable_checkpointing=False)).fit(unbroken := built(kind), loader(12))
        with pytest.raises(sw.DeadlockDetectedException, match="Rank 1 failed with Boom"):
            like_nccl(kind.__name__, auto_save=True).fit(built(kind), loader(12))
        trainer, steps = quiet_trainer(**ddp_flags(max_epochs=1, default_root_dir=kind.__name__, auto_save=True)), []
        trainer.on("restore.completed", lambda event, steps=steps: steps.append(event.trainer.global_step))
        trainer.fit(resumed := built(kind), loader(12), ckpt_path="auto")
        found[kind.__name__] = steps, same_bits(resumed.state_dict(), unbroken.state_dict())

    trainer = like_nccl("unsaved", auto_save=False)
    with pytest.raises(sw.DeadlockDetectedException, match="Rank 1 failed with Boom"):
        trainer.fit(built(Regressor), loader(12))
    checkpoint = trainer.checkpoint_connector.dump()
    return found, checkpoint["position"]["torn"]


def test_no_update_follows_an_aborted_average_or_else_the_state_is_torn():
    (first, ahead), (second, behind) = results_of(fail_and_resume, 2)
    assert first == second == {"Regressor": ([3], True), "Manual": ([3], True)}
    assert "queued behind a collective that was aborted" in ahead
    assert behind is None


def shard_with_receipts():
    found, sent = [], []
    dist.all_reduce = lambda tensor, *args, **kwargs: (sent.append(tensor), _all_reduce(tensor, *args, **kwargs))[1]
    for blocks in (True, False):
        receipts.backend_blocks = lambda blocks=blocks: blocks
        trainer = trainer_for_ranks(max_epochs=1, accumulate_grad_batches=2)
        trainer.fit(module := built(Stack), samples(16, 2))
        found.append((whole(module.state_dict()), [each.item() for each in sent]))
    sent[-1].zero_()
    return found, trainer.capture().torn


@pytest.mark.slow
@needs_fsdp_on_the_cpu
def test_fsdp_confirms_each_update_only_where_collectives_are_queued():
    for ((plain, none), (confirmed, sums)), torn in results_of(shard_with_receipts, 2):
        assert same_bits(plain, confirmed)
        assert (none, sums) == ([], [2, 4])
        assert "aborted" in torn
