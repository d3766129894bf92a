"""The bus's signals do what blinker documents, in the declared order."""

import gc

import pytest

import stepwell as sw
from stepwell.events import Event
from tests.core.parts import bare
from tests.models import Regressor


class Question(Event):
    OPEN = {"answer": ("",)}  # noqa: RUF012
    topic: str
    answer: int


def test_send_calls_the_receivers_in_order_and_returns_their_results():
    runtime = bare()
    signal = runtime.bus.declare("ping", Event)
    for order in (sw.Order.REPORT, sw.Order.PLACE, sw.Order.DECIDE):
        runtime.on("ping", lambda sender, order=order: (sender, order), order=order)
    signal.connect(lambda sender, **given: (sender, given), weak=False)
    signal.connect(lambda sender, **given: "another's", sender="you", weak=False)
    results = [result for _, result in signal.send("me", size=1)]
    assert results == [("me", 100), ("me", {"size": 1}), ("me", 300), ("me", 500)]


@pytest.mark.parametrize("name", ["train_batch.completed", "restore_point", "teardown.ready"])
def test_a_muted_signal_is_heard_by_nobody_until_the_block_ends(name):
    runtime, heard = bare(), []
    runtime.on(name, heard.append)
    with runtime.bus.signal(name).muted():
        runtime.fit(Regressor())
    assert heard == []
    runtime.fit_loop.max_epochs += 1
    runtime.fit(Regressor())
    assert heard


def test_a_receiver_for_a_sender_hears_only_its_own_trainer_or_machine():
    runtime, heard = bare(), []
    senders = {"trainer": runtime, "machine": runtime.machine("train"), "other": bare()}
    for name, sender in senders.items():
        runtime.bus.signal("train.completed").connect(lambda _, name=name: heard.append(name), sender, weak=False)
    runtime.fit(Regressor())
    assert heard == ["trainer", "machine"]


def test_a_weak_receiver_leaves_when_it_is_collected():
    runtime, heard = bare(), []
    holder = [lambda event: heard.append(event.batch_idx)]
    runtime.bus.signal("train_batch.completed").connect(holder[0])
    runtime.on("train_batch.ready", lambda _: (holder.clear(), gc.collect()), every=3)
    runtime.fit(Regressor())
    assert (heard, runtime.bus.subscribers("train_batch.completed")) == ([0, 1], [])


def test_a_coroutine_is_refused_since_nobody_would_await_it():
    async def receiver(event):
        pass

    with pytest.raises(sw.MisconfigurationException, match="coroutine"):
        bare().bus.signal("train.completed").connect(receiver)


def test_a_plugin_sends_its_own_signal_and_reads_the_answer():
    runtime = bare()
    runtime.bus.declare("question", Question)
    runtime.on("question", lambda event: setattr(event, "answer", len(event.topic)))
    assert runtime.bus.send("question", topic="four").answer == 4
    with pytest.raises(sw.MisconfigurationException, match="Did you mean 'topic'"):
        runtime.bus.send("question", topics="")
    with pytest.raises(sw.MisconfigurationException, match="Only a pass of train"):
        runtime.bus.send("train.completed")
