"""Precision, resuming, rewinding and compiling, each to the bit."""

from contextlib import contextmanager

import pytest
import torch

from tests.gpu.checks import (
    BATCHES,
    EPOCHS,
    Net,
    assert_same_bits,
    by_hand,
    failing_midway,
    fitted,
    midway,
    on_each_device,
    reseeded,
    trainer_on,
)
from tests.models import Boom

pytestmark = on_each_device
each_precision = pytest.mark.parametrize("precision", [32, 16, "bf16"])


class Fused(Net):
    """Its optimizer counts its steps on the device, where a resume has to put them."""

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01, fused=True)


@pytest.mark.parametrize(
    ("precision", "dtype"), [(32, torch.float32), (64, torch.float64), ("bf16-true", torch.bfloat16)], ids=str
)
def test_a_run_gives_the_bits_of_a_hand_written_loop(kind, precision, dtype):
    assert_same_bits(fitted(trainer_on(kind, precision=precision), Net()), by_hand(kind, Net(), dtype))


@each_precision
@pytest.mark.parametrize("net", [Net, Fused])
def test_a_failure_inside_a_window_resumes_exactly(kind, precision, net):
    flags = {"precision": precision, "accumulate_grad_batches": 2, "gradient_clip_val": 0.5}
    expected = fitted(trainer_on(kind, default_root_dir="unbroken", **flags), net())
    with pytest.raises(Boom):
        failing_midway(trainer_on(kind, **flags)).fit(net())
    resumed = trainer_on(kind, **flags)
    assert_same_bits(fitted(resumed, reseeded(net()), ckpt_path="auto"), expected)
    assert resumed.ckpt_path.endswith("auto_save.ckpt")


@each_precision
def test_a_rewind_to_a_point_repeats_the_same_steps(kind, precision):
    trainer, points, batches = trainer_on(kind, precision=precision), [], []
    trainer.on("train_batch.completed", lambda _: points.append(trainer.capture()), every=4, once=True)
    trainer.on("train_batch.completed", lambda _: trainer.rewind(points[0]), when=midway(trainer), once=True)
    trainer.on("train_batch.ready", batches.append)
    assert_same_bits(fitted(trainer, Net()), fitted(trainer_on(kind, precision=precision), Net()))
    assert len(batches) == EPOCHS * BATCHES + 6


@each_precision
def test_a_failed_batch_is_undone_and_tried_again(kind, precision):
    trainer, failures = failing_midway(trainer_on(kind, precision=precision)), []
    trainer.on("train_batch.failed", lambda event: (failures.append(event.batch_idx), trainer.rewind()))
    assert_same_bits(fitted(trainer, Net()), fitted(trainer_on(kind, precision=precision), Net()))
    assert failures == [3]


@contextmanager
def waits_refused(kind):
    """Gives a switch for torch's own detection of calls that wait for the GPU."""

    def switch(on):
        if kind == "cuda":
            torch.cuda.set_sync_debug_mode("error" if on else "default")

    try:
        yield switch
        if kind == "cuda":
            switch(True)
            with pytest.raises(RuntimeError, match="synchronizing"):
                torch.zeros((), device=kind).item()
    finally:
        switch(False)


@pytest.mark.parametrize("precision", [32, "bf16"])
def test_no_step_waits_for_the_device(kind, precision):
    class Logging(Net):
        def training_step(self, batch, batch_idx):
            self.log("loss", loss := super().training_step(batch, batch_idx), on_epoch=True, prog_bar=True)
            return loss

    trainer, watched = trainer_on(kind, precision=precision, logger=True, gradient_clip_val=0.5, max_epochs=1), []
    with waits_refused(kind) as switch:

        def watch(event):
            watched.append(0 < event.batch_idx < BATCHES - 1)
            switch(watched[-1])

        trainer.on("train_batch.ready", watch)
        trainer.on("train_batch.failed", lambda _: switch(False))
        trainer.fit(Logging())
    assert sum(watched) == BATCHES - 2


def test_a_step_is_compiled_once_and_resumes_exactly(kind):
    from torch._dynamo.utils import counters

    torch.compiler.reset()
    trainer, before, graphs = trainer_on(kind, default_root_dir="unbroken"), counters["stats"]["unique_graphs"], set()
    trainer.on("train_batch.completed", lambda _: graphs.add(counters["stats"]["unique_graphs"] - before))
    trainer.fit(torch.compile(module := Net()))
    assert graphs == {1}
    assert_same_bits(module.state_dict(), by_hand(kind, twin := Net(), step=torch.compile(twin.training_step)))
    with pytest.raises(Boom):
        failing_midway(trainer_on(kind)).fit(torch.compile(Net()))
    trainer_on(kind).fit(torch.compile(resumed := reseeded(Net())), ckpt_path="auto")
    assert_same_bits(resumed.state_dict(), module.state_dict())
