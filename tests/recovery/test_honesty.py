"""Where a resume can't be exact, one warning says why, and `resume="strict"` refuses."""

from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

import stepwell as sw
from tests.models import Boom, Regressor, boom, fail_at, loader, quiet_trainer
from tests.recovery.runs import Samples, Setup


def interrupted(train=None, step=2, module=None, **flags):
    with pytest.raises(Boom):
        fail_at(quiet_trainer(**flags), step).fit(module or Regressor(), train or loader())
    return ".pl_auto_save.ckpt"


@pytest.mark.parametrize(
    ("train", "flags", "cause"),
    [
        (loader(2, 4), {}, "training batch size was 2 and is now 4"),
        (loader(5), {}, "length of the training data was 8 and is now 10"),
        (loader(shuffle=True), {}, "sampler was SequentialSampler and is now RandomSampler"),
        (loader(), {"accumulate_grad_batches": 2}, "accumulate_grad_batches was 1 and is now 2"),
        (loader(), {"precision": "bf16"}, "precision was"),
        (loader(1), {"gradient_clip_val": 1}, "gradient_clip_val was None and is now 1.*training batches was 4"),
    ],
)
def test_a_changed_setting_is_named_in_one_warning_and_training_goes_on(train, flags, cause):
    path, trainer = interrupted(), quiet_trainer(**flags)
    with pytest.warns(UserWarning, match=f"{cause}.*use the settings") as caught:
        trainer.fit(Regressor(), train, ckpt_path=path)
    assert len(caught) == 1
    assert trainer.state.finished and trainer.current_epoch == 1


def test_strict_refuses_before_training_and_leaves_the_checkpoint():
    path = interrupted()
    before, trainer = Path(path).read_bytes(), quiet_trainer(resume="strict")
    trainer.on("train.ready", boom)
    with pytest.raises(sw.MisconfigurationException, match="batch size was 2 and is now 4"):
        trainer.fit(Regressor(), loader(2, 4), ckpt_path=path)
    assert Path(path).read_bytes() == before


def test_strict_accepts_an_exact_resume_with_a_higher_limit():
    trainer = quiet_trainer(resume="strict", max_epochs=3)
    trainer.fit(Regressor(), loader(), ckpt_path=interrupted())
    assert trainer.global_step == 12


class OfSamples(Regressor):
    def loss(self, batch):
        return self(batch if isinstance(batch, torch.Tensor) else batch[0]).square().mean()


def test_persistent_workers_that_draw_random_numbers_are_named_with_the_cure():
    def train():
        return DataLoader(Samples(), 2, num_workers=1, persistent_workers=True)

    path = interrupted(train(), step=7, module=OfSamples())
    with pytest.warns(UserWarning, match=r"persistent workers.*SeededLoader"):
        quiet_trainer().fit(OfSamples(), train(), ckpt_path=path)


def test_an_order_that_rests_on_hidden_state_is_noticed():
    class Rotating:
        passes = 0

        def __iter__(self):
            self.passes += 1
            yield from Samples().inputs.roll(self.passes, 0).split(2)

    path = interrupted(Rotating(), step=7, module=OfSamples())
    with pytest.warns(UserWarning, match="didn't give the batch that it gave before.*state_dict"):
        quiet_trainer().fit(OfSamples(), Rotating(), ckpt_path=path)


@pytest.mark.parametrize(("step", "batches_left"), [(2, 6), (4, 4), (5, 3)])
def test_a_checkpoint_without_a_position_resumes_from_its_counters(step, batches_left):
    checkpoint = torch.load(interrupted(step=step), weights_only=True)
    for ours in ("position", "recovery", "plugins", "stepwell"):
        del checkpoint[ours]
    torch.save(checkpoint, "plain.ckpt")
    trainer, seen = quiet_trainer(), []
    trainer.on("train_batch.completed", lambda event: seen.append((trainer.current_epoch, event.batch_idx)))
    with pytest.warns(UserWarning, match="no position"):
        trainer.fit(Regressor(), loader(), ckpt_path="plain.ckpt")
    assert seen == [(epoch, index) for epoch in range(2) for index in range(4)][-batches_left:]
    assert trainer.global_step == 8


def tear_the_update(trainer):
    trainer.on("train.ready", lambda _: trainer.optimizers[0].register_step_post_hook(boom))


def spoil_the_weights(trainer):
    trainer.on("train_batch.ready", lambda event: (event.module.layer.bias.data.fill_(torch.nan), boom()))


@pytest.mark.parametrize("sabotage", [tear_the_update, spoil_the_weights])
def test_a_torn_state_never_replaces_a_good_save_and_auto_never_picks_it(sabotage):
    good = Path(interrupted()).resolve()
    before, trainer = good.read_bytes(), quiet_trainer()
    sabotage(trainer)
    with pytest.raises(Boom):
        trainer.fit(Regressor(), loader(), ckpt_path="auto")
    assert good.read_bytes() == before
    assert Path(".pl_auto_save.torn.ckpt").exists()
    trainer = quiet_trainer()
    trainer.fit(Regressor(), loader(), ckpt_path="auto")
    assert trainer.ckpt_path == str(good)


def test_resuming_a_torn_state_by_name_warns():
    trainer = quiet_trainer()
    tear_the_update(trainer)
    with pytest.raises(Boom):
        trainer.fit(Regressor(), loader())
    with pytest.warns(UserWarning, match="in the middle of its update"):
        quiet_trainer().fit(Regressor(), loader(), ckpt_path=".pl_auto_save.torn.ckpt")


def test_a_torn_backward_after_another_optimizer_has_stepped_is_torn():
    trainer, fit = Setup(optimizers=2, flags={"accumulate_grad_batches": 2}).build(".")
    trainer.bus.around("backward", lambda event, work: boom() if event.updating and event.optimizer_idx else work())
    with pytest.raises(Boom):
        fit()
    assert [path.name for path in Path().glob(".pl_auto*")] == [".pl_auto_save.torn.ckpt"]
