import asyncio
import json

import pytest

from tests.control.parts import WAIT, Block, Noisy, bits, resumed, trained, trainer_for
from tests.models import Boom, fail_at


def test_a_run_is_driven_without_blocking_the_loop():
    async def host():
        trainer = trainer_for()
        block = Block(trainer, "backward.started")
        run = trainer.start(Noisy())
        await asyncio.to_thread(block.entered.wait)
        with pytest.raises(TimeoutError, match="backward"):
            await run.apause(timeout=0.01)
        asyncio.get_running_loop().call_soon(block.released.set)
        assert await run.apause() and await run.astep(2)
        assert trainer.global_step == 3
        run.resume()
        assert await run is None
        assert not await run.await_for_pause()
        return bits(trainer.module), await trainer.start(trainer.module, fn="predict")

    result, predictions = asyncio.run(host())
    assert result == trained() and len(predictions) == 2


def test_awaiting_raises_the_failure():
    async def host():
        await fail_at(trainer_for(), 2).start(Noisy())

    with pytest.raises(Boom):
        asyncio.run(host())


def test_cancelling_the_awaiting_task_stops_the_run_resumably():
    async def host():
        run = trainer_for().start(Noisy(), paused=True)
        task = asyncio.ensure_future(run)
        await run.astep(5)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        return run.status

    assert asyncio.run(host()) == "stopped"
    assert resumed() == (trained(), 3)


def test_events_are_plain_data_with_the_logged_values():
    trainer, losses = trainer_for(), []
    trainer.on("train_batch.processed", lambda event: losses.append(event.outputs["loss"].item()))
    run = trainer.start(Noisy(), paused=True)
    events = run.events()
    run.resume()
    seen = list(events)
    assert run.status == "finished" and json.loads(json.dumps(seen)) == seen
    batches = [each for each in seen if each["name"] == "train_batch.completed"]
    assert [each["metrics"]["loss"] for each in batches] == losses
    assert [(each["epoch"], each["batch_idx"], each["global_step"], each["missed"]) for each in batches] == [
        (step // 4, step % 4, step + 1, 0) for step in range(8)
    ]
    assert seen[-1]["name"] == "run.completed"
    assert seen[-1]["metrics"]["val_loss"] == trainer.callback_metrics["val_loss"].item()
    assert list(run.events()) == []
    assert bits(trainer.module) == trained()


def test_a_reader_that_falls_behind_is_told_how_many_it_missed():
    run = trainer_for().start(Noisy(), paused=True)
    events = run.events("train_batch.completed", size=2)
    run.step(5, WAIT)
    first = next(events)
    run.resume()
    run.wait(WAIT)
    assert [(each["global_step"], each["missed"]) for each in (first, *events)] == [(4, 3), (7, 2), (8, 0)]
    assert events.missed == 5


def test_async_events_tell_each_signal_once_and_end_with_the_failure():
    async def host():
        run = fail_at(trainer_for(), 2).start(Noisy(), paused=True)
        events = run.events(["run.fail*", "train_batch.completed", "train_b*.completed", "run.failed"])
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(anext(events), 0.01)
        run.resume()
        return [(each["name"], each["exception"]) async for each in events]

    assert asyncio.run(host()) == [*[("train_batch.completed", None)] * 2, ("run.failed", "Boom: ")]


def test_a_closed_stream_unsubscribes_and_ends():
    run = trainer_for().start(Noisy(), paused=True)
    run.pause(WAIT)
    before = run.trainer.bus.subscribers("backward.ready")
    with run.events("backward.ready") as events:
        with pytest.raises(RuntimeError, match="own events"):
            run.call(lambda _: next(events)).result(WAIT)
        run.step(timeout=WAIT)
    assert run.trainer.bus.subscribers("backward.ready") == before
    assert len(list(events)) == 1
    run.stop()
    run.wait(WAIT)
