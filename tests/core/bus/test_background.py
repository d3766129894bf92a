"""Handlers whose errors are warnings, and handlers that are heard off the training thread."""

import asyncio
import json
import pickle
import threading
import time
import warnings

import pytest
import torch

import stepwell as sw
from tests.models import Boom, Regressor, boom, fail_at, loader, quiet_trainer


class Logs(Regressor):
    def training_step(self, batch, batch_idx):
        self.log("index", float(batch_idx))
        self.reused = getattr(self, "reused", torch.zeros(())).fill_(batch_idx)
        return {"loss": self.loss(batch), "reused": self.reused}


def trainer_for(**flags):
    return quiet_trainer(**{"max_epochs": 1, "limit_val_batches": 0, "enable_checkpointing": False, **flags})


def warnings_of(work):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        work()
    return [str(each.message) for each in caught]


@pytest.mark.parametrize("background", [False, True])
def test_errors_become_a_few_warnings_and_change_no_bit(background):
    trainer, module, plain = trainer_for(), Regressor(), Regressor()
    plain.load_state_dict(module.state_dict())
    trainer.on("train_batch.completed", boom, on_error="warn", background=background)
    first, tenth, summary = warnings_of(lambda: trainer.fit(module, loader(30)))
    assert "boom raised tests.models.Boom at the signal train_batch.completed" in first and "models.py" in first
    assert "10 times" in tenth and "30 times" in summary
    trainer_for().fit(plain, loader(30))
    assert torch.equal(module.layer.weight, plain.layer.weight)


def test_a_filter_does_not_turn_the_warning_back_into_an_error_but_ctrl_c_gets_through(caplog):
    def interrupt(event):
        raise KeyboardInterrupt

    trainer = sw.Runtime(max_epochs=1)
    trainer.on("train_batch.completed", boom, on_error="warn", once=True)
    trainer.on("train_batch.completed", interrupt, on_error="warn", every=3)
    with warnings.catch_warnings(), pytest.raises(KeyboardInterrupt):
        warnings.simplefilter("error")
        trainer.fit(Regressor())
    assert trainer.global_step == 3 and "the run goes on" in caplog.text


@pytest.mark.parametrize("kind", ["thread", "async"])
def test_events_come_late_in_order_and_as_they_were(kind):
    trainer, trained, heard, threads = trainer_for(), threading.Event(), [], set(threading.enumerate())

    def hear(event):
        assert trained.wait(60)
        metrics = event.trainer.callback_metrics
        heard.append((event.trainer.global_step, int(metrics["index"]), int(event.outputs["reused"])))
        assert event.sample_indices == [2 * event.batch_idx, 2 * event.batch_idx + 1]

    async def hear_later(event):
        await asyncio.sleep(0)
        hear(event)

    trainer.on("train_batch.completed", hear_later if kind == "async" else hear, background=kind == "thread")
    trainer.on("train.completed", lambda _: trained.set())
    trainer.fit(Logs(), loader(5))
    assert heard == [(index + 1, index, index) for index in range(5)]
    assert set(threading.enumerate()) <= threads


def test_it_cannot_amend_and_its_error_fails_the_run():
    def amend(event):
        event.batch = None

    trainer = trainer_for()
    trainer.on("train_batch.ready", amend, background=True, once=True)
    with pytest.raises(AttributeError, match="can't be assigned") as raised:
        trainer.fit(Regressor())
    assert "background handler" in raised.value.__notes__[0]


def test_it_can_ask_for_a_stop():
    trainer, asked = trainer_for(), threading.Event()

    def stop(event):
        event.trainer.should_stop = True
        asked.set()

    trainer.on("train_batch.completed", stop, background=True, once=True)
    trainer.on("train_batch.completed", lambda _: asked.wait(60))
    trainer.fit(Regressor())
    assert trainer.global_step == 1


@pytest.mark.parametrize("limit", [{"max_events": 3}, {"max_bytes": 3 * 60}])
def test_a_full_queue_drops_the_oldest_and_says_so(limit):
    trainer, began, trained, heard = trainer_for(), threading.Event(), threading.Event(), []
    vars(trainer.bus.background).update(limit)

    def hear(event):
        began.set()
        trained.wait(60)
        heard.append(event.batch_idx)

    trainer.on("train_batch.completed", hear, background=True)
    trainer.on("train_batch.completed", lambda _: began.wait(60))
    trainer.on("train.completed", lambda _: trained.set())
    first, last = warnings_of(lambda: trainer.fit(Regressor(), loader(10)))
    assert heard == [0, 7, 8, 9] and "can't keep up" in first and "missed 6 events" in last


