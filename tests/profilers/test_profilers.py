import json
import pickle
import sys
from pathlib import Path

import pytest

import stepwell as sw
from stepwell.profilers import AdvancedProfiler, PyTorchProfiler, SimpleProfiler, make_profiler
from tests.metrics.scripted import Scripted, quiet_trainer
from tests.models import Boom, Regressor, boom, loader


def test_time_is_charged_to_the_loader_the_step_or_the_handler_that_took_it(monkeypatch, capsys):
    now, profiler = [0.0], SimpleProfiler()
    monkeypatch.setattr("stepwell.profilers.simple.perf_counter", lambda: now[0])

    def spend(seconds):
        now[0] += seconds

    def step(*_):
        spend(2)
        with profiler.profile("mine"):
            spend(3)

    class Slow:
        def __iter__(self):
            return (spend(1) or batch for batch in loader(4))

    runtime = sw.Runtime(plugins=[profiler], max_epochs=1)
    runtime.on("train_batch.completed", lambda event: spend(10), name="upload")
    runtime.fit(Scripted(train=step), Slow())
    own = {name: each.own for name, each in {**profiler.machines, **profiler.handlers}.items() if each.own}
    assert own == {"fetch": 4, "forward": 8, "mine": 12, "upload at train_batch.completed": 40}
    assert (profiler.machines["train_batch"].calls, profiler.machines["run"].total) == (4, 64)
    report = " ".join(capsys.readouterr().out.split())
    assert "upload at train_batch.completed 4 40.000 10000.000 40.000 62.5" in report


def needle(*_):
    return sum(range(300_000))


def test_the_advanced_report_names_functions():
    quiet_trainer(profiler=AdvancedProfiler("out", "slow")).fit(Scripted(train=needle))
    section = Path("out/fit-slow.txt").read_text().split("Functions in forward\n")[1].split("Functions in")[0]
    assert "(needle)" in section and sys.getprofile() is None


def test_torchs_trace_is_labelled_by_machine_for_the_chosen_batches():
    profiler = PyTorchProfiler("out", batches=2)
    quiet_trainer(profiler=profiler, num_sanity_val_steps=2).fit(Regressor())
    names = [event.get("name") for event in json.loads(Path(profiler.trace_path).read_text())["traceEvents"]]
    assert [names.count(name) for name in ("fetch", "train_batch", "forward", "backward")] == [2] * 4
    assert "aten::" in profiler.summary()


@pytest.mark.parametrize("flag", ["simple", "advanced", "pytorch"])
def test_a_failed_run_is_reported_and_the_trainer_still_pickles(flag, capsys):
    trainer = quiet_trainer(profiler=flag)
    failure = trainer.on("backward.ready", boom, every=3)
    with pytest.raises(Boom):
        trainer.fit(Regressor())
    failure.remove()
    assert "Profile of fit" in capsys.readouterr().out
    twin = pickle.loads(pickle.dumps(trainer))
    assert twin.profiler.handlers["boom at backward.ready"].calls == 3
    twin.test(Regressor())
    assert twin.profiler.machines["test_batch"].calls == 2


def test_an_unknown_profiler_is_refused():
    assert make_profiler(None) is None
    with pytest.raises(sw.MisconfigurationException, match="Did you mean 'simple'"):
        make_profiler("simpel")
