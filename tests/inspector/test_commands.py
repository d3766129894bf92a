import csv
import logging
import math
import threading
from contextlib import suppress

import pytest
import torch
from torch.optim import lr_scheduler

import stepwell as sw
from stepwell.remote import NoAnswer, RemoteError, ask
from tests.inspector.live import paused, stuck, trainer_for, until
from tests.models import Regressor


def test_stepping_saving_and_stopping_from_outside_change_no_bit(caplog):
    def fresh():
        torch.manual_seed(3)
        return Regressor()

    trainer_for(default_root_dir="whole").fit(whole := fresh())
    with paused(fresh()) as (handle, run):
        assert ask(run, "step", 9, n=3) == {"done": True, "paused": True, "global_step": 3}
        path = ask(run, "save", 9)["path"]
        assert ask(run, "step", 9, n=2)["global_step"] == 5
        changes = [each.partition(" ")[2] for each in ask(run, "snapshot", 9)["changes"]]
        assert ask(run, "stop", 9)["done"]
        handle.wait(20)
        assert handle.status == "stopped"
    assert [each.partition(" (")[0] for each in changes] == ["step 3", f"save {path}", "step 2"]
    assert f"From outside: save {path} (at step 3)" in caplog.messages
    for source in ("auto", path):
        trainer_for().fit(resumed := Regressor(), ckpt_path=source)
        assert torch.equal(resumed.layer.weight, whole.layer.weight)


def test_commands_to_a_stuck_run_stand_and_hold_up_nobody(tmp_path):
    with stuck() as (module, handle, run):
        assert not ask(run, "save", 0.4, path=str(tmp_path / "late.ckpt"))["done"]
        replies = []
        waiter = threading.Thread(target=lambda: replies.append(ask(run, "pause", 30)))
        waiter.start()
        until(lambda: ask(run, "snapshot", 5)["pausing"])
        assert not replies
        module.free.set()
        waiter.join()
        assert replies == [{"done": True, "paused": True, "global_step": 3}]
        assert sw.load_checkpoint("late.ckpt")["global_step"] == 3
        ask(run, "resume", 5)
        handle.wait(20)
        assert handle.trainer.global_step == 8


def test_a_stuck_run_gathers_only_so_many_commands():
    with stuck() as (_, _, run):
        for _ in range(16):
            with suppress(NoAnswer):  # On a busy machine. The command has arrived all the same.
                ask(run, "set", 0.3, name="lr", value=0.01)
        with pytest.raises(RemoteError, match="16 commands are waiting"):
            ask(run, "set", 10, name="lr", value=0.01)


def test_a_blocked_log_handler_does_not_block_the_server():
    handler = logging.StreamHandler()
    logging.getLogger("stepwell").addHandler(handler)
    try:
        with paused() as (_, run), handler.lock:
            assert ask(run, "pause", 5)["done"]
    finally:
        logging.getLogger("stepwell").removeHandler(handler)


def test_a_step_past_the_end_says_so():
    with paused() as (_, run), pytest.raises(RemoteError, match="ended before it could be held"):
        ask(run, "step", 9, n=100)


def test_bad_commands_are_refused_and_change_nothing(tmp_path):
    (tmp_path / "file").touch()
    bad = [("set", {"name": "lr", "value": each}, "isn't a learning rate") for each in (math.nan, math.inf, -1, "1")]
    bad += [
        ("set", {"name": "momentum", "value": 0.5}, "Only lr"),
        ("set", {"name": "lr", "value": 0.5, "optimizer": 1}, "no optimizer 1"),
        ("set", {}, "arguments of set"),
        ("step", {"n": 0}, "whole number"),
        ("step", {"n": [1]}, "can't be read"),
        ("step", {"n": {"a": 1}}, "nested"),
        ("save", {"path": 3}, "path of a file"),
        ("save", {"path": str(tmp_path / "file" / "x.ckpt")}, "Error"),
        ("record", {"what": "x"}, "no command"),
    ]
    with paused() as (handle, run):
        for command, arguments, message in bad:
            with pytest.raises(RemoteError, match=message):
                ask(run, command, 9, **arguments)
        assert ask(run, "snapshot", 5)["learning_rates"] == [0.1]
        handle.resume()
        handle.wait(20)
        assert handle.status == "finished"


def test_only_a_fit_has_a_learning_rate():
    with paused(fn="validate") as (_, run), pytest.raises(RemoteError, match="only a fit"):
        ask(run, "set", 5, name="lr", value=0.1)


SCHEDULES = {
    "none": None,
    "step": lambda optimizer: lr_scheduler.StepLR(optimizer, 2, 0.5),
    "lambda": lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (step + 1)),
    "cosine": lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 10),
    "one cycle": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, [0.1, 0.01], total_steps=10),
    "cyclic": lambda optimizer: lr_scheduler.CyclicLR(optimizer, [0.01, 0.001], [0.1, 0.01], 3),
    "sequential": lambda optimizer: lr_scheduler.SequentialLR(
        optimizer, [lr_scheduler.LinearLR(optimizer, total_iters=4), lr_scheduler.ExponentialLR(optimizer, 0.5)], [4]
    ),
}


class Scheduled(Regressor):
    def __init__(self, schedule):
        super().__init__()
        self.schedule, self.rates = schedule, []

    def on_train_batch_start(self, batch, batch_idx):
        self.rates += [group["lr"] for group in self.trainer.optimizers[0].param_groups]

    def configure_optimizers(self):
        optimizer = torch.optim.SGD([{"params": self.layer.weight}, {"params": self.layer.bias, "lr": 0.01}], lr=0.1)
        if (make := SCHEDULES[self.schedule]) is None:
            return optimizer
        return [optimizer], [{"scheduler": make(optimizer), "interval": "step"}]


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_schedule_keeps_its_shape_from_the_new_rate_even_after_a_resume(schedule):
    trainer_for(default_root_dir="plain").fit(plain := Scheduled(schedule))
    with paused(first := Scheduled(schedule)) as (_, run):
        ask(run, "step", 9, n=2)
        assert ask(run, "set", 9, name="lr", value=0.003)["rates"]["SGD/pg1"] == 0.003
        ask(run, "step", 9)
    trainer_for().fit(second := Scheduled(schedule), ckpt_path="auto")
    scaled = [rate * 0.003 / plain.rates[4] for rate in plain.rates[4:]]
    assert first.rates + second.rates == pytest.approx(plain.rates[:4] + scaled)


def test_a_schedule_is_not_scaled_to_zero_from_where_it_could_not_return():
    with paused(Scheduled("step")) as (_, run), pytest.raises(RemoteError, match="above 0"):
        ask(run, "set", 9, name="lr", value=0)


def test_a_new_rate_is_in_the_log_and_the_metrics_file(caplog):
    trainer = trainer_for(logger=sw.loggers.CSVLogger("logs"))
    with paused(trainer=trainer) as (_, run):
        ask(run, "step", 9, n=2)
        ask(run, "set", 9, name="lr", value=1e-4)
    assert "From outside: set lr 0.0001 (at step 2)" in caplog.messages
    with open(f"{trainer.log_dir}/metrics.csv") as file:
        assert [(row["step"], float(row["outside/lr"])) for row in csv.DictReader(file)] == [("2", 1e-4)]