def test_a_failure_is_told_although_another_handler_hangs():
    trainer, told, cancelled = trainer_for(), [], threading.Event()
    trainer.bus.background.timeout = 1.0

    async def hang(event):
        try:
            await asyncio.sleep(1000)
        finally:
            cancelled.set()

    async def notify(event):
        await asyncio.sleep(0.01)
        told.append((type(event.exception), event.trainer.global_step))

    trainer.on("train_batch.completed", hang)
    trainer.on("run.failed", notify)
    with pytest.raises(Boom), pytest.warns(UserWarning, match="hang missed .* left behind"):
        fail_at(trainer, 3).fit(Regressor())
    assert told == [(Boom, 3)] and cancelled.wait(60)


@pytest.mark.parametrize("way", ["start", "to_thread", "blocking"])
def test_an_async_handler_runs_on_the_hosts_loop_unless_training_blocks_that(way):
    trainer, loops = trainer_for(), []

    async def hear(event):
        loops.append(asyncio.get_running_loop())

    async def host():
        if way == "start":
            await trainer.start(Regressor())
        else:
            trainer.on("train_batch.completed", hear)
            await asyncio.to_thread(trainer.fit, Regressor()) if way == "to_thread" else trainer.fit(Regressor())
        return asyncio.get_running_loop()

    if way == "start":
        trainer.on("train_batch.completed", hear)
    own = asyncio.run(host())
    assert [each is own for each in loops] == [way != "blocking"] * 4


def test_async_handlers_share_a_loop_whose_tasks_are_cleaned_up():
    trainer, tasks, told, began = trainer_for(), [], [], threading.Event()
    threads = set(threading.enumerate())

    async def keep_alive():
        try:
            began.set()
            await asyncio.sleep(1000)
        finally:
            told.append("closed")

    async def connect(event):
        tasks.append(asyncio.create_task(keep_alive()))

    async def use(event):
        told.append(tasks[0].get_loop() is asyncio.get_running_loop())

    trainer.on("run.started", connect, once=True)
    trainer.on("train.started", lambda _: told.append(began.wait(10)))
    trainer.on("run.completed", use)
    trainer.fit(Regressor())
    assert told == [True, True, "closed"] and set(threading.enumerate()) <= threads


def test_an_exit_in_an_async_handler_ends_the_run_and_not_the_hosts_loop():
    async def leave(event):
        raise SystemExit(3)

    async def host():
        trainer = trainer_for()
        trainer.on("train_batch.completed", leave, once=True)
        with pytest.raises(SystemExit):
            await trainer.start(Regressor())
        return "alive"

    assert asyncio.run(host()) == "alive"


@pytest.mark.parametrize("kind", ["plain", "async"])
def test_the_warning_names_the_handlers_line_and_not_a_librarys(kind):
    async def parse(event):
        json.loads("")

    trainer = trainer_for()
    trainer.on("train.started", parse if kind == "async" else lambda _: json.loads(""), on_error="warn")
    (warning,) = warnings_of(lambda: trainer.fit(Regressor()))
    assert f"({__file__}:" in warning


def test_handlers_that_are_gone_keep_no_thread():
    trainer, counts = trainer_for(), []

    def subscribe(event):
        for worker in trainer.bus.background._workers:
            worker.wait(time.monotonic() + 60)
        counts.append(sum(each.name == "stepwell-handler" for each in set(threading.enumerate()) - threads))
        trainer.on("train_batch.completed", lambda _: None, once=True, background=True)

    threads = set(threading.enumerate())
    trainer.on("train_batch.started", subscribe)
    trainer.fit(Regressor(), loader(6))
    assert counts == [0, 1, 1, 1, 1, 1]


def test_the_end_waits_for_a_signal_that_a_background_handler_sends():
    trainer, told, threads = trainer_for(), [], set(threading.enumerate())

    async def upload(event):
        await asyncio.sleep(0.05)
        trainer.bus.send("uploaded")

    async def notify(event):
        await asyncio.sleep(0.05)
        told.append(event.name)

    trainer.bus.declare("uploaded", sw.events.Event)
    trainer.on("run.completed", upload)
    trainer.on("uploaded", notify)
    trainer.fit(Regressor())
    assert told == ["uploaded"] and set(threading.enumerate()) <= threads


HEARD = []


async def remember(event):
    HEARD.append(event.batch_idx)


def test_a_copy_of_the_trainer_has_them_too():
    trainer = trainer_for()
    trainer.on("train_batch.completed", remember, every="2 steps", on_error="warn")
    pickle.loads(pickle.dumps(trainer)).fit(Regressor())
    assert HEARD == [1, 3]


@pytest.mark.parametrize("option", [{"on_error": "ignore"}, {"background": "yes"}])
def test_a_wrong_option_is_refused(option):
    with pytest.raises(sw.MisconfigurationException, match="Give"):
        sw.Runtime().on("run.failed", boom, **option)
