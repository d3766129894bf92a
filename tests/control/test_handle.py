import contextvars
import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import stepwell as sw
from stepwell.control import Control, RunEnded, control_of, start
from tests.control.parts import WAIT, Block, Noisy, bits, resumed, trained, trainer_for
from tests.models import Boom, Regressor, boom, fail_at


def held(module=None, **flags):
    run = trainer_for(**flags).start(module or Noisy(), paused=True)
    assert run.wait_for_pause(WAIT)
    return run


def finish(run):
    run.resume()
    return run.wait(WAIT)


def test_a_background_fit_has_the_bits_of_a_plain_one():
    run = trainer_for().start(Noisy())
    assert isinstance(run, sw.RunHandle)
    assert run.wait(WAIT) is None
    assert run.status == "finished"
    assert bits(run.trainer.module) == trained()


def test_a_paused_start_is_held_after_the_sanity_check_and_steps_count_training_batches():
    run = held()
    machines = run.trainer.snapshot()["machines"]
    assert (run.status, machines["sanity_check"]["state"]) == ("paused", "completed")
    assert machines["train_batch"]["total"]["ready"] == 0
    for n, expected in ((1, 1), (3, 4), (2, 6)):
        assert run.step(n, WAIT)
        assert (run.trainer.global_step, run.status) == (expected, "paused")
    assert not run.step(100, WAIT)
    assert (run.trainer.global_step, run.status) == (8, "finished")


def test_pausing_stepping_and_looking_change_no_bit():
    def look(trainer):
        torch.set_grad_enabled(False)
        random.random()
        return trainer.module.eval()(torch.randn(3, 4))

    run = trainer_for(accumulate_grad_batches=3).start(Noisy(), paused=True)
    run.break_at("validation_batch.completed")
    run.break_at("backward.started")
    holds = 0
    while run.step(timeout=WAIT):
        holds += 1
        assert run.call(look).result(WAIT).shape == (3, 2)
    assert holds == 8 + 8 + 6
    assert bits(run.trainer.module) == trained(accumulate_grad_batches=3)


@pytest.mark.parametrize("fn", ["validate", "test", "predict"])
def test_an_evaluation_is_stepped_and_gives_its_result(fn):
    module = Noisy()
    run = trainer_for().start(module, fn=fn, paused=True)
    assert run.step(timeout=WAIT)
    machine = f"{fn.replace('validate', 'validation')}_batch"
    assert run.trainer.snapshot()["machines"][machine]["total"]["completed"] == 1
    run.call(lambda trainer: trainer.module.train()).result(WAIT)
    torch.testing.assert_close(finish(run), getattr(trainer_for(), fn)(module), rtol=0, atol=0)


@pytest.mark.parametrize("steps", [0, 1, 4, 5, 8])
def test_a_stop_while_held_trains_no_further_and_resumes_exactly(steps):
    run = held(min_epochs=2)
    assert not steps or run.step(steps, WAIT)
    saved = run.call(lambda trainer: trainer.save_checkpoint("held/here.ckpt"))
    run.stop()
    assert run.wait(WAIT) is None
    saved.result(0)
    assert (run.status, run.trainer.global_step) == ("stopped", steps)
    assert resumed(min_epochs=2) == resumed("held/here.ckpt", min_epochs=2) == (trained(), 8 - steps)


@pytest.mark.parametrize("signal", ["backward.started", "validation_batch.completed", "train_epoch.completed"])
def test_a_stop_at_a_breakpoint_resumes_exactly(signal):
    run = held()
    run.break_at(signal)
    run.resume()
    assert run.wait_for_pause(WAIT)
    machine, state = signal.split(".")
    assert run.trainer.snapshot()["machines"][machine]["state"] == state
    run.stop()
    run.wait(WAIT)
    assert run.status == "stopped"
    assert resumed()[0] == trained()


