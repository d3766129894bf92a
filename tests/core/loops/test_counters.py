"""The progress counters, in the loops and in checkpoints, against plain arithmetic."""

import itertools

import pytest
import torch

import stepwell as sw
from stepwell.loops import FitLoop
from tests.core.parts import Several, listen, validating
from tests.models import Boom, Regressor, boom, loader

AUTO_SAVE = ".pl_auto_save.ckpt"
OPTIM = "epoch_loop.batch_loop.optimizer_loop.optim_progress"
VAL_LOADERS = "epoch_loop.val_loop.dataloader_progress"
VAL_BATCHES = "epoch_loop.val_loop.epoch_loop.batch_progress"
EPOCHS = BATCHES = OPTIMIZERS = 3


def four(completed, unfinished=0):
    begun = completed + unfinished
    return {"ready": begun, "started": begun, "processed": completed, "completed": completed}


def two(completed, unfinished=0):
    return {"ready": completed + unfinished, "completed": completed}


def three(completed):
    return {"ready": completed, "started": completed, "completed": completed}


def both(fields, total, current, *unfinished):
    return {"total": fields(total, *unfinished), "current": fields(current, *unfinished)}


def fit_state(epochs, batches, schedulers, position, step, zero_grad, val_loaders=None, val_batches=None):
    return {
        "state_dict": {},
        "epoch_progress": epochs,
        "epoch_loop.state_dict": {},
        "epoch_loop.batch_progress": batches,
        "epoch_loop.scheduler_progress": schedulers,
        "epoch_loop.batch_loop.state_dict": {},
        "epoch_loop.batch_loop.manual_loop.state_dict": {},
        "epoch_loop.batch_loop.optimizer_loop.state_dict": {},
        OPTIM: {"optimizer_position": position, "optimizer": {"step": step, "zero_grad": zero_grad}},
        "epoch_loop.val_loop.state_dict": {},
        VAL_LOADERS: val_loaders or both(two, 0, 0),
        "epoch_loop.val_loop.epoch_loop.state_dict": {},
        VAL_BATCHES: val_batches or {**both(four, 0, 0), "is_last_batch": False},
    }


def after_epochs(count, **validation):
    turns = BATCHES * OPTIMIZERS
    return fit_state(
        both(four, count, count),
        {**both(four, count * BATCHES, BATCHES), "is_last_batch": True},
        both(two, count * (BATCHES + 1), BATCHES + 1),
        OPTIMIZERS,
        both(two, count * turns, turns),
        both(three, count * turns, turns),
        **validation,
    )


class Failing(Several):
    """Three optimizers, a scheduler for each step and one for each epoch."""

    def __init__(self, fails_at=None):
        super().__init__(OPTIMIZERS)
        self.fails_at, self.stepped = fails_at, []

    def training_step(self, batch, batch_idx, optimizer_idx):
        if (self.current_epoch, batch_idx, optimizer_idx) == self.fails_at:
            raise Boom
        return self.loss(batch)

    def optimizer_step(self, epoch, batch_idx, optimizer, optimizer_idx, closure):
        self.stepped.append((epoch, batch_idx, optimizer_idx))
        optimizer.step(closure=closure)

    def configure_optimizers(self):
        optimizers = super().configure_optimizers()
        first, second = (torch.optim.lr_scheduler.StepLR(each, 1) for each in optimizers[:2])
        return optimizers, [first, {"scheduler": second, "interval": "step"}]


def quiet(**flags):
    silent = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return sw.Trainer(**{"max_epochs": EPOCHS, "limit_val_batches": 0, **silent, **flags})


def saved(path=AUTO_SAVE):
    return torch.load(path, weights_only=True)["loops"]


def test_a_finished_run_shows_its_last_pass_and_nothing_of_the_sanity_check():
    runtime = validating(max_epochs=2, num_sanity_val_steps=2)
    runtime.fit(Failing(), loader(BATCHES), [loader(4), loader(2)])
    val_batches = {**both(four, 12, 2), "is_last_batch": True}
    assert runtime.fit_loop.state_dict() == after_epochs(2, val_loaders=both(two, 4, 2), val_batches=val_batches)
    progress = runtime.fit_loop.epoch_loop.batch_loop.optimizer_loop.optim_progress
    assert (progress.optimizer.step.current.ready, progress.optimizer_steps) == (9, 18)


def test_the_sanity_check_leaves_no_trace_when_training_begins():
    runtime = validating(num_sanity_val_steps=-1)
    seen = listen(runtime, "train.ready", lambda event: runtime.fit_loop.state_dict())
    runtime.fit(Regressor())
    assert seen == [FitLoop().state_dict()]


def test_other_runs_leave_the_counters_of_fit_alone():
    runtime = validating()
    runtime.fit(Regressor())
    before = runtime.fit_loop.state_dict()
    runtime.validate(dataloaders=loader(5))
    assert runtime.fit_loop.state_dict() == before
    assert runtime.validate_loop.epoch_loop.batch_progress.total.completed == 5


