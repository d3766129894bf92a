"""A changed rate, option or schedule is noticed, and `reset_on_resume` takes parts from the script, once."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch import nn
from torch.optim import SGD, Adam, lr_scheduler
from torch.utils.data import DataLoader, IterableDataset

import stepwell as sw
from stepwell.callbacks import EarlyStopping
from tests.models import Boom, Regressor, fail_at, loader, quiet_trainer


class Net(Regressor):
    def __init__(self, schedule=None, interval="epoch", kind=Adam, **options):
        torch.manual_seed(0)
        super().__init__()
        self.schedule, self.interval, self.kind, self.options = schedule, interval, kind, {"lr": 0.1, **options}
        self.rates = []

    def training_step(self, batch, batch_idx):
        self.rates.append(self.trainer.optimizers[0].param_groups[0]["lr"])
        self.log("flat", 1.0)
        return self.loss(batch)

    def configure_optimizers(self):
        optimizer = self.kind(self.parameters(), **self.options)
        if self.schedule is None:
            return optimizer
        return [optimizer], [{"scheduler": self.schedule(optimizer), "interval": self.interval, "monitor": "flat"}]


def trainer_for(epochs, **flags):
    return quiet_trainer(max_epochs=epochs, limit_val_batches=0, **{"enable_checkpointing": False, **flags})


def fit(module, epochs, path=None, train=None, **flags):
    (trainer := trainer_for(epochs, **flags)).fit(module, train, ckpt_path=path)
    return trainer


def saved(module, epochs=2, path=None, **flags):
    fit(module, epochs, path, **flags).save_checkpoint(name := f"{epochs}.ckpt")
    return name


def warm_up(step, length):
    return min(1, step / length)


def decay(gamma):
    return partial(lr_scheduler.ExponentialLR, gamma=gamma)


def cosine(length):
    return partial(lr_scheduler.CosineAnnealingLR, T_max=length)


def warming(length):
    return partial(lr_scheduler.LambdaLR, lr_lambda=partial(warm_up, length=length))


def one_cycle(peak, steps=16):
    return partial(lr_scheduler.OneCycleLR, max_lr=peak, total_steps=steps)


def two_parts(gamma):
    def make(optimizer):
        parts = [lr_scheduler.LinearLR(optimizer, total_iters=3), lr_scheduler.ExponentialLR(optimizer, gamma)]
        return lr_scheduler.SequentialLR(optimizer, parts, [3])

    return make


def plateau(patience):
    return partial(lr_scheduler.ReduceLROnPlateau, patience=patience, factor=0.5)


CHANGES = {
    "the optimizer's lr was 0.1 and is now 0.01": (Net, partial(Net, lr=0.01)),
    "lr was 0.1 and is now 0.2": (partial(Net, warming(9), "step"), partial(Net, warming(9), "step", lr=0.2)),
    "weight_decay was 0 and is now 0.1": (partial(Net, decay(0.9)), partial(Net, decay(0.9), weight_decay=0.1)),
    "T_max was 3 and is now 8": (partial(Net, cosine(3)), partial(Net, cosine(8))),
    "max_lr was 0.1 and is now 0.3": (partial(Net, one_cycle(0.1), "step"), partial(Net, one_cycle(0.3), "step")),
    "gamma was 0.9 and is now 0.5": (partial(Net, two_parts(0.9), "step"), partial(Net, two_parts(0.5), "step")),
    r"function of \[5.* and is now .*\[20": (partial(Net, warming(5), "step"), partial(Net, warming(20), "step")),
    "was every 1 epoch and is now every 1 step": (partial(Net, decay(0.9)), partial(Net, decay(0.9), "step")),
    "the schedulers was": (partial(Net, decay(0.9)), partial(Net, cosine(8))),
}


@pytest.mark.parametrize("words", CHANGES)
def test_a_change_is_refused_with_its_way_out_which_gives_the_scripts_rates(words):
    old, new = CHANGES[words]
    path = saved(old())
    with pytest.raises(sw.MisconfigurationException, match=f"{words}.*reset_on_resume='optimizer_settings'"):
        fit(new(), 4, path, resume="strict")
    resumed, whole = fit(new(), 4, path, resume="strict", reset_on_resume="optimizer_settings"), fit(new(), 4)
    assert resumed.module.rates == whole.module.rates[8:]
    assert resumed.optimizers[0].state_dict()["param_groups"] == whole.optimizers[0].state_dict()["param_groups"]
    assert resumed.optimizers[0].state[resumed.module.layer.bias]["step"] == 16


@pytest.mark.parametrize(
    ("schedule", "words"),
    [
        (warming, r"was a function of \[16 \(length\)"),
        (partial(one_cycle, 0.1), "phases has changed, OneCycleLR's total_steps was 16 and is now 32"),
    ],
)
def test_a_longer_schedule_is_named_in_few_words(schedule, words):
    path = saved(Net(schedule(16), "step"))
    with pytest.warns(UserWarning, match=words):
        fit(Net(schedule(32), "step"), 3, path)


@pytest.mark.parametrize(("old", "new"), [(None, decay(0.5)), (decay(0.5), None)], ids=["added", "removed"])
@pytest.mark.parametrize("step", [8, 10])
def test_a_scheduler_can_be_added_or_removed(old, new, step):
    with pytest.raises(Boom):
        fail_at(trainer_for(4, auto_save=True), step).fit(Net(old))
    with pytest.raises(sw.MisconfigurationException, match="reset_on_resume='optimizer_settings'"):
        fit(Net(new), 4, ".pl_auto_save.ckpt")
    resumed = fit(Net(new), 4, ".pl_auto_save.ckpt", resume="strict", reset_on_resume="optimizer_settings")
    assert resumed.module.rates == fit(Net(new), 4).module.rates[step:]


def test_an_overridden_rate_is_warned_of_on_each_resume_until_it_is_taken_up():
    path = saved(Net())
    for epochs in (3, 4):
        with pytest.warns(UserWarning, match="lr was 0.1 and is now 0.5") as caught:
            path = saved(module := Net(lr=0.5), epochs, path)
        assert set(module.rates) == {0.1} and len(caught) == 1
    path = saved(module := Net(lr=0.5), 5, path, reset_on_resume="optimizer_settings")
    assert set(module.rates) == set(fit(Net(lr=0.5), 6, path, resume="strict").module.rates) == {0.5}


class Halving(Net):
    def on_train_epoch_end(self):
        group = self.trainer.optimizers[0].param_groups[0]
        group.update(lr=group["lr"] / 2, eps=group["eps"] * 2)


@pytest.mark.parametrize("reset", [None, "optimizer_settings"])
@pytest.mark.parametrize("make", [Halving, partial(Net, plateau(0)), partial(Net, one_cycle(0.1), "step")])
def test_what_training_did_to_the_rate_is_no_change(make, reset):
    resumed = fit(make(), 4, saved(make()), resume="strict", reset_on_resume=reset)
    assert torch.equal(resumed.module.layer.weight, fit(make(), 4).module.layer.weight)


def test_an_optimizer_that_outlives_its_fit_raises_no_false_alarm():
    model = nn.Linear(4, 2)
    optimizer = SGD(model.parameters(), 0.1)
    module = sw.wrap(model, lambda model, batch: model(batch[0]).square().mean(), optimizer, scheduler=decay(0.5))
    path = saved(module, train=loader())
    fit(module, 3, path, loader(), resume="strict")
    fit(module, 4, path, loader(), resume="strict")
    assert optimizer.param_groups[0]["lr"] == 0.1 / 16


def test_a_plateau_scheduler_takes_its_new_patience_and_keeps_its_rate_and_count():
    path = saved(Net(plateau(1)), 4)  # Halved once, and one epoch without progress since.
    resumed = fit(Net(plateau(2)), 7, path, resume="strict", reset_on_resume="optimizer_settings")
    assert resumed.module.rates[::4] == [0.05, 0.05, 0.025]


def test_a_schedule_that_is_too_short_is_refused():
    with pytest.raises(sw.MisconfigurationException, match=r"can't take the 8 steps.*'lr_schedulers'"):
        fit(Net(one_cycle(0.1, 4), "step"), 4, saved(Net(one_cycle(0.1), "step")), reset_on_resume="optimizer_settings")


def test_schedulers_begin_again_and_the_moments_stay():
    resumed = fit(Net(decay(0.5)), 4, saved(Net(decay(0.5))), resume="strict", reset_on_resume=["lr_schedulers"])
    assert resumed.module.rates[::4] == [0.1, 0.05]
    assert resumed.optimizers[0].state[resumed.module.layer.bias]["step"] == 16


@pytest.mark.parametrize("kind", [Adam, torch.optim.RMSprop])
def test_optimizers_begin_again_and_the_schedule_goes_on(kind):
    path = saved(Net(decay(0.5)))
    resumed = fit(Net(decay(0.5), kind=kind), 3, path, resume="strict", reset_on_resume="optimizers")
    by_hand = Net()
    by_hand.load_state_dict(sw.load_checkpoint(path)["state_dict"])
    optimizer = kind(by_hand.parameters(), lr=0.025)
    for batch in loader():
        optimizer.zero_grad()
        by_hand.loss(batch).backward()
        optimizer.step()
    assert torch.equal(resumed.module.layer.weight, by_hand.layer.weight) and resumed.global_step == 12


def test_another_optimizers_state_isnt_kept():
    with pytest.raises(sw.MisconfigurationException, match="Add 'optimizers'"):
        fit(Net(kind=SGD), 3, saved(Net()), reset_on_resume="optimizer_settings")


@pytest.mark.parametrize(("part", "epochs"), [(None, 3), ("callbacks", 5), ("callbacks.EarlyStopping", 5)])
def test_a_callback_begins_again(part, epochs):
    def stopping():
        return [EarlyStopping("flat", patience=2, check_on_train_epoch_end=True)]

    path = saved(Net(), callbacks=stopping())
    assert fit(Net(), 9, path, callbacks=stopping(), reset_on_resume=part).global_step == 4 * epochs


class Stream(IterableDataset):
    def __init__(self, first):
        self.first, self.given = first, []

    def __iter__(self):
        for number in range(self.first, self.first + 100):
            self.given.append(number)
            yield torch.full((4,), number / 100), torch.zeros(2)


def test_new_data_is_read_from_its_beginning_and_later_resumes_are_exact():
    with pytest.raises(Boom):
        fail_at(trainer_for(1, auto_save=True), 5).fit(Net(), DataLoader(Stream(0), 2))
    flags = {"max_steps": 9, "resume": "strict", "reset_on_resume": "data"}
    whole = fit(Net(), 1, ".pl_auto_save.ckpt", DataLoader(stream := Stream(50), 1), **flags)
    assert stream.given == list(range(50, 55)) and whole.global_step == 9  # One batch is read ahead.
    with pytest.raises(Boom):
        fail_at(trainer_for(1, auto_save=True, **flags), 7).fit(Net(), DataLoader(Stream(50), 1), ckpt_path="auto")
    resumed = fit(Net(), 1, "auto", DataLoader(Stream(50), 1), auto_save=True, **flags)
    assert torch.equal(resumed.module.layer.weight, whole.module.layer.weight)


@pytest.mark.parametrize("stop", [7, 9])
def test_the_interrupted_epoch_counts_on_to_the_new_datas_length_and_resumes_exactly(stop):
    def job(folder, train, stop, reset="data"):
        trainer = trainer_for(2, default_root_dir=folder, auto_save=True, resume="strict", reset_on_resume=reset)
        with nullcontext() if stop is None else pytest.raises(Boom):
            fail_at(trainer, stop).fit(Net(), train, ckpt_path="auto")
        return trainer

    for folder in ("once", "twice"):
        job(folder, loader(4), 5, reset=None)
    job("twice", loader(6, 3, shuffle=True), stop)
    once, twice = (job(folder, loader(6, 3, shuffle=True), None) for folder in ("once", "twice"))
    assert once.global_step == twice.global_step == 4 + 6
    assert torch.equal(once.module.layer.weight, twice.module.layer.weight)


@pytest.mark.parametrize("first_stop", [None, 6], ids=["from the start", "from another run"])
def test_a_requeued_script_resets_once(first_stop):
    parts = ["optimizers", "lr_schedulers", "data", "callbacks"]

    def job(folder, stop, lr=0.2, reset=parts):
        trainer = trainer_for(5, default_root_dir=folder, auto_save=True, resume="strict", reset_on_resume=reset)
        with nullcontext() if stop is None else pytest.raises(Boom):
            fail_at(trainer, stop).fit(module := Net(decay(0.8), "step", lr=lr), ckpt_path="auto")
        return module

    for folder in ("once", "often") if first_stop else ():
        job(folder, first_stop, lr=0.1, reset=None)
    for stop in (7, 8, 8, 13):
        job("often", stop)
    assert torch.equal(job("often", None).layer.weight, job("once", None).layer.weight)


def test_a_named_file_says_that_it_was_reset_already_and_a_new_label_resets_again():
    path = saved(Net(decay(0.5)), reset_on_resume="lr_schedulers")
    with pytest.warns(UserWarning, match="isn't reset again.*new label"):
        assert fit(Net(decay(0.5)), 3, path, reset_on_resume="lr_schedulers").module.rates[0] == 0.025
    assert fit(Net(decay(0.5)), 3, path, reset_on_resume={"lr_schedulers": "stage 2"}).module.rates[0] == 0.1


def test_a_file_without_the_settings_can_take_a_new_rate():
    checkpoint = torch.load(path := saved(Net(decay(0.5))))
    del checkpoint["recovery"]["optimizer_settings"], checkpoint["recovery"]["reset"]
    torch.save(checkpoint, path)
    assert fit(Net(decay(0.5)), 3, path, resume="strict").module.rates[0] == 0.025
    with pytest.warns(UserWarning, match="lr was 0.1 and is now 0.4"):
        fit(Net(decay(0.5), lr=0.4), 3, path)
    assert fit(Net(decay(0.5), lr=0.4), 3, path, reset_on_resume="optimizer_settings").module.rates[0] == 0.1


@pytest.mark.parametrize("option", ["optimiser", True, [None], {"data": False}])
def test_an_unknown_part_is_refused(option):
    with pytest.raises(sw.MisconfigurationException, match="reset_on_resume has"):
        quiet_trainer(reset_on_resume=option)


def test_an_unknown_callback_is_refused():
    with pytest.raises(sw.MisconfigurationException, match="has such a callback"):
        fit(Net(), 3, saved(Net()), reset_on_resume="callbacks.Early")