def test_a_run_that_is_stopped_after_every_batch_gets_there():
    for expected in range(1, 9):
        for steps in (0, 1):
            run = trainer_for().start(Noisy(), ckpt_path="auto", paused=True)
            assert run.step(timeout=WAIT) if steps else run.pause(WAIT)
            run.stop()
            run.wait(WAIT)
            assert run.trainer.global_step == expected - 1 + steps
    assert resumed() == (trained(), 0)


def test_a_stop_before_the_run_has_got_going():
    trainer = trainer_for()
    block = Block(trainer, "setup.started")
    run = trainer.start(Noisy())
    run.stop()
    block.released.set()
    run.wait(WAIT)
    assert (run.status, trainer.global_step) == ("stopped", 0)
    assert resumed() == (trained(), 8)


def test_a_hold_comes_after_every_subscriber():
    run, heard = held(), []
    run.trainer.on("train_batch.completed", heard.append, order=sw.Order.REPORT + 1000)
    run.step(timeout=WAIT)
    assert len(heard) == 1
    finish(run)


def test_timeouts_say_where_the_run_is_and_the_request_stands():
    trainer = trainer_for()
    block = Block(trainer, "backward.started")
    run = trainer.start(Noisy())
    assert block.entered.wait(WAIT)
    for command in (run.pause, run.wait):
        with pytest.raises(TimeoutError, match="backward"):
            command(timeout=0.01)
    assert (run.status, run.pausing) == ("running", True)
    block.released.set()
    assert run.wait_for_pause(WAIT)
    assert (trainer.global_step, run.pausing) == (1, False)
    finish(run)


def test_a_call_while_running_waits_for_the_batch_and_keeps_its_exception():
    trainer = trainer_for()
    block = Block(trainer, "backward.started")
    run = trainer.start(Noisy())
    assert block.entered.wait(WAIT)
    seen = run.call(lambda trainer: (threading.get_ident(), trainer.global_step))
    failing, exiting, cancelled = run.call(boom), run.call(lambda _: sys.exit(1)), run.call(boom)
    assert cancelled.cancel() and not seen.done()
    thread = trainer.control.training_thread
    block.released.set()
    run.wait(WAIT)
    assert seen.result(0) == (thread, 1)
    assert isinstance(failing.exception(0), Boom) and isinstance(exiting.exception(0), SystemExit)
    assert bits(trainer.module) == trained()


def test_a_failure_is_raised_by_wait_and_leaves_nobody_waiting():
    trainer = trainer_for()
    block = Block(trainer, "train_batch.started")
    run = fail_at(trainer, 0).start(Noisy())
    assert block.entered.wait(WAIT)
    pending = run.call(lambda _: 1)
    with ThreadPoolExecutor() as pool:
        pausing = pool.submit(run.pause)
        block.released.set()
        assert pausing.result(WAIT) is False
    with pytest.raises(Boom):
        run.wait(WAIT)
    assert run.status == "failed"
    assert isinstance(pending.exception(0), RunEnded) and isinstance(run.call(boom).exception(0), RunEnded)


def test_commands_from_the_training_thread_wait_for_nothing():
    def command(event):
        answers.extend([run.call(lambda trainer: trainer.global_step).result(), run.pause()])
        with pytest.raises(RuntimeError, match="own end"):
            run.wait()

    run, answers = held(), []
    run.trainer.on("train_batch.completed", command, every=2, once=True)
    run.resume()
    assert run.wait_for_pause(WAIT)
    assert (answers, run.trainer.global_step) == ([2, False], 2)
    assert run.call(lambda _: run.step(3)).result(WAIT) is False
    assert run.wait_for_pause(WAIT) and run.trainer.global_step == 5
    run.call(lambda _: run.stop())
    run.wait(WAIT)
    assert resumed() == (trained(), 3)


def test_a_breakpoint_has_a_condition_and_can_be_removed():
    run = held()
    point = run.break_at("train_batch.completed", when=lambda event: event.batch_idx >= 2)
    run.resume()
    assert run.wait_for_pause(WAIT) and run.trainer.global_step == 3
    for expected in (4, 5):
        assert run.step(timeout=WAIT) and run.trainer.global_step == expected
    point.remove()
    finish(run)
    assert run.status == "finished"


