"""A user's own loop has checkpoints, logs and an honest resume, as the built-in ones do."""

from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

import stepwell as sw
from stepwell.callbacks import ModelCheckpoint
from stepwell.loggers import CSVLogger
from stepwell.loops import BaseProgress, Loop
from tests.models import Boom, Regressor, quiet_trainer
from tests.recovery.runs import Manual, Net, differences


@dataclass
class Count(BaseProgress):
    episodes: int = 0


class Episodes(Loop):
    """Steps on every second episode, so that gradients are pending in between."""

    def __init__(self, fail_at=None, wrapped=True):
        super().__init__()
        self.count, self.fail_at, self.wrapped = Count(), fail_at, wrapped

    done = property(lambda self: self.count.episodes == 8)

    def reset(self):
        pass

    def reach(self, place):
        if self.fail_at == (self.count.episodes, place):
            raise Boom

    def advance(self):
        module = self.trainer.module
        loss = module.loss(torch.randn(3, 4))
        module.log("loss", loss)
        self.trainer.optimization.manual_backward(loss)
        self.reach("backward")
        if self.count.episodes % 2:
            module.optimizers(self.wrapped).step()
            self.reach("step")
            module.optimizers().zero_grad()
        self.count.episodes += 1


def train(folder, kind=Manual, path="auto", handlers=(), **options):
    sw.seed_everything(0)
    saver = ModelCheckpoint(f"{folder}/kept", "{step}", every_n_train_steps=1, save_top_k=-1)
    trainer = quiet_trainer(default_root_dir=folder, callbacks=saver, logger=CSVLogger(folder), log_every_n_steps=1)
    trainer.fit_loop = Episodes(**options)
    for signal, handler in handlers:
        trainer.on(signal, handler)
    trainer.fit(module := kind(), ckpt_path=path)
    rows = Path(trainer.log_dir, "metrics.csv").read_text().split()
    return {
        "weights": module.state_dict(),
        "rows": rows,
        "kept": sorted(each.name for each in Path(saver.dirpath).iterdir()),
    }


@pytest.mark.parametrize("kind", [Manual, Net])
def test_each_update_is_logged_and_saved_and_each_file_resumes_exactly(kind):
    expected = train("whole", kind)
    assert [row.split(",")[1] for row in expected["rows"]] == ["step", "0", "1", "2", "3"]
    assert expected["kept"] == [f"step={step}.ckpt" for step in range(4)]
    for name in expected["kept"][:-1]:
        assert differences(expected["weights"], train(name, kind, f"whole/kept/{name}")["weights"]) == []


@pytest.mark.parametrize("kind", [Manual, Net])
@pytest.mark.parametrize("episode", [2, 3])
def test_a_failure_before_the_step_is_repeated_with_the_pending_gradients(kind, episode):
    with pytest.raises(Boom):
        train("cut", kind, fail_at=(episode, "backward"))
    assert Path("cut/.pl_auto_save.ckpt").exists()
    assert differences(train("whole", kind), train("cut", kind)) == []


@pytest.mark.parametrize("wrapped", [True, False])
def test_a_failure_after_the_step_is_torn(wrapped):
    with pytest.raises(Boom):
        train("cut", fail_at=(3, "step"), wrapped=wrapped)
    assert [each.name for each in Path("cut").glob(".pl_auto*")] == [".pl_auto_save.torn.ckpt"]


@pytest.mark.parametrize("state", ["ready", "started", "processed", "completed"])
def test_a_failure_while_an_update_is_being_reported(state):
    def fail(event):
        if event.trainer.global_step == 2:
            raise Boom

    with pytest.raises(Boom):
        train("cut", handlers=[(f"update.{state}", fail)])
    assert differences(train("whole"), train("cut")) == []


def test_a_loop_whose_name_ends_in_batch_can_be_suspended():
    class GrowBatch(Loop):
        done = False

        def reset(self):
            pass

        def advance(self):
            self.inner.run()

    runtime, outer = sw.Runtime(max_epochs=1), GrowBatch()
    outer.inner, runtime.fit_loop = runtime.fit_loop, outer
    runtime.on("train_batch.completed", lambda _: runtime.suspend())
    runtime.fit(Regressor())
    assert runtime.global_step == 1