@pytest.mark.parametrize(("epoch", "batch", "optimizer"), list(itertools.product(range(3), repeat=3)))
def test_the_auto_save_holds_the_counters_as_they_stood_at_the_failure(epoch, batch, optimizer):
    with pytest.raises(Boom):
        quiet().fit(Failing((epoch, batch, optimizer)), loader(BATCHES))
    batches = epoch * BATCHES + batch
    turns, turns_in_epoch = batches * OPTIMIZERS + optimizer, batch * OPTIMIZERS + optimizer
    expected = fit_state(
        both(four, epoch, epoch, 1),
        {**both(four, batches, batch, 1), "is_last_batch": batch == BATCHES - 1},
        both(two, batches + epoch, batch),
        optimizer,
        both(two, turns, turns_in_epoch, 1),
        both(three, turns, turns_in_epoch),
    )
    assert set(saved()) == {"fit_loop", "validate_loop", "test_loop", "predict_loop"}
    assert saved()["fit_loop"] == expected

    trainer, module = quiet(), Failing()
    trainer.fit(module, loader(BATCHES), ckpt_path=AUTO_SAVE)
    assert module.stepped == list(itertools.product(range(3), repeat=3))[turns:]
    finished = after_epochs(EPOCHS)
    for key in ("epoch_progress", "epoch_loop.batch_progress"):
        finished[key]["total"] = four(finished[key]["total"]["completed"], 1)
    finished[OPTIM]["optimizer"]["step"]["total"]["ready"] += 1
    assert trainer.fit_loop.state_dict() == finished


def test_loading_changes_no_counter_and_reset_lowers_only_the_current_ones():
    runtime = validating(max_epochs=2, limit_val_batches=0)
    with pytest.raises(Boom):
        runtime.fit(Failing((1, 2, 1)), loader(BATCHES))
    state, fit_loop = runtime.fit_loop.state_dict(), sw.Runtime().fit_loop
    fit_loop.load_state_dict(state)
    assert fit_loop.state_dict() == state
    epoch_loop = fit_loop.epoch_loop
    for loop in (fit_loop, epoch_loop, epoch_loop.batch_loop, epoch_loop.batch_loop.optimizer_loop):
        loop.reset()
    state["epoch_progress"]["current"] = four(1)
    state["epoch_loop.batch_progress"]["current"] = four(2)
    state[OPTIM]["optimizer"]["step"]["current"] = two(7)
    assert fit_loop.state_dict() == state


@pytest.mark.parametrize(("failing_loader", "failing_batch"), list(itertools.product(range(3), range(2))))
def test_a_validation_continues_at_its_failed_loader_and_batch(failing_loader, failing_batch):
    class Validating(Regressor):
        def __init__(self, fails_at=None):
            super().__init__()
            self.fails_at, self.seen = fails_at, []

        def validation_step(self, batch, batch_idx, dataloader_idx):
            self.seen.append((dataloader_idx, batch_idx))
            if self.seen[-1] == self.fails_at:
                raise Boom

        def val_dataloader(self):
            return [loader(2) for _ in range(3)]

    flags = {"max_epochs": 1, "limit_val_batches": 1.0, "num_sanity_val_steps": 0}
    with pytest.raises(Boom):
        quiet(**flags).fit(Validating((failing_loader, failing_batch)))
    state, done = saved()["fit_loop"], 2 * failing_loader + failing_batch
    assert state["epoch_loop.batch_progress"] == {**both(four, 4, 4), "is_last_batch": True}
    assert state[VAL_LOADERS] == both(two, failing_loader, failing_loader, 1)
    assert state[VAL_BATCHES] == {**both(four, done, failing_batch, 1), "is_last_batch": failing_batch == 1}

    trainer, module = quiet(**flags), Validating()
    trainer.fit(module, ckpt_path=AUTO_SAVE)
    state = trainer.fit_loop.state_dict()
    assert module.seen == list(itertools.product(range(3), range(2)))[done:]
    assert state["epoch_loop.batch_progress"] == {**both(four, 4, 4), "is_last_batch": True}
    assert state[VAL_LOADERS] == {"total": two(3, 1), "current": two(3)}
    assert state[VAL_BATCHES] == {"total": four(6, 1), "current": four(2), "is_last_batch": True}


def test_a_model_checkpoint_counts_its_epoch_as_completed_with_its_schedulers():
    callback = sw.callbacks.ModelCheckpoint("saved", "{epoch}", save_top_k=-1)
    quiet(callbacks=callback).fit(Failing(), loader(BATCHES))
    for epoch in range(EPOCHS):
        assert saved(f"saved/epoch={epoch}.ckpt")["fit_loop"] == after_epochs(epoch + 1)


def test_a_model_checkpoint_after_validation_counts_its_epoch_as_completed():
    trainer = quiet(max_epochs=1, limit_val_batches=1.0)
    trainer.fit(Failing(), loader(BATCHES))
    assert saved(trainer.checkpoint_callback.best_model_path)["fit_loop"] == trainer.fit_loop.state_dict()


def test_a_model_checkpoint_counts_its_batch_as_completed():
    callback = sw.callbacks.ModelCheckpoint("saved", "{step}", save_top_k=-1, every_n_train_steps=2)
    quiet(callbacks=callback, max_epochs=1).fit(Failing(), loader(BATCHES))
    state = saved("saved/step=1.ckpt")["fit_loop"]
    assert state["epoch_loop.batch_progress"] == {**both(four, 2, 2), "is_last_batch": False}
    assert state["epoch_loop.scheduler_progress"] == both(two, 2, 2)


def test_a_run_restores_only_its_own_loop():
    first = quiet(max_epochs=1, limit_val_batches=1.0)
    first.validate(Regressor(), verbose=False)
    first.on("train_batch.ready", boom, every=3)
    with pytest.raises(Boom):
        first.fit(Regressor())
    assert saved()["validate_loop"]["dataloader_progress"] == both(two, 1, 1)
    resumed, tested, fresh = quiet(max_epochs=1, limit_val_batches=1.0), quiet(), quiet()
    tested.test(Regressor(), ckpt_path=AUTO_SAVE, verbose=False)
    resumed.fit(Regressor(), ckpt_path=AUTO_SAVE)
    assert resumed.validate_loop.state_dict() == fresh.validate_loop.state_dict()
    assert tested.fit_loop.state_dict() == fresh.fit_loop.state_dict()