def test_a_broken_condition_holds_the_run_instead_of_failing_it(caplog):
    run = held()
    point = run.break_at("backward.ready", when=boom)
    run.resume()
    assert run.wait_for_pause(WAIT) and "condition of the breakpoint" in caplog.text
    point.remove()
    finish(run)


def test_an_old_handle_has_no_say_in_the_next_run():
    old = held()
    old.break_at("backward.ready")
    old.stop()
    old.wait(WAIT)
    new = old.trainer.start(old.trainer.module, paused=True)
    assert new.pause(WAIT)
    old.stop()
    old.resume()
    old.break_at("*")
    assert (old.pause(), old.step(), old.status, new.status) == (False, False, "stopped", "paused")
    finish(new)
    assert bits(new.trainer.module) == trained()


def test_many_threads_command_at_once():
    def meddle(seed):
        choose = random.Random(seed).choice
        while run.status in ("running", "paused"):
            choose([run.pause, run.step, run.resume, lambda: run.call(lambda _: torch.rand(1)).exception(WAIT)])()

    run = held(max_epochs=8)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(meddle, range(4)))
    run.wait(WAIT)
    assert bits(run.trainer.module) == trained(max_epochs=8)


def test_bad_input_is_refused_where_it_is_given():
    trainer = trainer_for()
    with pytest.raises(TypeError, match="ckpt_path"):
        trainer.start(Noisy(), ckpt_pth="auto")
    for arguments in ({"model": 3}, {"model": Noisy(), "fn": "tune"}, {"model": Noisy(), "paused": "yes"}):
        with pytest.raises(sw.MisconfigurationException):
            trainer.start(**arguments)
    run = trainer.start(Noisy(), paused=True)
    for mistake in (
        lambda: trainer.start(Noisy()),
        lambda: run.step(0),
        lambda: run.step(timeout=-1),
        lambda: run.call(lambda: 1),
        lambda: run.break_at("backward"),
        lambda: run.events("nothing.*"),
        lambda: run.events(size=0),
    ):
        with pytest.raises(sw.MisconfigurationException):
            mistake()
    assert run.pause(WAIT) and trainer.global_step == 0
    finish(run)


def test_nothing_is_subscribed_to_batches_while_nothing_is_asked():
    runtime = sw.Runtime(max_epochs=1)
    run = start(runtime, Regressor(), paused=True)
    block = Block(runtime, "backward.started")
    assert run.pause(WAIT) and runtime.bus.subscribers("train_batch.completed")
    run.resume()
    assert block.entered.wait(WAIT)
    assert not runtime.bus.subscribers("train_batch.completed") + runtime.bus.subscribers("fetch.ready")
    block.released.set()
    run.wait(WAIT)


def test_the_run_sees_the_callers_context():
    request = contextvars.ContextVar("request")
    request.set("mine")
    run = held()
    assert run.call(lambda _: request.get()).result(WAIT) == "mine"
    finish(run)


def test_the_plugin_commands_a_plain_fit_and_does_nothing_between_runs():
    def drive():
        assert block.entered.wait(WAIT)
        block.released.set()
        assert control.wait_for_pause(WAIT) and control.training_thread == threading.main_thread().ident
        control.step(2, WAIT)
        control.stop()

    control = Control()
    trainer = trainer_for(plugins=control)
    assert control_of(trainer) is control and sum(isinstance(each, Control) for each in trainer.plugins) == 1
    control.stop()
    assert (control.pause(), control.training_thread) == (False, None)
    block = Block(trainer, "setup.started")
    control.break_at("train_epoch.completed")
    with ThreadPoolExecutor() as pool:
        driving = pool.submit(drive)
        trainer.fit(Noisy())
    driving.result()
    assert resumed() == (trained(), 2)
